//! The limit of 20 redeliveries that a quorum queue has by default, from RabbitMQ 4.

use std::collections::BTreeSet;

use lapin::{options::BasicGetOptions, types::AMQPValue};
use rabbitgate::pb::*;
use serde_json::json;

use super::{DEAD, broker_is_at_least, die, with_jobs_in};
use crate::{sources::QUIET, support::*};

const DELIVERY_LIMIT: usize = 20;

#[tokio::test]
async fn no_job_is_dropped_when_more_workers_die_holding_it_than_the_limit_allows() {
    const JOBS: usize = 30;
    let t = with_jobs_in(QueueType::Quorum, JOBS).await;
    t.amqp.declare(DEAD, QueueType::Classic).await;

    for _ in 0..25 {
        let mut worker = t.client.consume(from_queue_with("jobs", prefetch(100))).await;
        worker.next().await;
        die(&t, worker).await;
    }

    // The copy that replaces a job near the limit can still be on its way back to the queue.
    let mut missing: BTreeSet<_> = numbers(0..JOBS).into_iter().collect();
    eventually("every job to be queued or set aside", async || {
        for queue in ["jobs", DEAD] {
            let got = t.amqp.channel.basic_get(queue.into(), BasicGetOptions { no_ack: true });
            if let Some(message) = got.await.unwrap() {
                missing.remove(str::from_utf8(&message.delivery.data).unwrap());
            }
        }
        missing.is_empty()
    })
    .await;
}

#[tokio::test]
async fn another_client_can_declare_a_quorum_queue_after_the_gateway_or_before_it() {
    let t = Fixture::new().await;

    t.client.declare("ours", QueueType::Quorum).await;
    t.amqp.declare("ours", QueueType::Quorum).await;
    t.amqp.declare("theirs", QueueType::Quorum).await;
    t.client.declare("theirs", QueueType::Quorum).await;

    let queue = t.vhost.describe("queues", "ours").await;
    assert_eq!(queue["arguments"], json!({ "x-queue-type": "quorum" }));
}

#[tokio::test]
async fn a_quorum_queue_that_the_first_release_declared_still_matches() {
    let t = Fixture::new().await;
    let arguments = amqp_table([
        ("x-queue-type", amqp_string("quorum")),
        ("x-delivery-limit", AMQPValue::LongLongInt(i32::MAX.into())),
    ]);
    t.amqp.declare_with("jobs", arguments).await;
    t.amqp.fill("jobs", 1).await;
    t.amqp.wait_for_ready("jobs", 1).await;

    let stats = t.client.declare_queue(queue_spec("jobs", QueueType::Quorum)).await.unwrap();

    assert_eq!(stats.ready_messages, 1);
}

/// Requeues one job past the limit. Where the broker has none, it just comes again.
async fn assert_a_job_past_the_limit_ends_in(t: &Fixture, queue: &str) {
    t.client.declare("jobs", QueueType::Quorum).await;
    t.amqp.publish("jobs", "job").await;
    let mut worker = t.client.consume(from_queue("jobs")).await;

    for _ in 0..=DELIVERY_LIMIT {
        t.client.nack([&worker.next().await], NackAction::Requeue).await.unwrap();
    }

    if broker_is_at_least(t, 4, 0).await {
        assert_eq!(t.amqp.get(queue).await.data, b"job");
        worker.assert_idle(QUIET).await;
    } else {
        assert_eq!(body(&worker.next().await), "job");
        assert_eq!(t.gateway.metric("jobs_set_aside_total").await, 0.0);
    }
}

#[tokio::test]
async fn an_operators_dead_letter_policy_fires_at_the_limit() {
    let t = Fixture::new().await;
    t.amqp.declare_exchange("failed", "fanout").await;
    t.amqp.declare("graveyard", QueueType::Classic).await;
    t.amqp.bind("failed", "", "graveyard").await;
    let definition = json!({ "dead-letter-exchange": "failed" });
    let policy = json!({ "pattern": "^jobs$", "apply-to": "queues", "definition": definition });
    t.vhost.rabbit.put(&format!("policies/{}/failures", t.vhost.name), policy).await;

    assert_a_job_past_the_limit_ends_in(&t, "graveyard").await;
}

#[tokio::test]
async fn without_a_policy_a_job_at_the_limit_is_set_aside_and_not_dropped() {
    assert_a_job_past_the_limit_ends_in(&Fixture::new().await, DEAD).await;
}

#[tokio::test]
async fn a_job_that_reaches_the_limit_during_an_alarm_is_not_dropped() {
    let node = Node::start("").await;
    let vhost = node.vhost().await;
    let t = Fixture::of(Gateway::on(&vhost.url()).start().await, vhost).await;
    t.amqp.declare("jobs", QueueType::Quorum).await;
    t.amqp.publish("jobs", "job").await;
    let hurried = ConsumeOptions {
        retry: Some(RetryPolicy { max_attempts: 1000, ..Default::default() }),
        ..crate::sources::ack_deadline(millis(100))
    };
    node.alarm(true).await;

    let mut worker = t.client.consume(from_queue_with("jobs", hurried)).await;
    worker.take(DELIVERY_LIMIT).await;
    tokio::time::sleep(secs(3)).await;
    node.alarm(false).await;

    // No more than one of these can be from before the limit.
    assert_eq!(bodies(&worker.take(3).await), ["job"; 3]);
}
