//! The guarantees that outlast the broker, and idempotency keys.

mod backlog;
mod buffered;
mod capacity;
mod damage;
mod format;
mod full_disk;
mod idempotency;
mod migration;
mod opening;
mod parked;
mod poison;
mod stored;

use lapin::types::AMQPValue;
use rabbitgate::pb::*;

use crate::support::*;

pub const OUTBOX: &str = "server.data_dir = 'data'";

pub fn stored(request: PublishRequest) -> PublishRequest {
    PublishRequest { guarantee: Guarantee::Stored.into(), ..request }
}

pub fn buffered(request: PublishRequest) -> PublishRequest {
    PublishRequest { guarantee: Guarantee::Buffered.into(), ..request }
}

/// Publishes one batch, and asserts that all of it is accepted.
pub async fn publish_all(client: &Client, requests: impl IntoIterator<Item = PublishRequest>) {
    for verdict in client.publish_batch(requests).await {
        verdict.unwrap();
    }
}

/// Declares a queue that holds one ready message, and refuses more until that is taken.
pub async fn declare_full(amqp: &Amqp, queue: &str) {
    let limit = ("x-max-length", AMQPValue::LongInt(1));
    let overflow = ("x-overflow", amqp_string("reject-publish"));
    amqp.declare_with(queue, amqp_table([limit, overflow])).await;
    amqp.publish(queue, "filler").await;
}

/// A body of that size which starts with its number.
fn numbered(number: usize, bytes: usize) -> Vec<u8> {
    let mut body = number.to_be_bytes().to_vec();
    body.resize(bytes, b'.');
    body
}

/// Takes what is ready in the queue, and returns the number of each [`numbered`] body.
async fn drain_numbers(amqp: &Amqp, queue: &str) -> Vec<usize> {
    let messages = amqp.drain(queue).await;
    let starts = messages.iter().map(|message| *message.data.first_chunk().unwrap());
    starts.map(usize::from_be_bytes).collect()
}
