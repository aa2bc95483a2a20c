//! Room for a publish: its rate, and its bytes in flight.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

use super::{Publisher, Session};
use crate::{
    broker::Link,
    model::{Failure, Result},
    outbox::Route,
    pb::internal::Publication,
};

/// A call that is not a stream is refused once its identity has got no room for this long.
const STALL: Duration = Duration::from_secs(1);
/// What a message costs besides its body and headers, in this process and in lapin.
const OVERHEAD: usize = 1024;

pub(super) type Permits = [Option<OwnedSemaphorePermit>; 3];

pub(super) fn weight(publication: &Publication) -> usize {
    // Parsed headers take several times their size on the wire.
    OVERHEAD + publication.body.len() + 4 * publication.header_bytes as usize
}

impl Session {
    pub(super) async fn admit(
        &mut self,
        publication: &Publication,
        link: Option<&Link>,
        publisher: Option<&Publisher>,
    ) -> Result<Permits> {
        self.pace().await?;
        let (limits, size) = (&self.gateway.limits, weight(publication));
        // A failover is for just this case, so its message goes on to find the alarm in the lane.
        let frozen = link.is_some_and(|link| link.state().blocked());
        let own_room = if link.is_some() && !frozen {
            &self.call.tenant.in_flight
        } else {
            &self.call.tenant.storing
        };
        let link = link.filter(|_| publication.failover.is_none());
        let permits = async {
            let window =
                match publisher.and_then(|publisher| publisher.window.as_ref()).filter(|_| !frozen)
                {
                    Some((window, size)) => Some(
                        self.room(window, 1, *size, "messages (the publisher's batch_size)", link)
                            .await?,
                    ),
                    None => None,
                };
            let own_limit = limits.in_flight_bytes_per_identity.0;
            let own = self
                .room(
                    own_room,
                    size,
                    own_limit,
                    "bytes (limits.in_flight_bytes_per_identity)",
                    link,
                )
                .await?;
            let shared = self
                .room(
                    &self.gateway.in_flight,
                    size,
                    limits.in_flight_bytes.0,
                    "bytes (limits.in_flight_bytes)",
                    link,
                )
                .await?;
            Ok([Some(own), Some(shared), window])
        }
        .await;
        self.out_of_patience |= permits.is_err();
        permits
    }

    pub(super) async fn buffer(&mut self, publication: Publication) -> Result<()> {
        self.pace().await?;
        // A copy, because a body is a slice that keeps its whole request in memory.
        let (size, encoded) = (weight(&publication), Bytes::from(publication.encode_to_vec()));
        // A full buffer means an outage, which no stream should sit out in silence.
        let pushes_back = std::mem::take(&mut self.pushes_back);
        let permits: Result<_> = async {
            let (limits, size) = (&self.gateway.limits, size.max(encoded.len()));
            let own_limit = limits.buffer_bytes_per_identity.0;
            let own = self
                .room(
                    &self.call.tenant.buffer,
                    size,
                    own_limit,
                    "bytes (limits.buffer_bytes_per_identity)",
                    None,
                )
                .await?;
            Ok([
                own,
                self.room(
                    &self.gateway.relays.buffer,
                    size,
                    limits.buffer_bytes.0,
                    "bytes (limits.buffer_bytes)",
                    None,
                )
                .await?,
            ])
        }
        .await;
        self.pushes_back = pushes_back;
        self.out_of_patience |= permits.is_err();
        self.gateway.relay_buffered(Route::of(&publication), encoded, permits?);
        Ok(())
    }

    async fn pace(&self) -> Result<()> {
        if self.gateway.stopping.is_cancelled() {
            return Err(Failure::shutting_down());
        }
        let Some(rate) = &self.call.tenant.rate else { return Ok(()) };
        while let Err(free_at) = rate.take() {
            if !self.pushes_back {
                let limit = rate.per_second;
                return Err(Failure::limit(format!(
                    "the limit is {limit} publishes a second (limits.publish_rate_per_identity)"
                )));
            }
            sleep_until(free_at).await;
        }
        Ok(())
    }

    /// One message larger than the whole `limit` takes all of it, and so goes alone.
    async fn room(
        &self,
        room: &Arc<Semaphore>,
        amount: usize,
        limit: usize,
        what: &str,
        link: Option<&Link>,
    ) -> Result<OwnedSemaphorePermit> {
        let amount = amount.min(limit).try_into().unwrap_or(u32::MAX);
        match room.clone().try_acquire_many_owned(amount) {
            Ok(permit) => Ok(permit),
            Err(_) => {
                Box::pin(self.wait_for_room(room.clone(), amount, link)).await.map_err(|refusal| {
                    refusal.unwrap_or_else(|| {
                        Failure::limit(format!(
                            "too much awaits the broker; the limit is {limit} {what}"
                        ))
                    })
                })
            }
        }
    }

    /// Fails with no reason where it is the limit itself.
    async fn wait_for_room(
        &self,
        room: Arc<Semaphore>,
        amount: u32,
        link: Option<&Link>,
    ) -> Result<OwnedSemaphorePermit, Option<Failure>> {
        let (started, last_admitted) = (Instant::now(), &self.call.tenant.last_admitted);
        let give_up_at = || {
            let stalled = if self.out_of_patience {
                started
            } else {
                started.max(*last_admitted.lock()) + STALL
            };
            self.call.answer_by.map_or(stalled, |by| by.min(stalled))
        };
        let stalled = async {
            while Instant::now() < give_up_at() {
                sleep_until(give_up_at()).await;
            }
        };
        let alarm = async {
            let link = link?;
            link.states().wait_for(|state| state.blocked()).await.ok().map(|_| link.alarm())
        };
        tokio::select! {
            biased;
            Some(alarm) = alarm => Err(Some(alarm)),
            permit = room.acquire_many_owned(amount) => {
                *last_admitted.lock() = Instant::now();
                permit.map_err(|_| None)
            }
            () = self.gateway.stopping.cancelled() => Err(Some(Failure::shutting_down())),
            () = stalled, if !self.pushes_back => Err(None),
        }
    }
}
