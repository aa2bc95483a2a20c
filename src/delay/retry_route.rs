//! The way of a due message to its target, which for a retry is one queue.

use crate::{
    broker::Message,
    model::{
        Failure, Result, fields,
        topology::{ALTERNATE_EXCHANGE, Binding, Exchange, MATCH},
    },
    pb::Reason,
    publish::{
        VhostPublisher,
        wait_queues::{RETRY_EXCHANGE, RETRY_HEADER},
    },
};

/// No such exchange exists. Naming it keeps a policy's alternate exchange away, which would turn a
/// missing binding into a confirm.
const NO_ALTERNATE: &str = "rabbitgate.nowhere";

/// Where a message is going. For a retry that is its queue, as the default exchange would reach it.
#[derive(Default, Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    pub exchange: String,
    pub routing_key: String,
}

impl Destination {
    pub fn of(message: &Message) -> Self {
        match retry_queue(message) {
            Some(queue) => Self { exchange: String::new(), routing_key: queue },
            None => Self {
                exchange: message.exchange.clone(),
                routing_key: message.routing_key.clone(),
            },
        }
    }
}

/// No client can set this header, so only a retry has it.
pub fn retry_queue(message: &Message) -> Option<String> {
    message.header(RETRY_HEADER)?.as_text().map(String::from)
}

/// A retry's queue is bound to the retry exchange when it first proves not to be.
pub async fn deliver(publisher: &VhostPublisher, message: &Message) -> Result<()> {
    let Some(queue) = retry_queue(message) else { return publisher.send(message.clone()).await };
    let copy = message.clone().to(RETRY_EXCHANGE, &message.routing_key, true);
    match publisher.send(copy.clone()).await {
        Err(Failure {
            reason: Reason::Unroutable | Reason::NotFound | Reason::AccessDenied,
            ..
        }) => {}
        outcome => return outcome,
    }

    let bound = async {
        let (declarer, mut exchange) =
            (publisher.declarer(), Exchange::durable(RETRY_EXCHANGE, "headers"));
        exchange.arguments = fields::table([(ALTERNATE_EXCHANGE, fields::text(NO_ALTERNATE))]);
        declarer.declare_exchange(&exchange, false).await?;
        let arguments = fields::table([
            (MATCH, fields::text("all-with-x")),
            (RETRY_HEADER, fields::text(&queue)),
        ]);
        declarer
            .set_binding(Binding::to_queue(RETRY_EXCHANGE, &queue, "", arguments), true)
            .await?;
        publisher.send(copy).await
    };
    match Box::pin(bound).await {
        // The default exchange needs no binding, but changes the routing key. It also gives the
        // plainest answer where the queue is gone.
        Err(Failure { reason: Reason::AccessDenied | Reason::NotFound, .. }) => {
            publisher.send(message.clone().to("", queue, true)).await
        }
        outcome => outcome,
    }
}
