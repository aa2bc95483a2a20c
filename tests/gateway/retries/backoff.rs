//! NACK_ACTION_RETRY: its delays, its attempts, and where the message ends.

use rabbitgate::pb::{field_value::Kind, *};

use super::{next_after, retry_after};
use crate::{
    outbox::declare_full,
    sources::{pull_from, pull_one, with_jobs},
    support::*,
};

fn retrying(policy: RetryPolicy) -> ConsumeRequest {
    from_queue_with("jobs", ConsumeOptions { retry: Some(policy), ..prefetch(1) })
}

fn one_attempt_then(dead_letter_queue: &str) -> RetryPolicy {
    let dead_letter_queue = dead_letter_queue.into();
    RetryPolicy { max_attempts: 1, dead_letter_queue, ..Default::default() }
}

#[tokio::test]
async fn the_delay_doubles_up_to_its_maximum_and_the_last_attempt_is_dead_lettered() {
    let t = with_jobs(1).await;
    let policy = RetryPolicy {
        max_attempts: 8,
        initial_delay: proto_duration(millis(100)),
        max_delay: proto_duration(millis(400)),
        ..Default::default()
    };
    let mut consumer = t.client.consume(retrying(policy)).await;
    let mut delivery = consumer.next().await;

    for (attempt, delay) in (2..).zip([100, 200, 400, 400, 400, 400, 400]) {
        let nack = t.client.nack([&delivery], NackAction::Retry);
        let next = next_after(&mut consumer, millis(delay), nack).await;
        assert_eq!(next.attempt, attempt);
        delivery = next;
    }
    t.client.nack([&delivery], NackAction::Retry).await.unwrap();

    assert_eq!(t.amqp.get("jobs.dead").await.data, b"0");
    t.gateway.wait_for_metric("unsettled_deliveries", 0.0).await;
}

#[tokio::test]
async fn without_a_policy_there_are_five_attempts_and_a_waiting_one_holds_no_prefetch_slot() {
    let t = with_jobs(2).await;
    let mut consumer = t.client.consume(from_queue_with("jobs", prefetch(1))).await;

    retry_after(&t.client, [&consumer.next().await], secs(3600)).await.unwrap();

    for attempt in 1..=5 {
        let delivery = consumer.next().await;
        assert_eq!((body(&delivery), delivery.attempt), ("1", attempt));
        retry_after(&t.client, [&delivery], millis(10)).await.unwrap();
    }
    assert_eq!(t.amqp.get("jobs.dead").await.data, b"1");
}

#[tokio::test]
async fn a_retry_returns_unchanged_to_its_own_queue_and_to_no_sibling() {
    let t = with_jobs(0).await;
    for (key, queue) in [("order.*", "jobs"), ("order.*", "sibling"), ("copy", "copied")] {
        t.amqp.declare(queue, QueueType::Classic).await;
        t.amqp.bind("amq.topic", key, queue).await;
    }
    let properties = MessageProperties {
        correlation_id: Some("order-7".into()),
        user_id: Some("guest".into()),
        ..Default::default()
    };
    let request = with_properties(to_exchange("amq.topic", "order.new", "one"), properties);
    let request = with_header(request, "CC", array([string("copy"), string("sibling")]));
    t.client.publish(with_header(request, "lines", Kind::Int64Value(3))).await.unwrap();
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let first = consumer.next().await;

    let mut latest = first.clone();
    for attempt in 2..=3 {
        let retry = retry_after(&t.client, [&latest], millis(100));
        let next = next_after(&mut consumer, millis(100), retry).await;
        assert_eq!(next, Delivery { ack_id: next.ack_id.clone(), attempt, ..first.clone() });
        latest = next;
    }

    assert_eq!((t.amqp.ready("sibling").await, t.amqp.ready("copied").await), (1, 1));
}

#[tokio::test]
async fn the_original_stays_until_the_dead_letter_queue_has_taken_its_copy() {
    let t = with_jobs(1).await;
    declare_full(&t.amqp, "failed").await;
    let mut consumer = t.client.consume(retrying(one_attempt_then("failed"))).await;

    let refused = t.client.nack([&consumer.next().await], NackAction::Retry).await;
    assert_fails(refused, Reason::Rejected, "");
    drop(consumer);
    t.amqp.wait_for_ready("jobs", 1).await;

    t.amqp.get("failed").await;
    let request = PullRequest { retry: Some(one_attempt_then("failed")), ..pull_from("jobs") };
    t.client.nack([&pull_one(&t.client, request).await], NackAction::Retry).await.unwrap();
    assert_eq!(t.amqp.drain_bodies("failed").await, ["0"]);
}

#[tokio::test]
async fn a_named_dead_letter_queue_needs_write_permission() {
    let t = Fixture::with("clients = [{ identity = '*', read = ['jobs'] }]").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 1).await;

    let named = t.client.try_consume(retrying(one_attempt_then("payroll"))).await;
    assert_fails(named, Reason::AccessDenied, "payroll");
    assert_eq!(t.amqp.ready("jobs").await, 1);
}

#[tokio::test]
async fn a_message_rejected_after_a_retry_is_dead_lettered_by_its_first_routing_key() {
    let t = Fixture::new().await;
    for exchange in ["events", "failed"] {
        t.amqp.declare_exchange(exchange, "direct").await;
    }
    t.amqp
        .declare_with("jobs", amqp_table([("x-dead-letter-exchange", amqp_string("failed"))]))
        .await;
    t.amqp.declare("graveyard", QueueType::Classic).await;
    t.amqp.bind("events", "order.placed", "jobs").await;
    t.amqp.bind("failed", "order.placed", "graveyard").await;
    t.client.publish(to_exchange("events", "order.placed", "job")).await.unwrap();
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    super::retry_after(&t.client, [&consumer.next().await], millis(10)).await.unwrap();
    t.client.nack([&consumer.next().await], NackAction::Reject).await.unwrap();

    assert_eq!(t.amqp.get("graveyard").await.data, b"job");
}
