//! No envelope: a plain AMQP client sees the same bodies, properties and headers, both ways.

use std::time::Duration;

use lapin::{
    BasicProperties,
    types::{self as amqp, AMQPValue},
};
use prost_types::{Struct, Timestamp};
use rabbitgate::pb::{amqp_message::Body, field_value::Kind, *};

use crate::support::*;

const NOON: Timestamp = Timestamp { seconds: 1_700_000_000, nanos: 0 };

async fn seen_over_amqp(t: &Fixture, message: AmqpMessage) -> lapin::message::Delivery {
    t.amqp.declare("out", QueueType::Classic).await;
    let request = PublishRequest { message: Some(message), ..to_queue("out", "") };
    t.client.publish(request).await.unwrap();
    t.amqp.get("out").await
}

async fn seen_over_grpc(t: &Fixture, body: &[u8], properties: BasicProperties) -> AmqpMessage {
    t.amqp.declare("in", QueueType::Classic).await;
    t.amqp.publish_with("", "in", body, properties).await;
    t.client.consume(from_queue("in")).await.next().await.message.unwrap()
}

fn with_body(body: Body) -> AmqpMessage {
    AmqpMessage { body: Some(body), ..Default::default() }
}

fn every_property() -> (MessageProperties, BasicProperties) {
    let ours = MessageProperties {
        content_type: Some("image/png".into()),
        content_encoding: Some("gzip".into()),
        delivery_mode: DeliveryMode::Transient.into(),
        priority: Some(200),
        correlation_id: Some("correlation".into()),
        reply_to: Some("replies".into()),
        expiration: proto_duration(millis(90_500)),
        message_id: Some("id-é".into()),
        timestamp: Some(NOON),
        r#type: Some("order.placed".into()),
        user_id: Some("guest".into()),
        app_id: Some(String::new()),
    };
    let theirs = BasicProperties::default()
        .with_content_type("image/png".into())
        .with_content_encoding("gzip".into())
        .with_delivery_mode(1)
        .with_priority(200)
        .with_correlation_id("correlation".into())
        .with_reply_to("replies".into())
        .with_expiration("90500".into())
        .with_message_id("id-é".into())
        .with_timestamp(1_700_000_000)
        .with_type("order.placed".into())
        .with_user_id("guest".into())
        .with_app_id("".into());
    (ours, theirs)
}

fn every_header_type() -> Vec<(Kind, AMQPValue)> {
    let decimal = DecimalValue { scale: 2, unscaled: -1999 };
    let amqp_decimal = amqp::DecimalValue { scale: 2, value: (-1999i32).cast_unsigned() };
    let table = FieldTable { fields: fields([("inner", array([string("deep")]))]) };
    let inner = AMQPValue::FieldArray(vec![amqp_string("deep")].into());
    vec![
        (string("naïve"), amqp_string("naïve")),
        (Kind::BytesValue(vec![0, 255].into()), AMQPValue::ByteArray(vec![0, 255].into())),
        (Kind::BoolValue(true), AMQPValue::Boolean(true)),
        (Kind::Int32Value(i32::MIN), AMQPValue::LongInt(i32::MIN)),
        (Kind::Int64Value(i64::MAX), AMQPValue::LongLongInt(i64::MAX)),
        (Kind::FloatValue(1.5), AMQPValue::Float(1.5)),
        (Kind::DoubleValue(-0.1), AMQPValue::Double(-0.1)),
        (Kind::DecimalValue(decimal), AMQPValue::DecimalValue(amqp_decimal)),
        (Kind::TimestampValue(NOON), AMQPValue::Timestamp(1_700_000_000)),
        (Kind::NullValue(0), AMQPValue::Void),
        (
            array([Kind::Int32Value(1), string("two")]),
            AMQPValue::FieldArray(vec![AMQPValue::LongInt(1), amqp_string("two")].into()),
        ),
        (Kind::TableValue(table), AMQPValue::FieldTable(amqp_table([("inner", inner)]))),
    ]
}

/// The same values under the same names, as a message and as AMQP's table.
fn headers(pairs: Vec<(Kind, AMQPValue)>) -> (AmqpMessage, amqp::FieldTable) {
    let (mut ours, mut theirs) = (AmqpMessage::default(), amqp::FieldTable::default());
    for (index, (kind, value)) in pairs.into_iter().enumerate() {
        ours.headers.insert(format!("h{index}"), field(kind));
        theirs.insert(format!("h{index}").into(), value);
    }
    (ours, theirs)
}

