//! `PublishRequest.delay`.

use rabbitgate::pb::*;

use super::{PARKED, delayed, next_after, retry_after};
use crate::{
    outbox::{OUTBOX, buffered, stored},
    sources::{QUIET, with_jobs},
    support::*,
};

#[tokio::test]
async fn a_delayed_message_comes_on_time_under_every_guarantee_past_those_that_wait_longer() {
    let t = Fixture::with(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let week = secs(7 * 24 * 3600);
    t.client.publish(delayed(week, to_queue("jobs", "next week"))).await.unwrap();
    let soon = || to_queue("jobs", "soon");

    for (delay, request) in
        [(1, soon()), (1130, soon()), (370, stored(soon())), (370, buffered(soon()))]
    {
        let publish = t.client.publish(delayed(millis(delay), request));
        let delivery = next_after(&mut consumer, millis(delay), publish).await;
        assert_eq!((body(&delivery), delivery.attempt), ("soon", 1));
    }

    let too_long = t.client.publish(delayed(week + secs(1), soon())).await;
    assert_fails(too_long, Reason::InvalidRequest, "delay");
}

#[tokio::test]
async fn a_plain_client_cannot_tell_that_a_message_was_delayed() {
    let t = with_jobs(0).await;
    t.amqp.declare("copied", QueueType::Classic).await;
    t.amqp.bind("amq.direct", "key", "jobs").await;
    t.amqp.bind("amq.direct", "copy", "copied").await;
    let properties = MessageProperties {
        message_id: Some("same".into()),
        expiration: proto_duration(secs(60)),
        ..Default::default()
    };
    let request = with_properties(to_exchange("amq.direct", "key", "one"), properties);
    let request = with_header(request, "CC", array([string("copy")]));

    t.client.publish(request.clone()).await.unwrap();
    t.client.publish(delayed(QUIET, request)).await.unwrap();

    let (prompt, late) = (t.amqp.get("jobs").await, t.amqp.get("jobs").await);
    assert_eq!((late.exchange, late.routing_key), (prompt.exchange, prompt.routing_key));
    assert_eq!((late.properties, late.data), (prompt.properties, prompt.data));
    t.amqp.wait_for_ready("copied", 2).await;
}

#[tokio::test]
async fn a_short_expiration_does_not_cut_the_delay() {
    let t = with_jobs(0).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let fleeting = MessageProperties { expiration: proto_duration(QUIET), ..Default::default() };
    let request = with_properties(to_queue("jobs", "one"), fleeting);

    let publish = t.client.publish(delayed(millis(1500), request));

    assert_eq!(body(&next_after(&mut consumer, millis(1500), publish).await), "one");
}

#[tokio::test]
async fn a_delayed_message_that_proves_unroutable_is_parked_unless_that_was_allowed() {
    let t = Fixture::new().await;
    let allowed = PublishRequest { allow_unroutable: true, ..to_queue("nowhere", "unwanted") };

    for request in [allowed, to_queue("nowhere", "stray"), to_exchange("missing", "key", "stray")] {
        t.client.publish(delayed(millis(50), request)).await.unwrap();
    }

    t.amqp.wait_for_ready(PARKED, 2).await;
    assert_eq!(t.amqp.drain_bodies(PARKED).await, ["stray", "stray"]);
    t.gateway.wait_for_metric("delayed_parked_total", 2.0).await;
}

#[tokio::test]
async fn a_profile_without_delays_refuses_them_and_declares_nothing() {
    let t = Fixture::with("brokers.default.delays = false").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 1).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let held = consumer.next().await;

    let published = t.client.publish(delayed(QUIET, to_queue("jobs", "one"))).await;
    assert_fails(published, Reason::Unsupported, "delays");
    assert_fails(retry_after(&t.client, [&held], QUIET).await, Reason::Unsupported, "delays");

    t.client.ack([&held]).await.unwrap();
    assert!(t.vhost.describe("queues", "rabbitgate.due").await.is_null());
}
