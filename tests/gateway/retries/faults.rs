//! Retries while things break.

use std::collections::HashSet;

use rabbitgate::pb::*;

use super::{PARKED, delayed, next_after, retry_after};
use crate::{
    outbox::declare_full,
    replicas::an_alarm_makes_forwarding_fail_fast,
    sources::{pull_from, pull_one, with_jobs},
    support::*,
};

const JOBS: usize = 100;

/// Fills `jobs`, and retries all of it with delays so spread that some are always on the move.
async fn put_retries_under_way(t: &Fixture) {
    t.amqp.fill("jobs", JOBS).await;
    let mut consumer = t.client.consume(from_queue_with("jobs", prefetch(JOBS as u32))).await;
    let deliveries = consumer.take(JOBS).await;
    for (step, group) in (1..).zip(deliveries.chunks(10)) {
        retry_after(&t.client, group, millis(150 * step)).await.unwrap();
    }
    // The first has come back, and the last is still waiting.
    consumer.next().await;
}

async fn assert_every_retry_arrives(client: &Client) {
    let mut missing: HashSet<_> = numbers(0..JOBS).into_iter().collect();
    let mut consumer = client.consume(from_queue_with("jobs", prefetch(1000))).await;
    while !missing.is_empty() {
        let delivery = consumer.next().await;
        if delivery.attempt == 2 {
            missing.remove(body(&delivery));
        }
    }
}

#[tokio::test]
async fn a_gateway_killed_in_mid_retry_loses_nothing() {
    let mut t = with_jobs(0).await;
    put_retries_under_way(&t).await;

    t.gateway.restart().await;

    assert_every_retry_arrives(&t.gateway.client()).await;
}

/// The two checks share a node, because each boot costs seconds.
#[tokio::test]
async fn an_alarm_fails_forwarding_fast_and_a_broker_killed_in_mid_retry_loses_nothing() {
    let mut node = Node::stopped().await;
    // A dead letter that a booting queue misses is otherwise sent again only after three minutes.
    let prompt = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 3000}]}].\n";
    node.write("advanced.config", prompt);
    node.boot().await;

    an_alarm_makes_forwarding_fail_fast(&node).await;
    a_broker_killed_in_mid_retry_loses_nothing(&mut node).await;
}

async fn a_broker_killed_in_mid_retry_loses_nothing(node: &mut Node) {
    let vhost = node.vhost().await;
    let t = Fixture::of(Gateway::on(&vhost.url()).start().await, vhost).await;
    t.amqp.declare("jobs", QueueType::Quorum).await;
    // A broker loses a quorum queue's messages if it is killed just after declaring it.
    t.amqp.declare("aged", QueueType::Classic).await;
    t.client.publish(delayed(secs(2), to_queue("aged", "x"))).await.unwrap();
    t.amqp.get("aged").await;
    put_retries_under_way(&t).await;

    node.kill();
    node.boot().await;

    t.gateway.wait_for_health("broker", true).await;
    assert_every_retry_arrives(&t.client).await;
}

#[tokio::test]
async fn retries_for_a_deleted_or_full_queue_are_parked_and_delay_nobody_else() {
    let t = with_jobs(1).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    declare_full(&t.amqp, "full").await;
    let for_full = pull_one(&t.client, pull_from("full")).await;
    t.amqp.publish("full", "takes its place").await;
    t.amqp.declare("deleted", QueueType::Classic).await;
    t.amqp.fill("deleted", JOBS).await;
    let mut doomed = t.client.consume(from_queue_with("deleted", prefetch(JOBS as u32))).await;
    let for_deleted = doomed.take(JOBS).await;

    retry_after(&t.client, [&for_full], millis(100)).await.unwrap();
    retry_after(&t.client, &for_deleted, millis(1500)).await.unwrap();
    t.amqp.delete("deleted").await;

    let healthy = consumer.next().await;
    next_after(&mut consumer, millis(1500), retry_after(&t.client, [&healthy], millis(1500))).await;
    t.amqp.wait_for_ready(PARKED, JOBS + 1).await;
}
