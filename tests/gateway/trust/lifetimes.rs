//! Connections that are asked to move on, and certificates that live a short time.

use std::time::SystemTime;

use futures_util::future::join_all;
use rabbitgate::pb::*;
use tokio::time::sleep;

use super::self_signed;
use crate::{relayed::broker_behind_relay, support::*};

fn client_until(gateway: &Gateway, expiry: SystemTime) -> Client {
    gateway.client_with(&gateway.pki.issue_until(&["spiffe://test/client"], expiry))
}

/// While a stream holds its first connection open, only GOAWAY makes a client open a second.
async fn wait_for_goaway(gateway: &Gateway, client: &Client) {
    eventually("a second connection", async || {
        client.serving("").await.is_ok() && gateway.metric("client_connections").await >= 2.0
    })
    .await;
}

#[tokio::test]
async fn a_client_is_sent_to_a_new_connection_before_its_certificate_expires() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let expiry = SystemTime::now() + secs(12);
    let client = client_until(&t.gateway, expiry);
    let mut consumer = client.consume(from_queue("jobs")).await;

    // After the expiry, no second connection could be made.
    wait_for_goaway(&t.gateway, &client).await;

    assert_fails(consumer.end().await, Reason::ShuttingDown, "expired");
}

#[tokio::test]
async fn publishes_under_way_when_a_certificate_expires_get_their_verdicts() {
    let (t, relay) = broker_behind_relay("").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish(to_queue("jobs", "opens the channel")).await.unwrap();
    let expiry = SystemTime::now() + secs(5);
    let client = client_until(&t.gateway, expiry);
    relay.stall(Direction::ToClient);

    let publish = |body: String| client.publish(with_deadline(to_queue("jobs", body), PATIENCE));
    let confirm_after_the_expiry = async {
        // A certificate is still good during its last second.
        sleep(expiry.duration_since(SystemTime::now()).unwrap_or_default() + secs(2)).await;
        relay.restore();
    };
    let publishes = join_all(numbers(0..50).into_iter().map(publish));
    let (verdicts, ()) = tokio::join!(publishes, confirm_after_the_expiry);

    for verdict in verdicts {
        verdict.unwrap();
    }
    assert_eq!(t.amqp.ready("jobs").await, 51);
}

#[tokio::test]
async fn past_the_maximum_age_new_calls_move_and_open_streams_go_on() {
    let t = Fixture::with("server.max_connection_age = '1s'").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    wait_for_goaway(&t.gateway, &t.client).await;

    t.amqp.publish("jobs", "late").await;
    let delivery = consumer.next().await;
    assert_eq!(body(&delivery), "late");
    t.gateway.client().ack([&delivery]).await.unwrap();
}

#[tokio::test]
async fn the_metrics_give_a_certificates_whole_life_for_the_alert_to_scale_by() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    self_signed(&launch, "server").await;

    let gateway = launch.start().await;

    let start =
        gateway.metric(r#"certificate_start_timestamp_seconds{certificate="server"}"#).await;
    let end = gateway.metric(r#"certificate_expiry_timestamp_seconds{certificate="server"}"#).await;
    // openssl reads the clock once for each.
    assert!((86_400.0..=86_401.0).contains(&(end - start)), "from {start} to {end}");
}
