//! Named publishers, with which a caller sends only a body.

mod declarations;
mod defaults;
mod failures;
mod keys;

use rabbitgate::pb::*;

use crate::support::*;

pub fn through(publisher: &str, body: impl AsRef<[u8]>) -> PublishRequest {
    PublishRequest { publisher: publisher.into(), ..to_queue("", body) }
}

/// With a fanout exchange `events`, whose every message lands in the queue `seen`.
async fn with_witness(settings: &str) -> Fixture {
    let t = Fixture::with(settings).await;
    t.amqp.declare_exchange("events", "fanout").await;
    t.amqp.declare("seen", QueueType::Classic).await;
    t.amqp.bind("events", "", "seen").await;
    t
}

/// Publishes to the witness's exchange, and returns the message as a plain client sees it.
async fn witnessed(t: &Fixture, request: PublishRequest) -> lapin::message::Delivery {
    t.client.publish(request).await.unwrap();
    t.amqp.get("seen").await
}

/// What the gateway says as it refuses to start with these settings.
pub async fn refusal_of(settings: &str) -> String {
    let vhost = Vhost::new().await;
    Gateway::on(&vhost.url()).settings(settings).refusal().await
}
