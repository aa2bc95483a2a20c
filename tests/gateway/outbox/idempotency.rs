//! A key publishes its message once.

use futures_util::future::join_all;
use rabbitgate::pb::*;

use super::{OUTBOX, buffered, stored};
use crate::{profiles::behind_relay, support::*};

fn keyed(key: &str, body: &str) -> PublishRequest {
    PublishRequest { idempotency_key: key.into(), ..to_queue("jobs", body) }
}

async fn with_queue(settings: &str) -> Fixture {
    let t = Fixture::with(settings).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t
}

#[tokio::test]
async fn repeats_share_the_first_result_under_every_guarantee() {
    let t = with_queue(OUTBOX).await;

    for request in [keyed("a", "a"), stored(keyed("b", "b")), buffered(keyed("c", "c"))] {
        let mut results = join_all((0..10).map(|_| t.client.publish(request.clone()))).await;
        results.push(t.client.publish(request).await);
        let results: Vec<_> = results.into_iter().map(Result::unwrap).collect();
        assert_eq!(results.iter().filter(|result| !result.duplicate).count(), 1);
        assert!(results.iter().all(|result| result.message_id == results[0].message_id));
    }

    t.gateway.wait_for_metric("outbox_messages", 0.0).await;
    t.gateway.wait_for_metric("buffered_messages", 0.0).await;
    t.amqp.wait_for_ready("jobs", 3).await;
}

#[tokio::test]
async fn the_same_key_with_other_content_is_a_conflict() {
    let t = with_queue("").await;
    t.client.publish(keyed("key", "one")).await.unwrap();

    for other in [
        keyed("key", "two"),
        with_header(keyed("key", "one"), "region", string("north")),
        PublishRequest { routing_key: "elsewhere".into(), ..keyed("key", "one") },
    ] {
        assert_fails(t.client.publish(other).await, Reason::Conflict, "key");
    }

    assert_eq!(t.amqp.drain_bodies("jobs").await, ["one"]);
}

#[tokio::test]
async fn each_client_has_its_own_keys() {
    let t = with_queue("").await;

    let mine = t.client.publish(keyed("key", "one")).await.unwrap();
    let theirs = t.gateway.client_as("other").publish(keyed("key", "one")).await.unwrap();

    assert_ne!(mine.message_id, theirs.message_id);
    assert_eq!(t.amqp.ready("jobs").await, 2);
}

#[tokio::test]
async fn a_failure_is_not_remembered() {
    let t = Fixture::new().await;
    assert_fails(t.client.publish(keyed("key", "one")).await, Reason::Unroutable, "jobs");
    t.amqp.declare("jobs", QueueType::Classic).await;

    assert!(!t.client.publish(keyed("key", "one")).await.unwrap().duplicate);

    assert_eq!(t.amqp.drain_bodies("jobs").await, ["one"]);
}

#[tokio::test]
async fn a_success_is_remembered_after_its_caller_has_left() {
    let (t, relay) = behind_relay("").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish(to_queue("jobs", "before")).await.unwrap();

    relay.stall(Direction::ToClient);
    tokio::select! {
        result = t.client.publish(keyed("key", "once")) => panic!("unconfirmed, yet {result:?}"),
        () = t.amqp.wait_for_ready("jobs", 2) => {}
    }
    // This follows the cancellation on the same connection.
    t.client.serving("").await.unwrap();
    relay.restore();
    t.client.publish(to_queue("jobs", "after")).await.unwrap();

    assert!(t.client.publish(keyed("key", "once")).await.unwrap().duplicate);
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["before", "once", "after"]);
}

#[tokio::test]
async fn a_key_that_left_the_window_is_published_again_under_the_same_message_id() {
    let t = with_queue("limits.idempotency_keys = 4").await;
    let oldest = t.client.publish(keyed("oldest", "x")).await.unwrap();
    for key in numbers(0..10) {
        t.client.publish(keyed(&key, "x")).await.unwrap();
    }

    assert!(t.client.publish(keyed("7", "x")).await.unwrap().duplicate);
    assert_eq!(t.client.publish(keyed("oldest", "x")).await.unwrap(), oldest);
    assert_eq!(t.amqp.ready("jobs").await, 12);
}
