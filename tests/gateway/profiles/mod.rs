//! Broker profiles: every way to reach a broker.

mod addresses;
mod connection;
mod selection;
mod tls;

use rabbitgate::pb::*;
use serde_json::Value;

use crate::support::*;

/// The settings line for a profile with one URL.
pub fn profile(name: &str, url: &str) -> String {
    format!("brokers.{name}.urls = ['{url}']\n")
}

pub fn broker(name: &str, vhost: Option<&str>) -> Option<Broker> {
    Some(Broker { name: name.into(), vhost: vhost.map(Into::into) })
}

pub fn on_broker(name: &str, request: PublishRequest) -> PublishRequest {
    PublishRequest { broker: broker(name, None), ..request }
}

/// A gateway whose default profile goes through the relay, and reconnects quickly.
pub async fn behind_relay(settings: &str) -> (Fixture, Relay) {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let launch = Gateway::on(&vhost.url_via(relay.port))
        .settings("brokers.default.reconnect_interval = '100ms'")
        .settings(settings);
    (Fixture::of(launch.start().await, vhost).await, relay)
}

/// Refuses connections until [`Relay::restore`], and waits until the gateway has noticed.
pub async fn begin_outage(t: &Fixture, relay: &Relay) {
    relay.refuse();
    t.gateway.wait_for_health("broker", false).await;
}

/// Asserts that a publish to that broker arrives where the plain client is.
async fn assert_reaches(client: &Client, broker: Option<Broker>, amqp: &Amqp) {
    let queue = unique("probe");
    amqp.declare(&queue, QueueType::Classic).await;
    let request = PublishRequest { broker: broker.clone(), ..to_queue(&queue, "probe") };
    client.publish(request).await.unwrap_or_else(|status| panic!("{broker:?}: {status:?}"));
    assert_eq!(amqp.ready(&queue).await, 1, "{broker:?}");
    amqp.delete(&queue).await;
}

/// The broker's own account of a connection that this user has open.
async fn connection_of(vhost: &Vhost, user: &str) -> Value {
    let mut found = None;
    eventually(&format!("a connection of {user}"), async || {
        found = vhost.list("connections").await.into_iter().find(|open| open["user"] == user);
        found.is_some()
    })
    .await;
    found.unwrap()
}
