//! What a publisher computes from a message: its key, body, headers and correlation id.

use lapin::types::AMQPValue;
use rabbitgate::pb::*;

use super::{refusal_of, through, with_witness, witnessed};
use crate::support::*;

/// The settings of a publisher `events`, which publishes to the witness.
fn events(settings: &str) -> String {
    format!("[publishers.events]\nexchange = 'events'\n{settings}")
}

#[tokio::test]
async fn the_key_comes_from_a_field_and_a_missing_one_fails_only_its_message() {
    let t = with_witness(&events("routing_key_field = 'order.lines[0].sku'")).await;
    let complete = r#"{"order": {"lines": [{"sku": "tea"}, {"sku": "milk"}]}}"#;
    let bodies = [r#"{"order": {"lines": []}}"#, "not JSON", complete];

    let verdicts = t.client.publish_batch(bodies.map(|body| through("events", body))).await;

    let [missing, malformed] = [0, 1].map(|at| verdicts[at].clone().unwrap_err());
    assert_eq!([missing.reason(), malformed.reason()], [Reason::InvalidRequest; 2]);
    assert!(missing.message.contains("order.lines[0].sku"), "{missing:?}");
    let arrived = t.amqp.drain("seen").await;
    assert_eq!(arrived.len(), 1);
    assert_eq!(arrived[0].routing_key.as_str(), "tea");
    assert_eq!(arrived[0].data, complete.as_bytes());
}

#[tokio::test]
async fn the_key_comes_from_an_expression_over_body_and_headers() {
    let expression = "headers.region + '.' + (body.total > 100 ? 'large' : 'small')";
    let t = with_witness(&events(&format!("routing_key_expression = \"{expression}\""))).await;
    let order = |body: &str| with_header(through("events", body), "region", string("north"));

    for (body, key) in [(r#"{"total":250}"#, "north.large"), (r#"{"total":3}"#, "north.small")] {
        assert_eq!(witnessed(&t, order(body)).await.routing_key.as_str(), key);
    }
    assert_fails(t.client.publish(order("{}")).await, Reason::InvalidRequest, "total");
}

#[tokio::test]
async fn a_publisher_that_cannot_work_stops_the_start() {
    for (settings, mentions) in [
        ("routing_key_expression = 'body.total >'", "routing_key_expression"),
        ("routing_key = 'a'\nrouting_key_field = 'b'", "routing_key"),
        ("failover = 'unheard-of'", "unheard-of"),
        ("broker = 'unheard-of'", "unheard-of"),
    ] {
        let said = refusal_of(&events(settings)).await;

        assert!(said.contains("events") && said.contains(mentions), "{said}");
    }
}

#[tokio::test]
async fn computed_keys_pass_the_rules() {
    let settings = "
        publishers.events = { exchange = 'events', routing_key_field = 'key' }
        publishers.direct.routing_key_field = 'key'
        [[clients]]
        identity = '*'
        publishers = ['*']
        routing_keys = ['north.*', 'seen']";
    let t = with_witness(settings).await;
    let keyed = |publisher: &str, key: &str| through(publisher, format!(r#"{{"key":"{key}"}}"#));

    assert_eq!(witnessed(&t, keyed("events", "north.a")).await.routing_key.as_str(), "north.a");

    let computed = t.client.publish(keyed("events", "south.a")).await;
    assert_fails(computed, Reason::AccessDenied, "south.a");
    let own = PublishRequest { routing_key: "south.b".into(), ..keyed("events", "north.a") };
    assert_fails(t.client.publish(own).await, Reason::AccessDenied, "south.b");
    let unwritable_queue = t.client.publish(keyed("direct", "seen")).await;
    assert_fails(unwritable_queue, Reason::AccessDenied, "seen");
    assert_eq!(t.amqp.ready("seen").await, 0);
}

#[tokio::test]
async fn the_body_and_headers_can_be_taken_out_of_a_record() {
    let settings = "routing_key_field = 'to'\nbody_field = 'payload'\nheaders_field = 'meta'";
    let t = with_witness(&events(settings)).await;
    let record = |rest: &str| {
        let json =
            format!(r#"{{"to": "key", "meta": {{"region": "north", "urgent": true}}{rest}}}"#);
        through("events", json)
    };
    let exact = r#"{"z": 12345678901234567890, "a": 1}"#;

    let message = witnessed(&t, record(&format!(r#", "payload": {exact}"#))).await;

    assert_eq!((message.routing_key.as_str(), &message.data[..]), ("key", exact.as_bytes()));
    let headers = [("region", amqp_string("north")), ("urgent", AMQPValue::Boolean(true))];
    assert_eq!(message.properties.headers(), &Some(amqp_table(headers)));
    assert_eq!(witnessed(&t, record(r#", "payload": "a\tb""#)).await.data, b"a\tb");
    assert_fails(t.client.publish(record("")).await, Reason::InvalidRequest, "payload");
}

#[tokio::test]
async fn mqtt_keys_are_translated_for_publishing_and_binding() {
    let settings = "mqtt_keys = true
        declare_exchange.type = 'topic'
        declare_queue.name = 'seen'
        bindings = [{ routing_key = 'plant/+/heat/#' }]";
    let t = Fixture::with(&events(settings)).await;
    let to = |key: &str| PublishRequest { routing_key: key.into(), ..through("events", "21") };

    let message = witnessed(&t, to("plant/7/heat/inlet")).await;

    assert_eq!(message.routing_key.as_str(), "plant.7.heat.inlet");
    assert_fails(t.client.publish(to("plant/7/8/heat")).await, Reason::Unroutable, "");
}

fn from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[tokio::test]
async fn the_phash2_correlation_id_is_the_one_that_erlang_computes() {
    let t = with_witness(&events("correlation_id = 'phash2'")).await;
    let mut checked = 0;

    for row in include_str!("../../fixtures/phash2.tsv").lines().skip(1) {
        let columns: Vec<_> = row.split('\t').collect();
        // The contract carries only keys that are text.
        let Ok(routing_key) = String::from_utf8(from_hex(columns[0])) else { continue };
        let request = PublishRequest { routing_key, ..through("events", from_hex(columns[1])) };

        let message = witnessed(&t, request).await;

        assert_eq!(message.properties.correlation_id(), &Some(columns[2].into()), "{row}");
        checked += 1;
    }
    assert!(checked >= 4);
}
