//! Consuming from an exchange, through a temporary queue.

use rabbitgate::pb::*;

use super::{exchange, temporary_queues};
use crate::{
    outbox::publish_all,
    profiles::{begin_outage, behind_relay},
    support::*,
};

fn from_exchange(source: ExchangeSource) -> ConsumeRequest {
    ConsumeRequest { source: Some(consume_request::Source::Exchange(source)), ..Default::default() }
}

fn everything() -> ConsumeRequest {
    from_exchange(exchange("amq.topic", &[]))
}

async fn announce(t: &Fixture, key: &str) {
    t.amqp.publish_with("amq.topic", key, key, Default::default()).await;
}

#[tokio::test]
async fn each_stream_gets_its_own_copy_of_what_its_keys_match() {
    let t = Fixture::new().await;
    let mut some = t.client.consume(from_exchange(exchange("amq.topic", &["a.*", "c"]))).await;
    let mut all = t.client.consume(everything()).await;

    for key in ["a.1", "b.1", "c"] {
        announce(&t, key).await;
    }

    let matched = some.take(2).await;
    assert_eq!(bodies(&matched), ["a.1", "c"]);
    assert_eq!(
        (matched[0].exchange.as_str(), matched[0].routing_key.as_str()),
        ("amq.topic", "a.1")
    );
    t.client.ack(&matched).await.unwrap();
    assert_eq!(bodies(&all.take(3).await), ["a.1", "b.1", "c"]);
}

#[tokio::test]
async fn a_header_match_selects_from_a_headers_exchange() {
    let t = Fixture::new().await;
    let headers = fields([("colour", string("red")), ("size", string("large"))]);
    let header_match = Some(HeaderMatch { any: true, headers });
    let source = ExchangeSource { header_match, ..exchange("amq.headers", &[]) };
    let mut consumer = t.client.consume(from_exchange(source)).await;
    let coloured = |colour: &str| {
        with_header(to_exchange("amq.headers", "", colour), "colour", string(colour))
    };

    assert_fails(t.client.publish(coloured("blue")).await, Reason::Unroutable, "");
    t.client.publish(coloured("red")).await.unwrap();

    assert_eq!(body(&consumer.next().await), "red");
}

#[tokio::test]
async fn an_exchange_source_needs_read_on_an_exchange_that_exists() {
    let t = Fixture::with("clients = [{ identity = '*', read = ['amq.fanout', 'missing'] }]").await;

    assert_fails(t.client.try_consume(everything()).await, Reason::AccessDenied, "amq.topic");
    let missing = t.client.try_consume(from_exchange(exchange("missing", &[]))).await;
    assert_fails(missing, Reason::NotFound, "missing");
    temporary_queues(&t.vhost, 0).await;

    let mut consumer = t.client.consume(from_exchange(exchange("amq.fanout", &[]))).await;
    t.amqp.publish_with("amq.fanout", "any", "one", Default::default()).await;
    assert_eq!(body(&consumer.next().await), "one");
}

#[tokio::test]
async fn the_temporary_queue_is_removed_with_its_stream() {
    let t = Fixture::new().await;
    let consumer = t.client.consume(everything()).await;
    temporary_queues(&t.vhost, 1).await;

    drop(consumer);

    temporary_queues(&t.vhost, 0).await;
}

#[tokio::test]
async fn the_temporary_queue_expires_after_a_crash() {
    let mut t = Fixture::with("limits.temporary_queue_expiry = '1s'").await;
    let _consumer = t.client.consume(everything()).await;
    temporary_queues(&t.vhost, 1).await;

    t.gateway.process.kill();

    temporary_queues(&t.vhost, 0).await;
}

#[tokio::test]
async fn the_temporary_queue_collects_through_an_outage() {
    let (t, relay) = behind_relay("").await;
    let mut consumer = t.client.consume(everything()).await;

    begin_outage(&t, &relay).await;
    consumer.notice(NoticeKind::Interrupted).await;
    announce(&t, "meanwhile").await;
    relay.restore();

    assert!(!consumer.notice(NoticeKind::Resumed).await.messages_missed);
    assert_eq!(body(&consumer.next().await), "meanwhile");
}

#[tokio::test]
async fn a_stream_is_told_when_its_temporary_queue_had_to_be_made_again() {
    let (t, relay) = behind_relay("").await;
    let mut consumer = t.client.consume(everything()).await;

    begin_outage(&t, &relay).await;
    t.amqp.delete(&temporary_queues(&t.vhost, 1).await[0]).await;
    relay.restore();

    assert!(consumer.notice(NoticeKind::Resumed).await.messages_missed);
    announce(&t, "afterwards").await;
    assert_eq!(body(&consumer.next().await), "afterwards");
}

#[tokio::test]
async fn a_full_temporary_queue_drops_its_oldest_and_the_stream_is_told() {
    keeps_the_newest_five("limits.temporary_queue_messages = 5").await;
}

#[tokio::test]
async fn a_temporary_queue_is_also_bounded_in_bytes() {
    keeps_the_newest_five("limits.temporary_queue_bytes = 10").await;
}

/// The five that it keeps have bodies of two bytes.
async fn keeps_the_newest_five(settings: &str) {
    let t = Fixture::with(settings).await;
    let request = ConsumeRequest { options: Some(prefetch(1)), ..everything() };
    let mut consumer = t.client.consume(request).await;
    announce(&t, "held").await;
    let mut held = consumer.next().await;

    let flood = numbers(0..20).into_iter().map(|number| to_exchange("amq.topic", "key", number));
    publish_all(&t.client, flood).await;

    for newest in numbers(15..20) {
        t.client.ack([&held]).await.unwrap();
        held = consumer.next().await;
        assert_eq!(body(&held), newest);
    }
    let notice = consumer.notice(NoticeKind::Resumed).await;
    assert!(notice.messages_missed);
    assert_eq!(notice.failure.unwrap().reason(), Reason::LimitReached);
}

#[tokio::test]
async fn the_last_attempt_from_one_of_the_brokers_own_exchanges_has_a_dead_letter_queue() {
    let t = Fixture::new().await;
    let retry = Some(RetryPolicy { max_attempts: 1, ..Default::default() });
    let options = Some(ConsumeOptions { retry, ..Default::default() });
    let mut consumer = t.client.consume(ConsumeRequest { options, ..everything() }).await;
    announce(&t, "doomed").await;

    t.client.nack([&consumer.next().await], NackAction::Retry).await.unwrap();

    assert_eq!(t.amqp.drain_bodies("dead.amq.topic").await, ["doomed"]);
}
