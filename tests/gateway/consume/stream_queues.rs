//! Stream queues and their offsets.

use std::time::SystemTime;

use rabbitgate::pb::{field_value::Kind, stream_offset::Position, *};

use crate::support::*;

fn starting_at(queue: &str, position: Position) -> ConsumeRequest {
    let offset = Some(StreamOffset { position: Some(position) });
    from_queue_with(queue, ConsumeOptions { offset, ..prefetch(5) })
}

fn named(position: StreamPosition) -> Position {
    Position::Named(position.into())
}

/// The stream "log", with each message in a chunk of its own.
async fn log_of(messages: usize) -> Fixture {
    let t = Fixture::new().await;
    t.client.declare("log", QueueType::Stream).await;
    for number in numbers(0..messages) {
        t.client.publish(to_queue("log", number)).await.unwrap();
    }
    t
}

#[tokio::test]
async fn a_consumer_starts_where_its_offset_says() {
    let t = log_of(5).await;
    let an_hour_ago = Position::Time((SystemTime::now() - secs(3600)).into());
    let cases = [
        (named(StreamPosition::First), 0),
        (named(StreamPosition::Last), 4),
        (Position::Offset(2), 2),
        (an_hour_ago, 0),
    ];

    for (position, offset) in cases {
        let first = t.client.consume(starting_at("log", position)).await.next().await;
        assert_eq!(first.stream_offset, Some(offset), "from {position:?}");
        assert_eq!(body(&first), offset.to_string());
    }
}

#[tokio::test]
async fn without_an_offset_a_consumer_starts_at_the_next_message() {
    let t = log_of(3).await;
    let unset = t.client.consume(from_queue("log")).await;
    let next = t.client.consume(starting_at("log", named(StreamPosition::Next))).await;

    t.client.publish(to_queue("log", "new")).await.unwrap();

    for mut consumer in [unset, next] {
        let delivery = consumer.next().await;
        assert_eq!((body(&delivery), delivery.stream_offset), ("new", Some(3)));
    }
}

#[tokio::test]
async fn acks_let_more_through_and_remove_nothing() {
    let t = log_of(20).await;
    let from_the_start = starting_at("log", named(StreamPosition::First));

    let mut manual = t.client.consume(from_the_start.clone()).await;
    for number in numbers(0..20) {
        let delivery = manual.next().await;
        assert_eq!(body(&delivery), number);
        t.client.ack([&delivery]).await.unwrap();
    }

    let mut automatic = from_the_start;
    automatic.options.as_mut().unwrap().auto_ack = Some(true);
    assert_eq!(bodies(&t.client.consume(automatic).await.take(20).await), numbers(0..20));
}

#[tokio::test]
async fn a_nack_is_unsupported_and_the_delivery_can_still_be_acknowledged() {
    let t = log_of(1).await;
    let mut consumer = t.client.consume(starting_at("log", Position::Offset(0))).await;
    let delivery = consumer.next().await;

    let result = t.client.nack([&delivery], NackAction::Requeue).await;

    assert_fails(result, Reason::Unsupported, "stream");
    t.client.ack([&delivery]).await.unwrap();
}

#[tokio::test]
async fn other_queues_have_no_offsets_whatever_a_header_claims() {
    let t = Fixture::new().await;
    t.client.declare("jobs", QueueType::Classic).await;
    let forged = with_header(to_queue("jobs", "x"), "x-stream-offset", Kind::Int64Value(7));
    t.client.publish(forged).await.unwrap();

    let result = t.client.try_consume(starting_at("jobs", Position::Offset(0))).await;

    assert_fails(result, Reason::Unsupported, "offset");
    assert_eq!(t.client.consume(from_queue("jobs")).await.next().await.stream_offset, None);
}
