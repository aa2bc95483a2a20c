//! Everything that makes RabbitMQ close a channel or a whole connection.

use rabbitgate::pb::{field_value::Kind, stream_offset::Position, *};

use crate::{support::*, traffic::Bystander};

const OVER_FRAME_MAX: usize = 200_000;
const BROKER_MESSAGE_LIMIT: usize = 1 << 20;

#[tokio::test]
async fn each_mistake_gets_its_own_error_and_hurts_nobody_else() {
    let node = Node::start(&format!("max_message_size = {BROKER_MESSAGE_LIMIT}")).await;
    let vhost = node.vhost().await;
    let user = vhost.user("password", ["^(?!forbidden)"; 3]).await;
    let gateway = Gateway::on(&vhost.url_as(&user, "password")).start().await;
    let t = Fixture::of(gateway, vhost).await;
    t.client.declare("classic", QueueType::Classic).await;
    t.client.declare("quorum", QueueType::Quorum).await;
    t.client.declare("stream", QueueType::Stream).await;
    let bystander = Bystander::of(&t.gateway).await;

    publish_malformed_messages(&t).await;
    publish_what_only_the_broker_can_refuse(&t).await;
    misuse_topology(&t).await;
    misuse_consumers(&t).await;

    bystander.assert_undisturbed().await;
    t.client.publish(to_exchange("usable", "", "fine")).await.unwrap();
    assert_eq!(t.amqp.drain_bodies("classic").await, ["fine"]);
}

/// These go to the default exchange, whose channel the bystander shares.
async fn publish_malformed_messages(t: &Fixture) {
    use Reason::{AccessDenied, InvalidRequest, TooLarge};
    let header = |name: &str, value| with_header(to_queue("classic", "x"), name, value);
    let having = |properties| with_properties(to_queue("classic", "x"), properties);
    let expiring = |seconds| {
        let expiration = Some(prost_types::Duration { seconds, nanos: 0 });
        having(MessageProperties { expiration, ..Default::default() })
    };
    let other_user = MessageProperties { user_id: Some("guest".into()), ..Default::default() };
    let reply_to = Some("amq.rabbitmq.reply-to".into());
    let unheard_reply = MessageProperties { reply_to, ..Default::default() };

    for (request, why, mentions) in [
        (having(other_user), AccessDenied, "user_id"),
        (having(unheard_reply), InvalidRequest, "reply_to"),
        (header("CC", string("classic")), InvalidRequest, "CC"),
        (header("BCC", Kind::Int32Value(1)), InvalidRequest, "BCC"),
        (expiring(-1), InvalidRequest, "expiration"),
        (expiring(315_360_001), InvalidRequest, "expiration"),
        (header("big", string(&"x".repeat(OVER_FRAME_MAX))), TooLarge, "headers"),
        (header("ratio", Kind::DoubleValue(f64::NAN)), InvalidRequest, "ratio"),
        (header("ratio", array([Kind::FloatValue(f32::INFINITY)])), InvalidRequest, "ratio"),
        (header(&"n".repeat(256), string("x")), InvalidRequest, "255"),
        (to_queue(&"k".repeat(256), "x"), InvalidRequest, "255"),
        (to_exchange(&"é".repeat(120), "", "x"), InvalidRequest, "128"),
        (to_exchange("two\r\nlines", "", "x"), InvalidRequest, "exchange"),
    ] {
        assert_fails(t.client.publish(request).await, why, mentions);
    }
}

async fn publish_what_only_the_broker_can_refuse(t: &Fixture) {
    let internal = ExchangeSpec { internal: true, ..exchange_spec("inner", "fanout") };
    t.client.declare_exchange(internal).await.unwrap();
    for exchange in ["forbidden", "usable"] {
        t.amqp.declare_exchange(exchange, "fanout").await;
        t.amqp.bind(exchange, "", "classic").await;
    }
    let (longest_not_ascii, limit) = ("é".repeat(64), BROKER_MESSAGE_LIMIT.to_string());
    let over_the_limit = vec![0_u8; BROKER_MESSAGE_LIMIT + 1];

    for (request, why, mentions) in [
        (to_exchange("missing", "", "x"), Reason::NotFound, "missing"),
        (to_exchange(&longest_not_ascii, "", "x"), Reason::NotFound, "éé"),
        (to_exchange("inner", "", "x"), Reason::AccessDenied, "inner"),
        (to_exchange("forbidden", "", "x"), Reason::AccessDenied, "forbidden"),
        (to_exchange("usable", "", over_the_limit), Reason::TooLarge, limit.as_str()),
    ] {
        assert_fails(t.client.publish(request).await, why, mentions);
    }
}

