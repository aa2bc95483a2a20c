//! Pull, for callers that cannot hold a stream.

use std::time::Instant;

use rabbitgate::pb::*;
use tokio::time::timeout;

use super::{QUIET, body_form, pull, pull_from, pull_one, text, with_jobs};
use crate::support::*;

#[tokio::test]
async fn pull_takes_what_is_ready_up_to_its_maximum() {
    let t = with_jobs(6).await;
    let mut taken = Vec::new();

    for (max_messages, expected) in [(0, 0..1), (3, 1..4), (100, 4..6), (1, 6..6)] {
        let request = PullRequest { max_messages, ..pull_from("jobs") };
        let deliveries = pull(&t.client, request).await.unwrap();
        assert_eq!(bodies(&deliveries), numbers(expected));
        taken.extend(deliveries);
    }

    t.gateway.client().ack(&taken).await.unwrap();
    t.gateway.wait_for_metric("consumers", 0.0).await;
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn pull_waits_for_a_first_message_and_no_longer_than_asked() {
    let t = with_jobs(0).await;
    let started = Instant::now();
    let brief = PullRequest { wait: proto_duration(QUIET), ..pull_from("jobs") };
    assert_eq!(pull(&t.client, brief).await.unwrap(), []);
    assert!(started.elapsed() >= QUIET);

    let patient = PullRequest { max_messages: 10, ..pull_from("jobs") };
    let mut waiting = Box::pin(pull_one(&t.client, patient));
    assert!(timeout(QUIET, &mut waiting).await.is_err());
    t.amqp.publish("jobs", "late").await;

    assert_eq!(body(&within(secs(10), "the waiting Pull", waiting).await), "late");
}

#[tokio::test]
async fn a_pulled_message_returns_to_its_queue_after_its_deadline() {
    let t = with_jobs(0).await;
    t.amqp.declare("durable", QueueType::Quorum).await;
    t.amqp.publish("durable", "one").await;
    let hurried = PullRequest { ack_deadline: proto_duration(QUIET), ..pull_from("durable") };

    let first = pull_one(&t.client, hurried).await;
    let second = pull_one(&t.client, pull_from("durable")).await;

    assert!(second.redelivered);
    assert_fails(t.client.ack([&first]).await, Reason::StaleAck, "");
    t.client.ack([&second]).await.unwrap();
}

#[tokio::test]
async fn pull_can_decode_and_acknowledge_by_itself() {
    let t = with_jobs(2).await;
    let request = PullRequest { auto_ack: true, charset: "utf-8".into(), ..pull_from("jobs") };

    assert_eq!(body_form(&pull_one(&t.client, request).await), text("0"));

    t.gateway.wait_for_metric("consumers", 0.0).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["1"]);
}

#[tokio::test]
async fn what_does_not_fit_in_the_response_stays_in_the_queue() {
    let t = with_jobs(0).await;
    for _ in 0..5 {
        t.amqp.publish("jobs", vec![b'.'; 40_000]).await;
    }
    let request = PullRequest { max_messages: 5, max_response_bytes: 100_000, ..pull_from("jobs") };

    assert_eq!(pull(&t.client, request).await.unwrap().len(), 2);

    within(secs(10), "the rest", t.amqp.wait_for_ready("jobs", 3)).await;
}

#[tokio::test]
async fn pull_refuses_a_missing_queue_and_a_stream_queue() {
    let t = Fixture::new().await;
    t.amqp.declare("log", QueueType::Stream).await;

    assert_fails(pull(&t.client, pull_from("missing")).await, Reason::NotFound, "missing");
    assert_fails(pull(&t.client, pull_from("log")).await, Reason::Unsupported, "stream");
}

#[tokio::test]
async fn pulling_more_than_fits_does_not_use_up_a_delivery_limit() {
    let t = Fixture::new().await;
    let limit = ("x-delivery-limit", lapin::types::AMQPValue::LongInt(5));
    t.amqp.declare_with("jobs", amqp_table([("x-queue-type", amqp_string("quorum")), limit])).await;
    for _ in 0..40 {
        t.amqp.publish("jobs", vec![b'.'; 40_000]).await;
    }
    let request =
        PullRequest { max_messages: 40, max_response_bytes: 100_000, ..pull_from("jobs") };

    let mut pulled = 0;
    eventually("every message to be pulled", async || {
        let deliveries = pull(&t.client, request.clone()).await.unwrap();
        t.client.ack(&deliveries).await.unwrap();
        pulled += deliveries.len();
        pulled == 40
    })
    .await;
}

#[tokio::test]
async fn in_an_outage_a_pull_gets_its_reason_before_its_deadline() {
    let (t, relay) = crate::relayed::broker_behind_relay("").await;
    relay.refuse();
    t.gateway.wait_for_health("broker", false).await;

    let outcome = t.client.consumer().pull(with_deadline(pull_from("jobs"), secs(3))).await;

    assert_fails(outcome, Reason::BrokerUnavailable, "");
}
