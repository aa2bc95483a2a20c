//! Ack deadlines and ExtendDeadline.

use std::time::Instant;

use rabbitgate::pb::*;

use super::{QUIET, ack_deadline, extend, pull, pull_from, with_jobs};
use crate::support::*;

#[tokio::test]
async fn only_a_delivery_that_outstays_its_deadline_is_requeued() {
    let t = with_jobs(2).await;
    let started = Instant::now();
    let mut consumer = t.client.consume(from_queue_with("jobs", ack_deadline(secs(1)))).await;
    let held = consumer.take(2).await;
    t.client.ack([&held[1]]).await.unwrap();

    let again = consumer.next().await;

    assert!(started.elapsed() >= secs(1));
    assert_eq!((body(&again), again.redelivered, again.attempt), ("0", true, 1));
    assert_fails(t.client.ack([&held[0]]).await, Reason::StaleAck, "");
    assert_fails(extend(&t.client, &held[0], secs(5)).await, Reason::StaleAck, "");
    t.client.ack([&again]).await.unwrap();
    consumer.assert_idle(QUIET).await;
}

#[tokio::test]
async fn an_extension_counts_from_now() {
    let t = with_jobs(1).await;
    let mut consumer = t.client.consume(from_queue_with("jobs", ack_deadline(secs(1)))).await;
    let held = consumer.next().await;

    let extended = Instant::now();
    extend(&t.client, &held, secs(2)).await.unwrap();

    assert!(consumer.next().await.redelivered);
    assert!(extended.elapsed() >= secs(2));
}

#[tokio::test]
async fn no_deadline_is_promised_beyond_the_brokers_consumer_timeout() {
    let t = Fixture::with("brokers.default.consumer_timeout = '60s'").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 1).await;

    let consumed = t.client.try_consume(from_queue_with("jobs", ack_deadline(secs(61)))).await;
    assert_fails(consumed, Reason::InvalidRequest, "timeout");
    let long = PullRequest { ack_deadline: proto_duration(secs(61)), ..pull_from("jobs") };
    assert_fails(pull(&t.client, long).await, Reason::InvalidRequest, "timeout");

    // The broker counts from the delivery, so time already spent cannot be promised again.
    let mut consumer = t.client.consume(from_queue_with("jobs", ack_deadline(secs(30)))).await;
    let held = consumer.next().await;
    consumer.assert_idle(QUIET).await;
    let extended = extend(&t.client, &held, secs(60) - QUIET / 2).await;
    assert_fails(extended, Reason::InvalidRequest, "timeout");
    t.client.ack([&held]).await.unwrap();
}