async fn misuse_topology(t: &Fixture) {
    let named = |name: &str| queue_spec(name, QueueType::Classic);
    let argument = |value| QueueSpec { arguments: fields([("x-note", value)]), ..named("new") };
    let other_ttl = QueueSpec { message_ttl: proto_duration(secs(1)), ..named("classic") };
    for (spec, why, mentions) in [
        (other_ttl, Reason::Conflict, "classic"),
        (named("forbidden"), Reason::AccessDenied, "forbidden"),
        (named(""), Reason::InvalidRequest, "name"),
        (named(&"é".repeat(120)), Reason::InvalidRequest, "128"),
        (argument(string(&"x".repeat(OVER_FRAME_MAX))), Reason::TooLarge, "arguments"),
        (argument(Kind::DoubleValue(f64::NAN)), Reason::InvalidRequest, "x-note"),
    ] {
        assert_fails(t.client.declare_queue(spec).await, why, mentions);
    }

    assert_fails(t.client.get_queue("missing").await, Reason::NotFound, "missing");
    let unknown_type = t.client.declare_exchange(exchange_spec("new", "roundabout")).await;
    assert_fails(unknown_type, Reason::InvalidRequest, "roundabout");
    for name in ["quorum", "stream"] {
        let unforced = DeleteQueueRequest { name: name.into(), ..Default::default() };
        assert_fails(t.client.topology().delete_queue(unforced).await, Reason::Unsupported, name);
    }
    let purge = PurgeQueueRequest { name: "stream".into(), broker: None };
    assert_fails(t.client.topology().purge_queue(purge).await, Reason::Unsupported, "stream");
}

async fn misuse_consumers(t: &Fixture) {
    let client = &t.client;
    t.amqp.declare("forbidden", QueueType::Classic).await;
    t.amqp.publish("stream", "event").await;
    let offset = Some(StreamOffset { position: Some(Position::Offset(0)) });
    let from_start = ConsumeOptions { offset, ..Default::default() };
    let arguments = fields([("x-note", Kind::DoubleValue(f64::NAN))]);
    let not_a_number = ConsumeOptions { arguments, ..Default::default() };
    for (request, why, mentions) in [
        (from_queue("missing"), Reason::NotFound, "missing"),
        (from_queue("forbidden"), Reason::AccessDenied, "forbidden"),
        (from_queue_with("classic", from_start.clone()), Reason::Unsupported, "offset"),
        (from_queue_with("classic", not_a_number), Reason::InvalidRequest, "x-note"),
    ] {
        assert_fails(client.try_consume(request).await, why, mentions);
    }

    let pull = PullRequest { queue: "stream".into(), ..Default::default() };
    assert_fails(client.consumer().pull(pull).await, Reason::Unsupported, "stream");

    let mut reader = client.consume(from_queue_with("stream", from_start.clone())).await;
    let event = reader.next().await;
    assert_fails(client.nack([&event], NackAction::Requeue).await, Reason::Unsupported, "stream");
    let unknown = Delivery { ack_id: format!("{}0", event.ack_id), ..Default::default() };
    assert_fails(client.ack([&unknown]).await, Reason::StaleAck, "");
    for _ in 0..2 {
        client.ack([&event]).await.unwrap();
    }

    // A stream queue takes no no-ack consumer, so the gateway acknowledges for this one.
    let auto_ack = ConsumeOptions { auto_ack: Some(true), ..from_start };
    let mut reader = client.consume(from_queue_with("stream", auto_ack)).await;
    assert_eq!(body(&reader.next().await), "event");
}

#[tokio::test]
async fn an_invented_reply_address_is_unroutable_and_drops_no_connection() {
    let t = Fixture::new().await;
    let bystander = Bystander::of(&t.gateway).await;

    for invented in ["x", "a.b", "g2EB.AA"] {
        let request = to_queue(&format!("amq.rabbitmq.reply-to.{invented}"), "reply");
        assert_fails(t.client.publish(request.clone()).await, Reason::Unroutable, invented);
        t.client.publish(PublishRequest { allow_unroutable: true, ..request }).await.unwrap();

        let delivery = Delivery { ack_id: format!("{invented}~0.0.0.1"), ..Default::default() };
        assert_fails(t.client.ack([&delivery]).await, Reason::StaleAck, "no longer held");
    }

    assert_eq!(t.gateway.metric("broker_reconnect_attempts_total{broker=\"default\"}").await, 0.0);
    bystander.assert_undisturbed().await;
}
