//! Policies on `.*`, which reach the gateway's queues and exchanges too.

use std::time::{Duration, Instant};

use rabbitgate::pb::*;
use serde_json::{Value, json};

use super::{LATENESS, worker::Worker};
use crate::{retries::delayed, support::*};

const POLICY: &str = "policies";
const OPERATOR_POLICY: &str = "operator-policies";
/// It takes more than one wait.
const DELAY: Duration = millis(1500);

/// Replaces the host's catch-all policy of that kind.
async fn set(t: &Fixture, kind: &str, definition: &Value) {
    // A failing test shows this, and so which row failed.
    println!("{kind}: {definition}");
    let apply_to = if kind == POLICY { "all" } else { "queues" };
    let policy = json!({ "pattern": ".*", "apply-to": apply_to, "definition": definition });
    t.vhost.rabbit.put(&format!("{kind}/{}/everything", t.vhost.name), policy).await;
}

/// The policy is there before the gateway declares anything.
async fn under(kind: &str, definition: &Value) -> (Fixture, Worker) {
    let t = Fixture::new().await;
    set(&t, kind, definition).await;
    let worker = Worker::start(&t, "jobs").await;
    (t, worker)
}

/// An exchange and a queue `strays`, which keep whatever a policy diverts to them.
async fn declare_strays(t: &Fixture) {
    t.amqp.declare_exchange("strays", "fanout").await;
    t.amqp.declare("strays", QueueType::Classic).await;
    t.amqp.bind("strays", "", "strays").await;
}

/// The first policy meets the queues as they are declared, and the others change them in use.
async fn assert_on_time_under_each(kind: &str, definitions: &[Value]) {
    let (t, mut worker) = under(kind, &definitions[0]).await;
    declare_strays(&t).await;
    for definition in definitions {
        set(&t, kind, definition).await;
        worker.assert_on_time(3, DELAY).await;
        assert_eq!(t.amqp.ready("strays").await, 0);
    }
}

/// Each has a gateway of its own, because one that has seen an overflow refuses for a while.
async fn assert_on_time_or_refused_under_each(kind: &str, definitions: &[Value]) {
    for definition in definitions {
        let (_t, mut worker) = under(kind, definition).await;
        let refusals = worker.refusals(5, DELAY).await;
        assert!(refusals.len() < 10, "even an empty queue refused: {refusals:?}");
        for refusal in refusals {
            let is_full = [Reason::Rejected, Reason::LimitReached].contains(&reason(&refusal));
            assert!(is_full && refusal.message().contains("rabbitgate.wait."), "{refusal:?}");
        }
    }
}

/// A broker refuses a policy with a key that it does not know.
async fn is_rabbitmq_3() -> bool {
    let overview = Rabbit::shared().get("overview").await;
    overview["rabbitmq_version"].as_str().unwrap().starts_with("3.")
}

#[tokio::test]
async fn a_retry_outlasts_a_policy_that_expires_idle_queues() {
    let (_t, mut worker) = under(POLICY, &json!({ "expires": 4000 })).await;

    worker.assert_on_time(3, secs(8)).await;
}

#[tokio::test]
async fn a_retry_outlasts_an_operator_policy_that_expires_idle_queues() {
    let (_t, mut worker) = under(OPERATOR_POLICY, &json!({ "expires": 4000 })).await;

    worker.assert_on_time(3, secs(8)).await;
}

#[tokio::test]
async fn a_policys_time_to_live_does_not_cut_a_delay() {
    let (_t, mut worker) = under(POLICY, &json!({ "message-ttl": 1000 })).await;

    worker.assert_on_time(3, secs(10)).await;
}

#[tokio::test]
async fn an_operator_policys_time_to_live_does_not_cut_a_delay() {
    let (_t, mut worker) = under(OPERATOR_POLICY, &json!({ "message-ttl": 1000 })).await;

    worker.assert_on_time(3, secs(5)).await;
}

#[tokio::test]
async fn an_alternate_exchange_takes_no_retry_of_a_second_queue() {
    let (t, mut first) = under(POLICY, &json!({ "alternate-exchange": "strays" })).await;
    declare_strays(&t).await;
    first.assert_on_time(1, DELAY).await;

    Worker::start(&t, "second").await.assert_on_time(3, DELAY).await;

    assert_eq!(t.amqp.ready("strays").await, 0);
}

