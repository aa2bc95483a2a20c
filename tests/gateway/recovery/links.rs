//! Links to the broker that are down, cut, or open and useless.

use rabbitgate::pb::{stream_offset::Position, *};

use super::SLACK;
use crate::{relayed::*, support::*};

const ATTEMPTS: &str = r#"broker_reconnect_attempts_total{broker="default"}"#;

async fn wait_for_more_attempts(gateway: &Gateway, count: f64) {
    let wanted = gateway.metric(ATTEMPTS).await + count;
    eventually("more attempts to connect", async || gateway.metric(ATTEMPTS).await >= wanted).await;
}

#[tokio::test]
async fn a_gateway_that_starts_long_before_its_broker_becomes_ready_unaided() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    relay.refuse();
    let launch = Gateway::on(&vhost.url_via(relay.port));
    let gateway =
        launch.settings(r#"brokers.default.reconnect_interval = "50ms""#).start_unready().await;
    let t = Fixture::of(gateway, vhost).await;
    t.amqp.declare("jobs", QueueType::Classic).await;

    let (published, consumed) = tokio::join!(
        t.client.publish(to_queue("jobs", "too early")),
        t.client.try_consume(from_queue("jobs")),
    );
    assert_fails(published, Reason::BrokerUnavailable, "");
    assert_fails(consumed, Reason::BrokerUnavailable, "");
    wait_for_more_attempts(&t.gateway, 50.0).await;
    assert_eq!((t.gateway.http("/livez").await.0, t.gateway.http("/readyz").await.0), (200, 503));
    assert!(t.client.serving("liveness").await.unwrap());
    for name in ["", "broker", "rabbitgate.v1.PublisherService", "rabbitgate.v1.ConsumerService"] {
        assert!(!t.client.serving(name).await.unwrap(), "{name:?} is serving");
    }

    relay.restore();
    t.gateway.wait_for_health("", true).await;
    t.client.publish(to_queue("jobs", "in time")).await.unwrap();
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["in time"]);
}

#[tokio::test]
async fn a_link_that_swallows_bytes_is_noticed_and_so_is_a_handshake_on_it() {
    let (t, relay) = broker_behind_relay(
        r#"
        [brokers.default]
        heartbeat = "2s"
        connection_timeout = "1s"
        reconnect_interval = "100ms"
        "#,
    )
    .await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    t.client.publish(to_queue("jobs", "before")).await.unwrap();
    t.client.ack([&consumer.next().await]).await.unwrap();

    relay.discard(Direction::Both);
    let noticed = async {
        tokio::join!(
            t.client.publish(to_queue("jobs", "swallowed")),
            consumer.notice(NoticeKind::Interrupted),
            t.gateway.wait_for_health("broker", false),
        )
    };
    let (pending, ..) = within(2 * secs(2) + SLACK, "the loss to be noticed", noticed).await;
    assert_fails(pending, Reason::OutcomeUnknown, "");

    // No handshake gets an answer now, so the count rises only if they time out.
    wait_for_more_attempts(&t.gateway, 6.0).await;
    relay.restore();
    consumer.notice(NoticeKind::Resumed).await;
    t.client.publish(to_queue("jobs", "after")).await.unwrap();
    assert_eq!(body(&consumer.next().await), "after");
}

#[tokio::test]
async fn nothing_is_ok_while_the_brokers_replies_are_withheld() {
    let (t, relay) = broker_behind_relay("").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.declare("results", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    for job in ["on the first connection", "after a reconnect"] {
        t.client.publish(to_queue("jobs", job)).await.unwrap();
        let delivery = consumer.next().await;
        assert_eq!(body(&delivery), job);

        relay.stall(Direction::ToClient);
        let ack = AckRequest { ack_ids: ack_ids([&delivery]), ..Default::default() };
        let mut service = t.client.consumer();
        let (published, acked) = tokio::join!(
            t.client.publish(with_deadline(to_queue("results", job), secs(4))),
            service.ack(with_deadline(ack, secs(4))),
        );
        assert_fails(published, Reason::OutcomeUnknown, "");
        assert_fails(acked, Reason::OutcomeUnknown, "");
        force_reconnect(&relay, &mut consumer).await;
    }

    t.client.publish(to_queue("results", "last")).await.unwrap();
    let once_each = ["on the first connection", "after a reconnect", "last"];
    assert_eq!(t.amqp.drain_bodies("results").await, once_each, "the gateway never resends");
}

#[tokio::test]
async fn a_stream_queue_resumes_from_its_first_unacknowledged_offset() {
    let (t, relay) = broker_behind_relay("").await;
    t.amqp.declare("events", QueueType::Stream).await;
    t.amqp.fill("events", 10).await;
    let offset =
        Some(StreamOffset { position: Some(Position::Named(StreamPosition::First.into())) });
    let options = ConsumeOptions { offset, ..Default::default() };
    let mut consumer = t.client.consume(from_queue_with("events", options)).await;
    let first = consumer.take(10).await;
    t.client.ack(first[..4].iter().chain([&first[6]])).await.unwrap();

    force_reconnect(&relay, &mut consumer).await;
    let mut again = vec![consumer.next().await];
    while body(again.last().unwrap()) != "9" {
        again.push(consumer.next().await);
    }
    // What was acknowledged beyond the gap may come again or not.
    let owed: Vec<_> = bodies(&again).into_iter().filter(|body| *body != "6").collect();
    assert_eq!(owed, ["4", "5", "7", "8", "9"]);
    t.client.ack(&again).await.unwrap();

    relay.refuse();
    consumer.notice(NoticeKind::Interrupted).await;
    t.amqp.publish("events", "during the outage").await;
    relay.restore();
    let next = consumer.next().await;
    assert_eq!((body(&next), next.stream_offset), ("during the outage", Some(10)));
}

#[tokio::test]
async fn a_stream_queue_that_had_delivered_nothing_misses_nothing_in_an_outage() {
    let (t, relay) = broker_behind_relay("").await;
    t.amqp.declare("events", QueueType::Stream).await;
    let mut consumer = t.client.consume(from_queue("events")).await;

    relay.refuse();
    consumer.notice(NoticeKind::Interrupted).await;
    t.amqp.publish("events", "during the outage").await;
    relay.restore();

    assert_eq!(body(&consumer.next().await), "during the outage");
}
