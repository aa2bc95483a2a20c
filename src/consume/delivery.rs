//! A message as its client receives it.

use prost::Message as _;

use super::plan::Plan;
use crate::{
    broker::Message,
    model::{Failure, body},
    pb::{AmqpMessage, Delivery, amqp_message::Body, internal::RetryNote},
};

pub(super) const NOTE_HEADER: &str = "x-rabbitgate-retry";

/// What an earlier retry noted, if the broker vouches that the gateway wrote it.
pub(super) fn note_of(message: &Message, user: &str) -> Option<RetryNote> {
    RetryNote::decode(message.trusted_header(NOTE_HEADER, user)?).ok()
}

/// Everything but what only the channel knows: the ack id, the attempt and the redelivery flag.
pub(super) fn describe(message: &Message, plan: &Plan, user: &str) -> Delivery {
    let (mut shown, raw_fields) = message.to_proto();
    let mut delivery = Delivery { queue: plan.queue.clone(), raw_fields, ..Delivery::default() };
    match note_of(message, user) {
        None => {
            (delivery.exchange, delivery.routing_key) =
                (message.exchange.clone(), message.routing_key.clone())
        }
        Some(note) => {
            (delivery.exchange, delivery.routing_key) = (note.exchange, note.routing_key);
            delivery.raw_fields.extend(note.raw_fields);
            shown.properties.get_or_insert_default().user_id = note.user_id;
            shown.headers.extend(note.cc.map(|cc| ("CC".into(), cc)));
        }
    }
    match plan.options.charset.map(|charset| body::decode(&message.body, charset)) {
        Some(Ok(text)) => shown.body = Some(Body::Text(text)),
        Some(Err(failure)) => delivery.failure = Some(failure.into()),
        None => {}
    }
    Delivery { message: Some(shown), ..delivery }
}

/// What a delivery adds to its response.
pub(super) fn size(delivery: &Delivery) -> usize {
    let size = delivery.encoded_len();
    1 + prost::length_delimiter_len(size) + size
}

pub(super) fn too_large(message: &Message, size: usize, limit: usize) -> Failure {
    let what = format!("the delivery of a body of {} bytes", message.body.len());
    Failure::too_large(
        &what,
        size,
        limit,
        "max_response_bytes; raise it and the client's receive limit",
    )
}

/// Leaves out the body, and as much more as it takes to fit.
pub(super) fn cut_down(delivery: &mut Delivery, failure: Failure, limit: usize) {
    delivery.failure = Some(failure.into());
    delivery.message = delivery.message.take().map(|message| AmqpMessage { body: None, ..message });
    if size(delivery) > limit {
        (delivery.message, delivery.raw_fields) = Default::default();
    }
}