#[tokio::test]
async fn no_dead_letter_policy_diverts_a_delay() {
    let definitions = [
        json!({ "dead-letter-exchange": "strays" }),
        json!({ "dead-letter-exchange": "missing" }),
        json!({ "dead-letter-routing-key": "strays" }),
        json!({ "dead-letter-strategy": "at-most-once" }),
        json!({ "overflow": "drop-head" }),
        json!({ "delivery-limit": 1 }),
    ];

    assert_on_time_under_each(POLICY, &definitions).await;
}

#[tokio::test]
async fn no_policy_on_storage_or_placement_changes_a_delay() {
    // A policy applies only to a type of queue that has all its keys, so no row mixes types.
    let mut definitions = vec![
        json!({ "queue-leader-locator": "balanced" }),
        json!({ "initial-cluster-size": 1 }),
        json!({ "max-in-memory-length": 1, "max-in-memory-bytes": 1 }),
        json!({ "queue-mode": "lazy", "queue-version": 2 }),
        json!({ "max-age": "1s", "stream-max-segment-size-bytes": 1000 }),
    ];
    definitions.extend(if is_rabbitmq_3().await {
        [
            json!({ "queue-master-locator": "min-masters" }),
            json!({
                "ha-mode": "exactly",
                "ha-params": 1,
                "ha-sync-mode": "automatic",
                "ha-sync-batch-size": 1,
                "ha-promote-on-shutdown": "always",
                "ha-promote-on-failure": "always",
            }),
        ]
    } else {
        [
            json!({ "consumer-timeout": 60_000, "target-group-size": 1 }),
            json!({ "stream-filter-size-bytes": 32 }),
        ]
    });

    assert_on_time_under_each(POLICY, &definitions).await;
}

#[tokio::test]
async fn no_other_operator_policy_changes_a_delay() {
    let mut definitions = vec![
        json!({ "delivery-limit": 1 }),
        json!({ "max-in-memory-length": 1, "max-in-memory-bytes": 1 }),
    ];
    if !is_rabbitmq_3().await {
        definitions.extend([
            json!({ "overflow": "drop-head" }),
            json!({ "queue-version": 2 }),
            json!({ "target-group-size": 1 }),
        ]);
    }

    assert_on_time_under_each(OPERATOR_POLICY, &definitions).await;
}

#[tokio::test]
async fn under_a_length_limit_a_delay_is_on_time_or_refused_with_the_cause() {
    let definitions = [json!({ "max-length": 2 }), json!({ "max-length-bytes": 100 })];

    assert_on_time_or_refused_under_each(POLICY, &definitions).await;
}

#[tokio::test]
async fn under_an_operators_length_limit_a_delay_is_on_time_or_refused_with_the_cause() {
    let definitions = [json!({ "max-length": 2 }), json!({ "max-length-bytes": 100 })];

    assert_on_time_or_refused_under_each(OPERATOR_POLICY, &definitions).await;
}

#[tokio::test]
async fn no_kind_of_overflow_loses_or_hastens_a_delay_that_was_accepted() {
    let definitions = ["drop-head", "reject-publish", "reject-publish-dlx"]
        .map(|overflow| json!({ "max-length": 2, "overflow": overflow }));

    assert_on_time_or_refused_under_each(POLICY, &definitions).await;
}

#[tokio::test]
async fn a_delivery_limit_does_not_drop_a_message_that_waits_through_crashes() {
    let (mut t, worker) = under(POLICY, &json!({ "delivery-limit": 1 })).await;
    drop(worker);
    t.amqp.declare("later", QueueType::Classic).await;
    let (asked, delay) = (Instant::now(), secs(10));
    t.client.publish(delayed(delay, to_queue("later", "one"))).await.unwrap();

    for _ in 0..3 {
        t.amqp.wait_for_consumers("rabbitgate.wait.8000", 1).await;
        t.gateway.process.kill();
        t.amqp.wait_for_consumers("rabbitgate.wait.8000", 0).await;
        t.gateway.restart().await;
    }

    let limit = delay.saturating_sub(asked.elapsed()) + LATENESS;
    assert_eq!(within(limit, "the message", t.amqp.get("later")).await.data, b"one");
    assert!(asked.elapsed() >= delay, "it came after {:?}", asked.elapsed());
}
