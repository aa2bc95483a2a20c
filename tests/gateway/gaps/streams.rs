//! Stream readers that cannot start, or start again, where they meant to.

use lapin::types::AMQPValue;
use rabbitgate::pb::{stream_offset::Position, *};

use super::{from_log, named};
use crate::{
    profiles::{begin_outage, behind_relay},
    support::*,
};

const MESSAGES: u64 = 50;

async fn first_kept(client: &Client) -> u64 {
    let mut reader = client.consume(from_log(named(StreamPosition::First))).await;
    reader.next().await.stream_offset.unwrap()
}

/// The stream "log", from which retention has removed all but the last few messages.
async fn with_truncated_log() -> Fixture {
    let t = Fixture::new().await;
    let arguments = amqp_table([
        ("x-queue-type", amqp_string("stream")),
        ("x-max-length-bytes", AMQPValue::LongInt(10_000)),
        ("x-stream-max-segment-size-bytes", AMQPValue::LongInt(2000)),
    ]);
    t.amqp.declare_with("log", arguments).await;
    for _ in 0..MESSAGES {
        t.amqp.publish("log", vec![b'.'; 1000]).await;
    }
    eventually("retention to run", async || first_kept(&t.client).await > MESSAGES / 2).await;
    t
}

#[tokio::test]
async fn a_reader_is_told_when_retention_has_removed_its_offset() {
    let t = with_truncated_log().await;

    let mut reader = t.client.consume(from_log(Position::Offset(3))).await;

    let notice = reader.notice(NoticeKind::Resumed).await;
    let offset = reader.next().await.stream_offset.unwrap();
    assert!(notice.messages_missed && offset > MESSAGES / 2, "{notice:?}, then offset {offset}");
    let cause = notice.failure.unwrap().message;
    assert!(cause.contains("retention") && cause.contains(&offset.to_string()), "{cause}");
}

#[tokio::test]
async fn a_reader_that_asked_for_nothing_that_was_removed_gets_no_notice() {
    let t = with_truncated_log().await;

    // Some offsets between these are the stream's own records, and no message's.
    let (mut all, mut kept) =
        (t.client.consume(from_log(named(StreamPosition::First))).await, Vec::new());
    t.amqp.publish("log", "last").await;
    while let delivery = all.next().await
        && body(&delivery) != "last"
    {
        kept.extend(delivery.stream_offset);
    }
    let recent = kept[kept.len() - 3]..=kept[kept.len() - 1];

    for position in recent.map(Position::Offset).chain([named(StreamPosition::First)]) {
        let mut reader = t.client.consume(from_log(position)).await;

        let response = within(PATIENCE, "a response", reader.stream.message()).await;
        assert_eq!(response.unwrap().unwrap().notice, None, "from {position:?}");
    }
}

/// The earlier messages are from the second in which the reader starts, so a time cannot tell them
/// from later ones.
async fn assert_next_survives_an_outage(earlier: u64) {
    let (t, relay) = behind_relay("").await;
    t.client.declare("log", QueueType::Stream).await;
    for _ in 0..earlier {
        t.amqp.publish("log", "before").await;
    }
    let mut reader = t.client.consume(from_log(named(StreamPosition::Next))).await;

    begin_outage(&t, &relay).await;
    reader.notice(NoticeKind::Interrupted).await;
    t.amqp.publish("log", "meanwhile").await;
    relay.restore();

    assert!(!reader.notice(NoticeKind::Resumed).await.messages_missed);
    t.amqp.publish("log", "afterwards").await;
    let deliveries = reader.take(2).await;
    assert_eq!(bodies(&deliveries), ["meanwhile", "afterwards"]);
    assert_eq!(deliveries[0].stream_offset, Some(earlier));
}

#[tokio::test]
async fn a_reader_of_next_that_is_cut_off_before_its_first_message_gets_only_what_came_next() {
    assert_next_survives_an_outage(5).await;
}

#[tokio::test]
async fn a_reader_of_next_on_an_empty_stream_gets_what_came_during_an_outage() {
    assert_next_survives_an_outage(0).await;
}
