//! Messages that release 0.1.0 left waiting in its cascade of queues.
//!
//! Its names and formats are spelled out here, so that no change to the gateway's can change them.

use std::time::{Duration, Instant};

use lapin::{
    BasicProperties,
    protocol::basic::gen_properties,
    types::{AMQPValue, FieldTable},
};
use prost::Message as _;
use rabbitgate::pb::*;

use super::{LATENESS, worker::Worker};
use crate::support::*;

const DUE: &str = "rabbitgate.due";
const UNIT: Duration = millis(100);
/// Enough for 12.7 seconds. The release declared only the levels that it needed.
const LEVELS: u32 = 7;

#[derive(Clone, PartialEq, prost::Message)]
struct Parcel {
    #[prost(string, tag = "1")]
    exchange: String,
    #[prost(string, tag = "2")]
    routing_key: String,
    #[prost(bool, tag = "3")]
    mandatory: bool,
    #[prost(bytes = "vec", tag = "4")]
    properties: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct RetryNote {
    #[prost(string, tag = "1")]
    queue: String,
    #[prost(uint32, tag = "2")]
    attempt: u32,
    #[prost(string, tag = "3")]
    exchange: String,
    #[prost(string, tag = "4")]
    routing_key: String,
}

fn level_name(level: u32) -> String {
    format!("rabbitgate.delay.{level:02}")
}

/// Each level's exchange sends a message to its queue for a one, or on down for a zero.
async fn declare_cascade(amqp: &Amqp) {
    for queue in ["rabbitgate.parked", DUE] {
        let arguments =
            [("x-queue-type", amqp_string("quorum")), ("x-delivery-limit", i32::MAX.into())];
        amqp.declare_with(queue, amqp_table(arguments)).await;
    }
    for level in 0..LEVELS {
        let (name, below) = (level_name(level), level.checked_sub(1).map(level_name));
        let mut arguments = amqp_table([
            ("x-queue-type", amqp_string("quorum")),
            ("x-delivery-limit", i32::MAX.into()),
            ("x-message-ttl", AMQPValue::LongLongInt(100 << level)),
            ("x-dead-letter-strategy", amqp_string("at-least-once")),
            ("x-overflow", amqp_string("reject-publish")),
            ("x-dead-letter-exchange", amqp_string(below.as_deref().unwrap_or_default())),
        ]);
        if below.is_none() {
            arguments.insert("x-dead-letter-routing-key".into(), amqp_string(DUE));
        }
        amqp.declare_exchange(&name, "topic").await;
        amqp.declare_with(&name, arguments).await;

        let [zero, one] = [0, 1].map(|bit| format!("{}{bit}.#", "*.".repeat(level as usize)));
        amqp.bind(&name, &one, &name).await;
        match below {
            None => amqp.bind(&name, &zero, DUE).await,
            Some(below) => {
                let (below, name, key) = (below.into(), name.into(), zero.into());
                let (options, arguments) = Default::default();
                amqp.channel.exchange_bind(below, name, key, options, arguments).await.unwrap();
            }
        }
    }
}

fn signed(headers: FieldTable) -> BasicProperties {
    BasicProperties::default()
        .with_delivery_mode(2)
        .with_user_id("guest".into())
        .with_headers(headers)
}

fn parcel(exchange: &str, routing_key: &str, properties: &BasicProperties) -> Parcel {
    Parcel {
        exchange: exchange.into(),
        routing_key: routing_key.into(),
        mandatory: true,
        properties: gen_properties(properties)(Vec::new().into()).unwrap().write,
    }
}

/// The routing key spells the delay, lowest bit first. Returns when the message is due.
async fn leave_waiting(amqp: &Amqp, units: u32, parcel: &Parcel, text: &str) -> Instant {
    let top = units.ilog2();
    let bits: Vec<_> = (0..=top).map(|level| ((units >> level) & 1).to_string()).collect();
    let header = ("x-rabbitgate-parcel", AMQPValue::ByteArray(parcel.encode_to_vec().into()));
    let due = Instant::now() + UNIT * units;
    amqp.publish_with(&level_name(top), &bits.join("."), text, signed(amqp_table([header]))).await;
    due
}

/// A host as the release left it, with a queue `jobs` that `amq.direct` reaches by the key `key`.
async fn released() -> (Vhost, Amqp) {
    let vhost = Vhost::new().await;
    let amqp = vhost.amqp().await;
    amqp.declare("jobs", QueueType::Classic).await;
    amqp.bind("amq.direct", "key", "jobs").await;
    declare_cascade(&amqp).await;
    (vhost, amqp)
}

async fn upgraded(vhost: Vhost) -> Fixture {
    Fixture::of(Gateway::on(&vhost.url()).start().await, vhost).await
}

async fn next_at(consumer: &mut Consumer, due: Instant) -> Delivery {
    let limit = due.saturating_duration_since(Instant::now()) + LATENESS;
    let delivery = within(limit, "a message that is due", consumer.next()).await;
    let early = due.saturating_duration_since(Instant::now());
    assert_eq!(early, Duration::ZERO, "{} came early", body(&delivery));
    delivery
}

#[tokio::test]
async fn messages_in_the_released_layout_come_on_time_though_nothing_new_is_delayed() {
    let (vhost, amqp) = released().await;
    let properties = BasicProperties::default().with_correlation_id("kept".into());
    let parcel = parcel("amq.direct", "key", &properties);
    leave_waiting(&amqp, 1, &parcel, "overdue").await;
    amqp.wait_for_ready(DUE, 1).await;
    let one_level = leave_waiting(&amqp, 0b100_0000, &parcel, "one level").await;
    let many_levels = leave_waiting(&amqp, 0b101_1011, &parcel, "many levels").await;

    let t = upgraded(vhost).await;

    let mut consumer = t.client.consume(from_queue("jobs")).await;
    assert_eq!(body(&consumer.next().await), "overdue");
    for (due, text) in [(one_level, "one level"), (many_levels, "many levels")] {
        let delivery = next_at(&mut consumer, due).await;
        assert_eq!((body(&delivery), delivery.attempt), (text, 1));
        assert_eq!((&*delivery.exchange, &*delivery.routing_key), ("amq.direct", "key"));
        let properties = delivery.message.unwrap().properties.unwrap();
        assert_eq!(properties.correlation_id.as_deref(), Some("kept"));
    }
}

#[tokio::test]
async fn a_retry_in_the_released_layout_keeps_its_attempt_and_reaches_only_its_queue() {
    let (vhost, amqp) = released().await;
    amqp.declare("sibling", QueueType::Classic).await;
    amqp.bind("amq.direct", "key", "sibling").await;
    let note = RetryNote {
        queue: "jobs".into(),
        attempt: 3,
        exchange: "amq.direct".into(),
        routing_key: "key".into(),
    };
    let copy = signed(amqp_table([
        ("x-rabbitgate-retry", AMQPValue::ByteArray(note.encode_to_vec().into())),
        ("x-rabbitgate-queue", amqp_string("jobs")),
    ]));
    let due = leave_waiting(&amqp, 70, &parcel("rabbitgate.return", "key", &copy), "again").await;

    let t = upgraded(vhost).await;

    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let delivery = next_at(&mut consumer, due).await;
    assert_eq!((body(&delivery), delivery.attempt), ("again", 3));
    assert_eq!((&*delivery.exchange, &*delivery.routing_key), ("amq.direct", "key"));
    assert_eq!(t.amqp.ready("sibling").await, 0);
}

#[tokio::test]
async fn new_delays_work_beside_the_released_layout() {
    let t = upgraded(released().await.0).await;

    Worker::start(&t, "new").await.assert_on_time(3, millis(1500)).await;
}
