//! Skipping what this client has already acknowledged.

use lapin::BasicProperties;
use rabbitgate::pb::*;

use super::with_jobs;
use crate::support::*;

async fn deduplicating(client: &Client, settings: Deduplication) -> Consumer {
    let options = ConsumeOptions { deduplication: Some(settings), ..prefetch(1) };
    client.consume(from_queue_with("jobs", options)).await
}

fn message_id(id: &str) -> BasicProperties {
    BasicProperties::default().with_message_id(id.into())
}

/// Publishes a message and a marker, acknowledges what comes, and tells whether the message came.
async fn passes(t: &Fixture, to: &mut Consumer, text: &str, properties: BasicProperties) -> bool {
    t.amqp.publish_with("", "jobs", text, properties).await;
    t.amqp.publish("jobs", "marker").await;
    let first = to.next().await;
    t.client.ack([&first]).await.unwrap();
    let passed = body(&first) == text;
    if passed {
        t.client.ack([&to.next().await]).await.unwrap();
    }
    passed
}

#[tokio::test]
async fn only_a_message_with_the_same_id_key_and_body_is_skipped() {
    let t = with_jobs(0).await;
    let mut consumer = deduplicating(&t.client, Deduplication::default()).await;

    assert!(passes(&t, &mut consumer, "one", message_id("a")).await);
    assert!(!passes(&t, &mut consumer, "one", message_id("a")).await);
    assert!(passes(&t, &mut consumer, "one", message_id("b")).await);
    assert!(passes(&t, &mut consumer, "two", message_id("a")).await);
    for _ in 0..2 {
        assert!(passes(&t, &mut consumer, "no id", BasicProperties::default()).await);
    }

    t.amqp.bind("amq.direct", "another key", "jobs").await;
    t.amqp.publish_with("amq.direct", "another key", "one", message_id("a")).await;
    assert_eq!(consumer.next().await.routing_key, "another key");
}

#[tokio::test]
async fn the_correlation_id_can_be_the_key_and_the_window_is_bounded() {
    let t = with_jobs(0).await;
    let settings = Deduplication { by_correlation_id: true, window: 2 };
    let mut consumer = deduplicating(&t.client, settings).await;
    let correlated = |id: &str| message_id(&unique("id")).with_correlation_id(id.into());

    for id in numbers(0..6) {
        assert!(passes(&t, &mut consumer, "same", correlated(&id)).await);
    }

    assert!(!passes(&t, &mut consumer, "same", correlated("5")).await);
    assert!(passes(&t, &mut consumer, "same", correlated("0")).await);
}

#[tokio::test]
async fn a_requeued_or_retried_message_is_never_swallowed() {
    let t = with_jobs(0).await;
    let mut consumer = deduplicating(&t.client, Deduplication::default()).await;
    t.amqp.publish_with("", "jobs", "one", message_id("a")).await;

    for action in [NackAction::Requeue, NackAction::Retry] {
        t.client.nack([&consumer.next().await], action).await.unwrap();
    }

    let last = consumer.next().await;
    assert_eq!((body(&last), last.attempt), ("one", 2));
    t.client.ack([&last]).await.unwrap();
    assert!(!passes(&t, &mut consumer, "one", message_id("a")).await);
}

#[tokio::test]
async fn the_window_belongs_to_the_client_and_outlives_its_stream() {
    let t = with_jobs(0).await;

    for first_stream in [true, false] {
        let mut consumer = deduplicating(&t.client, Deduplication::default()).await;
        assert_eq!(passes(&t, &mut consumer, "one", message_id("a")).await, first_stream);
        drop(consumer);
        t.amqp.wait_for_consumers("jobs", 0).await;
    }

    assert_eq!(t.amqp.ready("jobs").await, 0);
    t.amqp.publish_with("", "jobs", "one", message_id("a")).await;
    let other = t.gateway.client_as("other");
    assert_eq!(body(&deduplicating(&other, Deduplication::default()).await.next().await), "one");
}
