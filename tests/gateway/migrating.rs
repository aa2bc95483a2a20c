//! What docs/migrating.md promises to those who come from Teracloud Streams and from faxe.

use lapin::message::Delivery;
use rabbitgate::pb::{QueueType, Reason};

use crate::{publishers::through, relayed::broker_behind_relay, support::*};

const ALL_ATTEMPTS: &str = r#"broker_reconnect_attempts_total{broker="default"}"#;
const LATEST_ATTEMPTS: &str = r#"broker_latest_reconnect_attempts{broker="default"}"#;

/// The counters of all attempts and of the latest reconnect's, after that many reconnects.
async fn attempts_after(gateway: &Gateway, reconnects: usize) -> (f64, f64) {
    // The first of these lines is from the start.
    let lines = || gateway.logs().matches("connected to the broker").count();
    eventually("a connection to the broker", async || lines() > reconnects).await;
    (gateway.metric(ALL_ATTEMPTS).await, gateway.metric(LATEST_ATTEMPTS).await)
}

#[tokio::test]
async fn a_reconnect_that_succeeds_at_once_counts_as_one_attempt() {
    let (t, relay) = broker_behind_relay("").await;
    assert_eq!(attempts_after(&t.gateway, 0).await, (0.0, 0.0));

    for reconnects in 1..=3 {
        relay.cut();

        assert_eq!(attempts_after(&t.gateway, reconnects).await, (reconnects as f64, 1.0));
    }
}

#[tokio::test]
async fn failed_attempts_count_too_and_each_outage_has_its_own_latest_count() {
    let (t, relay) = broker_behind_relay("").await;

    relay.refuse();
    eventually("three attempts", async || t.gateway.metric(ALL_ATTEMPTS).await >= 3.0).await;
    relay.restore();
    let (all, latest) = attempts_after(&t.gateway, 1).await;
    assert_eq!(latest, all);

    relay.cut();
    assert_eq!(attempts_after(&t.gateway, 2).await, (all + 1.0, 1.0));
}

/// With a publisher `events` that has these settings, and whose every message lands in `seen`.
async fn with_publisher(settings: &str) -> Fixture {
    let t =
        Fixture::with(&format!("[publishers.events]\nexchange = 'amq.fanout'\n{settings}")).await;
    t.amqp.declare("seen", QueueType::Classic).await;
    t.amqp.bind("amq.fanout", "", "seen").await;
    t
}

async fn published(t: &Fixture, record: &str) -> Delivery {
    t.client.publish(through("events", record)).await.unwrap();
    t.amqp.get("seen").await
}

#[tokio::test]
async fn a_record_needs_neither_its_routing_key_nor_its_headers() {
    let settings = "body_field = 'message'\nrouting_key_field = 'key'\nheaders_field = 'meta'";
    let t = with_publisher(settings).await;

    for (record, key, header_count) in [
        (r#"{"message": "hello"}"#, "", 0),
        (r#"{"message": "hello", "key": null, "meta": null}"#, "", 0),
        (r#"{"message": "hello", "key": "paid"}"#, "paid", 0),
        (r#"{"message": "hello", "meta": {"region": "north"}}"#, "", 1),
    ] {
        let message = published(&t, record).await;

        assert_eq!(message.data, b"hello", "{record}");
        assert_eq!(message.routing_key.as_str(), key, "{record}");
        let headers = message.properties.headers().as_ref();
        assert_eq!(headers.map_or(0, |table| table.inner().len()), header_count, "{record}");
    }
}

#[tokio::test]
async fn an_optional_field_of_the_wrong_type_is_still_refused() {
    let settings = "body_field = 'message'\nrouting_key_field = 'key'\nheaders_field = 'meta'";
    let t = with_publisher(settings).await;

    for (record, mentions) in [
        (r#"{"message": "hello", "key": ["paid"]}"#, "is not a string, number or boolean"),
        (r#"{"message": "hello", "meta": "north"}"#, "is not an object of headers"),
    ] {
        let refused = t.client.publish(through("events", record)).await;
        assert_fails(refused, Reason::InvalidRequest, mentions);
    }
}

#[tokio::test]
async fn array_positions_count_from_zero_and_the_page_says_that_faxe_counts_from_one() {
    let t = with_publisher("routing_key_field = 'lines[1].sku'").await;

    let message = published(&t, r#"{"lines": [{"sku": "first"}, {"sku": "second"}]}"#).await;

    assert_eq!(message.routing_key.as_str(), "second");
    let page = include_str!("../../docs/migrating.md");
    assert!(page.contains("count from 0") && page.contains("faxe counts from 1"));
}
