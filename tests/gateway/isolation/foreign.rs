//! Messages that RabbitMQ takes from other clients, and that lapin cannot parse.

use rabbitgate::pb::*;

use super::raw_amqp::{Property, RawPublisher, nested_tables};
use crate::{support::*, traffic::Bystander};

const BINARY: &[u8] = b"\xff\xfe\x00\x80";
const LATIN_1: &[u8] = b"caf\xe9";
const LATIN_1_AS_TEXT: &str = "caf\u{fffd}";

/// Its one raw field, which must have that path.
fn raw<'a>(delivery: &'a Delivery, path: &str) -> &'a [u8] {
    assert_eq!(delivery.raw_fields.keys().collect::<Vec<_>>(), [path]);
    &delivery.raw_fields[path]
}

async fn assert_delivered_and_settled(kind: QueueType) {
    let t = Fixture::new().await;
    let bystander = Bystander::of(&t.gateway).await;
    t.amqp.declare("mixed", kind).await;
    t.amqp.declare_exchange("everything", "fanout").await;
    t.amqp.bind("everything", "", "mixed").await;
    let deep = nested_tables(100);
    let mut foreigner = RawPublisher::connect(&t.vhost).await;
    let messages: [(&[u8], Property); 5] = [
        (b"key", Property::CorrelationId(BINARY)),
        (LATIN_1, Property::CorrelationId(b"text")),
        (b"key", Property::Header { name: LATIN_1, value: b"t\x01" }),
        (b"key", Property::Header { name: b"deep", value: &deep }),
        (b"key", Property::CorrelationId(b"text")),
    ];
    for (number, (key, property)) in messages.into_iter().enumerate() {
        foreigner.publish("everything", key, property, &number.to_string()).await;
    }

    let mut consumer = t.client.consume(from_queue("mixed")).await;
    let got = consumer.take(5).await;
    assert_eq!(bodies(&got), numbers(0..5));
    assert!(got.iter().all(|delivery| delivery.failure.is_none() && !delivery.redelivered));
    assert_eq!(raw(&got[0], "properties.correlation_id"), BINARY);
    assert_eq!(raw(&got[1], "routing_key"), LATIN_1);
    assert_eq!(got[1].routing_key, LATIN_1_AS_TEXT);
    assert_eq!(raw(&got[2], &format!("headers[{LATIN_1_AS_TEXT}].name")), LATIN_1);
    let headers = &got[2].message.as_ref().unwrap().headers;
    assert_eq!(headers[LATIN_1_AS_TEXT], field(field_value::Kind::BoolValue(true)));
    assert!(raw(&got[3], "headers[deep].value").ends_with(&deep[1..]));
    assert!(got[4].raw_fields.is_empty());

    t.client.nack(&got, NackAction::Requeue).await.unwrap();
    let mut again = consumer.take(5).await;
    again.sort_by(|a, b| body(a).cmp(body(b)));
    for (first, second) in got.iter().zip(&again) {
        assert_eq!(first.raw_fields, second.raw_fields);
    }
    t.client.ack(&again).await.unwrap();
    drop(consumer);
    t.amqp.wait_for_consumers("mixed", 0).await;

    bystander.assert_undisturbed().await;
    assert_eq!(t.amqp.ready("mixed").await, 0);
}

#[tokio::test]
async fn unparsable_messages_in_a_classic_queue_arrive_with_their_raw_fields() {
    assert_delivered_and_settled(QueueType::Classic).await;
}

#[tokio::test]
async fn unparsable_messages_in_a_quorum_queue_arrive_with_their_raw_fields() {
    assert_delivered_and_settled(QueueType::Quorum).await;
}
