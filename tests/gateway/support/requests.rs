//! Short ways to build requests and look into deliveries. Vary one with `..to_queue("q", "x")`.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use rabbitgate::pb::{amqp_message::Body, field_value::Kind, *};

pub fn to_queue(queue: &str, body: impl AsRef<[u8]>) -> PublishRequest {
    to_exchange("", queue, body)
}

pub fn to_exchange(exchange: &str, routing_key: &str, body: impl AsRef<[u8]>) -> PublishRequest {
    let body = Some(Body::Data(Bytes::copy_from_slice(body.as_ref())));
    PublishRequest {
        exchange: exchange.into(),
        routing_key: routing_key.into(),
        message: Some(AmqpMessage { body, ..Default::default() }),
        ..Default::default()
    }
}

pub fn with_header(mut request: PublishRequest, name: &str, value: Kind) -> PublishRequest {
    request.message.get_or_insert_default().headers.insert(name.into(), field(value));
    request
}

pub fn with_properties(mut request: PublishRequest, values: MessageProperties) -> PublishRequest {
    request.message.get_or_insert_default().properties = Some(values);
    request
}

/// Tells the gateway of a deadline.
pub fn with_deadline<T>(message: T, deadline: Duration) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.set_timeout(deadline);
    request
}

pub fn field(kind: Kind) -> FieldValue {
    FieldValue { kind: Some(kind) }
}

pub fn fields<const N: usize>(entries: [(&str, Kind); N]) -> BTreeMap<String, FieldValue> {
    entries.into_iter().map(|(name, kind)| (name.to_owned(), field(kind))).collect()
}

pub fn string(text: &str) -> Kind {
    Kind::StringValue(text.into())
}

pub fn array(items: impl IntoIterator<Item = Kind>) -> Kind {
    Kind::ArrayValue(FieldArray { values: items.into_iter().map(field).collect() })
}

/// The value of a protobuf duration field.
pub fn proto_duration(duration: Duration) -> Option<prost_types::Duration> {
    Some(duration.try_into().unwrap())
}

pub fn from_queue(queue: &str) -> ConsumeRequest {
    from_queue_with(queue, ConsumeOptions::default())
}

pub fn from_queue_with(queue: &str, options: ConsumeOptions) -> ConsumeRequest {
    let source = Some(consume_request::Source::Queue(queue.into()));
    ConsumeRequest { source, options: Some(options), ..Default::default() }
}

pub fn prefetch(prefetch: u32) -> ConsumeOptions {
    ConsumeOptions { prefetch, ..Default::default() }
}

pub fn queue_spec(name: &str, kind: QueueType) -> QueueSpec {
    QueueSpec { name: name.into(), r#type: kind.into(), ..Default::default() }
}

pub fn exchange_spec(name: &str, kind: &str) -> ExchangeSpec {
    ExchangeSpec { name: name.into(), r#type: kind.into(), ..Default::default() }
}

pub fn queue_binding(exchange: &str, routing_key: &str, queue: &str) -> Binding {
    Binding {
        exchange: exchange.into(),
        routing_key: routing_key.into(),
        destination: Some(binding::Destination::Queue(queue.into())),
        ..Default::default()
    }
}

pub fn ack_ids<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> Vec<String> {
    deliveries.into_iter().map(|delivery| delivery.ack_id.clone()).collect()
}

/// The body, which must be UTF-8.
pub fn body(delivery: &Delivery) -> &str {
    match &delivery.message.as_ref().unwrap().body {
        Some(Body::Data(data)) => str::from_utf8(data).unwrap(),
        Some(Body::Text(text)) => text,
        other => panic!("a delivery with the body {other:?}"),
    }
}

pub fn bodies(deliveries: &[Delivery]) -> Vec<&str> {
    deliveries.iter().map(body).collect()
}

/// What [`super::Amqp::fill`] publishes: "0", "1" and so on.
pub fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}
