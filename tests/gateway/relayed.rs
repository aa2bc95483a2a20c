//! Links that a test can break, on either side of the gateway.

use rabbitgate::pb::NoticeKind;

use crate::support::*;

/// A gateway that reaches its broker through the relay. The fixture's `amqp` goes around it.
pub async fn broker_behind_relay(settings: &str) -> (Fixture, Relay) {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let gateway = Gateway::on(&vhost.url_via(relay.port)).settings(settings).start().await;
    (Fixture::of(gateway, vhost).await, relay)
}

/// How `spiffe://test/client` reaches the gateway through a port: its own, or a relay's.
pub fn endpoint_via(port: u16, gateway: &Gateway) -> tonic::transport::Endpoint {
    tls_endpoint(port, &gateway.pki, Some(&gateway.pki.client("client")))
}

pub async fn client_behind_relay(gateway: &Gateway) -> (Client, Relay) {
    let relay = Relay::to(gateway.port).await;
    (Client::new(endpoint_via(relay.port, gateway)), relay)
}

/// Cuts the link to the broker, and waits until the consumer has come through it.
pub async fn force_reconnect(relay: &Relay, consumer: &mut Consumer) {
    relay.cut();
    relay.restore();
    consumer.notice(NoticeKind::Interrupted).await;
    consumer.notice(NoticeKind::Resumed).await;
}
