//! One publish that lapin has taken, until its confirm.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use lapin::{Confirmation, ErrorKind, options::BasicPublishOptions};
use tokio::time::Instant;

use super::{
    Job,
    in_flight::{Confirm, Fate},
};
use crate::{
    broker::{Message, error, pool::Lease, values::short},
    model::{Failure, Quoted},
    pb::Reason,
    telemetry::METRICS,
};

pub(super) struct Sent {
    pub job: Job,
    confirm: Result<BoxFuture<'static, lapin::Result<Confirmation>>, Failure>,
}

impl AsRef<Message> for Sent {
    fn as_ref(&self) -> &Message {
        self.job.as_ref()
    }
}

impl Sent {
    /// `None` if lapin would not take it, in which case it has been answered.
    pub fn new(lease: &Arc<Lease>, mut job: Job, now: Instant) -> Option<Self> {
        let (lease, outgoing) = (lease.clone(), job.outgoing.clone());
        let mut confirm = async move {
            let Message { exchange, routing_key, mandatory, body, properties, .. } =
                &outgoing.message;
            let options = BasicPublishOptions { mandatory: *mandatory, immediate: false };
            let (exchange, routing_key) = (short(exchange), short(routing_key));
            lease
                .channel
                .basic_publish(exchange, routing_key, options, body, properties.clone())
                .await?
                .await
        }
        .boxed();
        // The first poll takes the tag and queues the frames, which is what keeps the order.
        match (&mut confirm).now_or_never() {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::SerialisationError(_)) => {
                job.answer(Err(Failure::invalid(format!(
                    "the message cannot be written as AMQP: {error}"
                ))));
                return None;
            }
            Some(outcome) => confirm = std::future::ready(outcome).boxed(),
            None => {}
        }
        job.since = now;
        Some(Self { job, confirm: Ok(confirm) })
    }

    /// Why its confirm will never come.
    pub fn loss(&self) -> Option<&Failure> {
        self.confirm.as_ref().err()
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Option<Confirm> {
        let Poll::Ready(outcome) = self.confirm.as_mut().ok()?.poll_unpin(cx) else { return None };
        let confirmation =
            outcome.map_err(|error| self.confirm = Err(error::explain(&error))).ok()?;
        let acked = confirmation.is_ack();
        let some_return = confirmation.take_message().map(|returned| returned.delivery.into());
        Some(Confirm { acked, some_return })
    }

    pub fn answer(mut self, fate: Fate, now: Instant) {
        METRICS.confirm_seconds.observe((now - self.job.since).as_secs_f64());
        let (exchange, key) = (Quoted(&self.as_ref().exchange), Quoted(&self.as_ref().routing_key));
        let (reason, message) = match fate {
            Fate::Routed => return self.job.answer(Ok(())),
            Fate::Returned if exchange.0.is_empty() => {
                (Reason::Unroutable, format!("there is no queue {key}"))
            }
            Fate::Returned => (
                Reason::Unroutable,
                format!(
                    "no queue is bound to exchange {exchange} for routing key {key}; bind one, or \
                     set allow_unroutable"
                ),
            ),
            Fate::Refused => (
                Reason::Rejected,
                format!(
                    "a queue refused the message for routing key {key}, as a full one does; \
                     others may have taken it"
                ),
            ),
        };
        self.job.answer(Err(Failure::new(reason, message)));
    }
}
