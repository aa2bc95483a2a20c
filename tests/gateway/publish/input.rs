//! Bad input fails with the field and the limit, and nothing is sent.

use prost_types::{Struct, Timestamp};
use rabbitgate::pb::{amqp_message::Body, field_value::Kind, *};
use tonic::Code;

use crate::support::*;

/// With a queue that takes everything sent to amq.fanout.
async fn fixture(settings: &str) -> Fixture {
    let t = Fixture::with(settings).await;
    t.amqp.declare("all", QueueType::Classic).await;
    t.amqp.bind("amq.fanout", "", "all").await;
    t
}

fn good() -> PublishRequest {
    to_exchange("amq.fanout", "", "good")
}

fn with_body(body: Body) -> PublishRequest {
    PublishRequest {
        message: Some(AmqpMessage { body: Some(body), ..Default::default() }),
        ..good()
    }
}

fn with_property(set: impl FnOnce(&mut MessageProperties)) -> PublishRequest {
    let mut properties = MessageProperties::default();
    set(&mut properties);
    with_properties(good(), properties)
}

fn nested(depth: usize) -> Kind {
    (0..depth).fold(Kind::BoolValue(true), |inner, _| array([inner]))
}

/// Each request fails with all of its words, and a good one after them is alone in the queue.
async fn assert_refused(t: &Fixture, why: Reason, cases: Vec<(PublishRequest, &str)>) {
    for (request, words) in cases {
        let result = t.client.publish(request).await;
        for word in words.split(' ') {
            assert_eq!(assert_fails(result.clone(), why, word).code(), Code::InvalidArgument);
        }
    }
    t.client.publish(good()).await.unwrap();
    assert_eq!(t.amqp.drain_bodies("all").await, ["good"]);
}

#[tokio::test]
async fn bad_names_are_refused() {
    let cases = vec![
        (to_exchange(&"e".repeat(256), "", "x"), "exchange 255"),
        (to_exchange(&"é".repeat(65), "", "x"), "exchange 128"),
        (to_exchange("amq.fan\r\nout", "", "x"), "exchange"),
        (to_exchange("amq.fanout", &"k".repeat(256), "x"), "routing_key 255"),
        (PublishRequest { guarantee: 99, ..good() }, "guarantee"),
    ];
    assert_refused(&fixture("").await, Reason::InvalidRequest, cases).await;
}

#[tokio::test]
async fn bad_bodies_are_refused() {
    let inexact = Struct { fields: [("id".into(), 1e17.into())].into() };
    let cases = vec![
        (with_body(Body::Json("{\"open\": ".into())), "message.json"),
        (with_body(Body::Json("{} {}".into())), "message.json"),
        (with_body(Body::Record(inexact)), "message.record id 2^53"),
    ];
    assert_refused(&fixture("").await, Reason::InvalidRequest, cases).await;
}

#[tokio::test]
async fn bad_properties_are_refused() {
    let negative = prost_types::Duration { seconds: -1, nanos: 0 };
    let before_1970 = Timestamp { seconds: -1, nanos: 0 };
    let cases = vec![
        (with_property(|p| p.correlation_id = Some("c".repeat(256))), "correlation_id 255"),
        (with_property(|p| p.message_id = Some("é".repeat(128))), "message_id 255"),
        (with_property(|p| p.priority = Some(256)), "priority 255"),
        (with_property(|p| p.delivery_mode = 7), "delivery_mode"),
        (with_property(|p| p.expiration = Some(negative)), "expiration"),
        (with_property(|p| p.expiration = proto_duration(secs(1 << 30))), "expiration 315360000"),
        (with_property(|p| p.timestamp = Some(before_1970)), "timestamp 1970"),
    ];
    assert_refused(&fixture("").await, Reason::InvalidRequest, cases).await;
}

#[tokio::test]
async fn bad_headers_are_refused() {
    let decimal = Kind::DecimalValue(DecimalValue { scale: 256, unscaled: 1 });
    let cases = vec![
        (with_header(good(), &"h".repeat(256), string("x")), "headers 255"),
        (with_header(good(), "ratio", Kind::DoubleValue(f64::NAN)), "ratio NaN"),
        (with_header(good(), "ratio", array([Kind::FloatValue(f32::INFINITY)])), "ratio"),
        (with_header(good(), "price", decimal), "price 255"),
        (with_header(good(), "deep", nested(17)), "deep 16"),
        (with_header(good(), "CC", string("all")), "CC array"),
        (with_header(good(), "BCC", array([Kind::Int32Value(1)])), "BCC strings"),
        (with_header(good(), "x-rabbitgate-retry", string("x")), "x-rabbitgate-retry"),
    ];
    assert_refused(&fixture("").await, Reason::InvalidRequest, cases).await;
}

#[tokio::test]
async fn oversized_messages_are_refused_with_their_size_and_the_limit() {
    let t = fixture("limits = { message_bytes = 1000, header_bytes = 500 }").await;
    let cases = vec![
        (to_exchange("amq.fanout", "", [0; 1001]), "1001 1000"),
        (with_header(good(), "big", string(&"x".repeat(600))), "headers 500"),
    ];
    assert_refused(&t, Reason::TooLarge, cases).await;
}

#[tokio::test]
async fn an_oversized_batch_is_refused_whole() {
    let t = fixture("limits.batch_messages = 3").await;
    let batch = PublishBatchRequest { requests: vec![good(); 4], return_partial_success: true };

    let result = t.client.publisher().publish_batch(batch).await;

    assert_fails(result, Reason::TooLarge, "3");
    assert_eq!(t.amqp.ready("all").await, 0);
}

#[tokio::test]
async fn a_message_exactly_at_every_limit_is_published() {
    let t = fixture("limits.message_bytes = 1000").await;
    let request = to_exchange("amq.fanout", &"k".repeat(255), [0; 1000]);
    let request = with_header(request, &"h".repeat(255), nested(16));
    let properties = MessageProperties {
        correlation_id: Some("c".repeat(255)),
        priority: Some(255),
        expiration: proto_duration(secs(315_360_000)),
        ..Default::default()
    };

    t.client.publish(with_properties(request, properties)).await.unwrap();

    let delivery = t.client.consume(from_queue("all")).await.next().await;
    assert_eq!((body(&delivery).len(), delivery.routing_key.len()), (1000, 255));
    assert_eq!(delivery.message.unwrap().headers[&"h".repeat(255)], field(nested(16)));
}
