//! Whether a publish may enter now: its identity's rate, and its bytes in memory.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::named::NamedPublisher;
use crate::{
    broker::Connector,
    model::{Failure, Result},
    pb::internal::Publication,
    quota::{Budget, Permit, Quota},
};

/// A call that is not a stream is refused once its identity has been given nothing for this long.
const STALL: Duration = Duration::from_secs(1);
/// What a message costs besides its body and headers, in this process and in lapin.
const OVERHEAD: usize = 1024;

pub(super) fn weight(publication: &Publication) -> usize {
    // Parsed headers take several times their size on the wire.
    OVERHEAD + publication.body.len() + 4 * publication.header_bytes as usize
}

/// Admits the publishes of one request.
pub(super) struct Admission {
    pub quota: Arc<Quota>,
    pub stopping: CancellationToken,
    pub answer_by: Option<Instant>,
    /// A stream waits where other calls are refused.
    pub is_stream: bool,
    /// Once one wait has failed, the rest of the request does not wait again.
    pub has_given_up: bool,
}

impl Admission {
    pub async fn confirmed(
        &mut self,
        publication: &Publication,
        connector: &Connector,
        publisher: Option<&NamedPublisher>,
    ) -> Result<[Option<Permit>; 2]> {
        self.pace().await?;
        // A failover is for just this case, so its message goes on and finds the alarm later.
        let alarm = publication.failover.is_none().then_some(connector);
        let (quota, size) = (self.quota.clone(), weight(publication));
        if connector.state().blocked() {
            return Ok([Some(self.take(&quota.storing, size, self.is_stream, alarm).await?), None]);
        }
        // The window is shared with other identities, so it is not held during a wait of one's own.
        let in_flight = self.take(&quota.in_flight, size, self.is_stream, alarm).await?;
        let window = match publisher.and_then(|publisher| publisher.window.as_ref()) {
            Some(window) => Some(self.take(window, 1, self.is_stream, alarm).await?),
            None => None,
        };
        Ok([Some(in_flight), window])
    }

    pub async fn stored(&mut self, publication: &Publication) -> Result<Permit> {
        self.pace().await?;
        self.take(&self.quota.storing.clone(), weight(publication), self.is_stream, None).await
    }

    /// A full buffer means an outage, which no stream should sit out in silence.
    pub async fn buffered(&mut self, publication: &Publication) -> Result<Permit> {
        self.pace().await?;
        self.take(&self.quota.buffer.clone(), weight(publication), false, None).await
    }

    async fn pace(&self) -> Result<()> {
        if self.stopping.is_cancelled() {
            return Err(Failure::shutting_down());
        }
        let Some(rate) = &self.quota.rate else { return Ok(()) };
        while let Err(free_at) = rate.take() {
            if !self.is_stream {
                let limit = rate.per_second;
                return Err(Failure::limit(format!(
                    "the limit is {limit} publishes a second (limits.publish_rate_per_identity)"
                )));
            }
            sleep_until(free_at).await;
        }
        Ok(())
    }

    /// A wait ends early if `alarm`'s broker raises one.
    async fn take(
        &mut self,
        budget: &Budget,
        amount: usize,
        is_patient: bool,
        alarm: Option<&Connector>,
    ) -> Result<Permit> {
        if let Ok(permit) = budget.take_now(amount) {
            return Ok(permit);
        }
        let taken = Box::pin(self.wait(budget, amount, is_patient, alarm)).await;
        self.has_given_up |= taken.is_err();
        taken
    }

    async fn wait(
        &self,
        budget: &Budget,
        amount: usize,
        is_patient: bool,
        alarm: Option<&Connector>,
    ) -> Result<Permit> {
        let started = Instant::now();
        let give_up_at = || {
            let stalled =
                if self.has_given_up { started } else { started.max(budget.last_served()) + STALL };
            self.answer_by.map_or(stalled, |by| by.min(stalled))
        };
        let stalled = async {
            while Instant::now() < give_up_at() {
                sleep_until(give_up_at()).await;
            }
        };
        let alarm = async {
            let connector = alarm?;
            connector
                .states()
                .wait_for(|state| state.blocked())
                .await
                .ok()
                .map(|_| connector.alarm())
        };
        tokio::select! {
            biased;
            Some(alarm) = alarm => Err(alarm),
            permit = budget.take(amount) => Ok(permit),
            () = self.stopping.cancelled() => Err(Failure::shutting_down()),
            () = stalled, if !is_patient => Err(budget.refusal(amount).during("too much awaits the broker")),
        }
    }
}
