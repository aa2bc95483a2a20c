//! Hands a message to lapin, and waits for its confirm.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use lapin::{Confirmation, ErrorKind, options::BasicPublishOptions};

use super::{Outgoing, in_flight::Confirm};
use crate::{
    broker::{Message, connection::Lease, error, wire::values::short},
    model::{Failure, Result},
};

pub(super) struct PendingConfirm(BoxFuture<'static, lapin::Result<Confirmation>>);

impl PendingConfirm {
    /// Fails if lapin would not take the message.
    pub fn send(lease: &Arc<Lease>, outgoing: &Arc<Outgoing>) -> Result<Self> {
        let (lease, outgoing) = (lease.clone(), outgoing.clone());
        let mut confirm = async move {
            let Message { exchange, routing_key, mandatory, body, properties, .. } =
                &outgoing.message;
            let options = BasicPublishOptions { mandatory: *mandatory, immediate: false };
            let (exchange, key) = (short(exchange), short(routing_key));
            lease
                .channel
                .basic_publish(exchange, key, options, body, properties.clone())
                .await?
                .await
        }
        .boxed();

        // The first poll takes the tag and queues the frames, which is what keeps the order.
        match (&mut confirm).now_or_never() {
            Some(Err(error)) if matches!(error.kind(), ErrorKind::SerialisationError(_)) => {
                Err(Failure::invalid(format!("the message cannot be written as AMQP: {error}")))
            }
            Some(outcome) => Ok(Self(std::future::ready(outcome).boxed())),
            None => Ok(Self(confirm)),
        }
    }

    /// The confirm, or why it will never come. Not to be called again after either.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Option<Result<Confirm>> {
        let Poll::Ready(outcome) = self.0.poll_unpin(cx) else { return None };
        Some(outcome.map_err(|error| error::explain(&error)).map(|confirmation| Confirm {
            acked: confirmation.is_ack(),
            some_return: confirmation.take_message().map(|returned| returned.delivery.into()),
        }))
    }
}