#[tokio::test]
async fn each_body_form_arrives_as_plain_bytes_with_its_content_type() {
    let t = Fixture::new().await;
    let entries: [(_, prost_types::Value); 3] =
        [("b", 2.0.into()), ("a", "x".into()), ("c", 0.5.into())];
    let record = Struct { fields: entries.map(|(name, value)| (name.into(), value)).into() };
    let json = r#"{ "z": 1.0, "a": 12345678901234567890123 }"#;
    let cases: [(Body, &[u8], _); 5] = [
        (Body::Data(vec![0, 159, 255].into()), &[0, 159, 255], None),
        (Body::Data(Default::default()), b"", None),
        (Body::Text("grüß".into()), "grüß".as_bytes(), Some("text/plain")),
        (Body::Json(json.into()), json.as_bytes(), Some("application/json")),
        (Body::Record(record), br#"{"a":"x","b":2,"c":0.5}"#, Some("application/json")),
    ];

    for (body, bytes, content_type) in cases {
        let seen = seen_over_amqp(&t, with_body(body)).await;
        assert_eq!(seen.data, bytes);
        assert_eq!(seen.properties.content_type().as_ref().map(|t| t.as_str()), content_type);
    }
}

#[tokio::test]
async fn a_body_of_many_frames_is_untouched_both_ways() {
    let t = Fixture::new().await;
    let bytes: Vec<u8> = (0..1_000_003u32).map(|index| (index % 251) as u8).collect();
    let body = Body::Data(bytes.clone().into());

    let sent = seen_over_amqp(&t, with_body(body.clone())).await;
    let received = seen_over_grpc(&t, &bytes, BasicProperties::default()).await;

    assert!(sent.data == bytes, "the published body changed");
    assert!(received.body == Some(body), "the delivered body changed");
}

#[tokio::test]
async fn a_bare_message_is_persistent_and_gets_the_id_that_the_response_gives() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;

    let first = t.client.publish(to_queue("jobs", "x")).await.unwrap().message_id;
    let second = t.client.publish(to_queue("jobs", "x")).await.unwrap().message_id;

    assert_ne!(first, second);
    let expected = BasicProperties::default().with_delivery_mode(2).with_message_id(first.into());
    assert_eq!(t.amqp.get("jobs").await.properties, expected);
}

#[tokio::test]
async fn every_property_crosses_both_ways() {
    let t = Fixture::new().await;
    let (ours, theirs) = every_property();

    // The content type that is set wins over the one that a text body implies.
    let message =
        AmqpMessage { properties: Some(ours.clone()), ..with_body(Body::Text("x".into())) };
    assert_eq!(seen_over_amqp(&t, message).await.properties, theirs);
    assert_eq!(seen_over_grpc(&t, b"x", theirs).await.properties, Some(ours));
}

#[tokio::test]
async fn an_expiration_is_rounded_up_to_a_millisecond() {
    let t = Fixture::new().await;
    let expiration = proto_duration(secs(60) + Duration::from_nanos(1));
    let properties = Some(MessageProperties { expiration, ..Default::default() });

    let seen = seen_over_amqp(&t, AmqpMessage { properties, ..Default::default() }).await;

    assert_eq!(seen.properties.expiration(), &Some("60001".into()));
}

#[tokio::test]
async fn every_header_type_crosses_both_ways() {
    let t = Fixture::new().await;
    let (ours, theirs) = headers(every_header_type());

    let sent = seen_over_amqp(&t, ours.clone()).await;
    assert_eq!(sent.properties.headers().as_ref(), Some(&theirs));
    let received = seen_over_grpc(&t, b"", BasicProperties::default().with_headers(theirs)).await;
    assert_eq!(received.headers, ours.headers);
}

#[tokio::test]
async fn header_types_that_only_amqp_has_arrive_in_the_next_wider_one() {
    let t = Fixture::new().await;
    let (ours, theirs) = headers(vec![
        (Kind::Int32Value(-128), AMQPValue::ShortShortInt(-128)),
        (Kind::Int32Value(255), AMQPValue::ShortShortUInt(255)),
        (Kind::Int32Value(-32_768), AMQPValue::ShortInt(-32_768)),
        (Kind::Int32Value(65_535), AMQPValue::ShortUInt(65_535)),
        (Kind::Int64Value(u32::MAX.into()), AMQPValue::LongUInt(u32::MAX)),
        (Kind::BytesValue(vec![0xe9].into()), AMQPValue::LongString(vec![0xe9u8].into())),
    ]);

    let received = seen_over_grpc(&t, b"", BasicProperties::default().with_headers(theirs)).await;

    assert_eq!(received.headers, ours.headers);
}
