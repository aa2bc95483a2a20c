//! Exchange sources whose bindings would match nothing, or have gone with their exchange.

use rabbitgate::pb::*;

use crate::support::*;

fn from_exchange(name: &str, routing_keys: &[&str]) -> ConsumeRequest {
    let routing_keys = routing_keys.iter().map(|key| key.to_string()).collect();
    let source = ExchangeSource { name: name.into(), routing_keys, header_match: None };
    ConsumeRequest { source: Some(consume_request::Source::Exchange(source)), ..Default::default() }
}

async fn with_events(kind: &str) -> Fixture {
    let t = Fixture::new().await;
    t.amqp.declare_exchange("events", kind).await;
    t
}

async fn delete_events(t: &Fixture) {
    t.amqp.channel.exchange_delete("events".into(), Default::default()).await.unwrap();
}

#[tokio::test]
async fn each_source_binds_again_and_is_told_when_its_exchange_is_deleted_and_declared_again() {
    let t = with_events("topic").await;
    let mut all = t.client.consume(from_exchange("events", &[])).await;
    let mut some = t.client.consume(from_exchange("events", &["a.*"])).await;

    delete_events(&t).await;
    t.amqp.declare_exchange("events", "topic").await;

    for consumer in [&mut all, &mut some] {
        let notice = within(secs(10), "the notice", consumer.notice(NoticeKind::Resumed)).await;
        assert!(notice.messages_missed);
        assert!(notice.failure.unwrap().message.contains("was deleted"));
    }
    for key in ["b.1", "a.1"] {
        t.amqp.publish_with("events", key, key, Default::default()).await;
    }
    assert_eq!(bodies(&all.take(2).await), ["b.1", "a.1"]);
    assert_eq!(body(&some.next().await), "a.1");
}

#[tokio::test]
async fn a_source_ends_when_its_exchange_stays_deleted() {
    let t = with_events("fanout").await;
    let mut consumer = t.client.consume(from_exchange("events", &[])).await;

    delete_events(&t).await;

    let end = within(secs(15), "the stream to end", consumer.end()).await;
    assert_fails(end, Reason::ConsumerCancelled, "events");
    assert!(t.vhost.describe("exchanges", "events").await.is_null());
}

#[tokio::test]
async fn a_source_on_a_direct_exchange_must_name_its_keys() {
    let t = with_events("direct").await;

    for exchange in ["events", "amq.direct"] {
        let keyless = t.client.try_consume(from_exchange(exchange, &[])).await;
        assert_fails(keyless, Reason::InvalidRequest, "direct exchange");

        let mut keyed = t.client.consume(from_exchange(exchange, &["key"])).await;
        t.amqp.publish_with(exchange, "key", "one", Default::default()).await;
        assert_eq!(body(&keyed.next().await), "one");
    }
}
