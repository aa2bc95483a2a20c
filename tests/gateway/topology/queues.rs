//! Queues.

use lapin::types::AMQPValue;
use rabbitgate::pb::{field_value::Kind, *};
use serde_json::json;
use tonic::Status;

use crate::support::*;

fn classic() -> QueueSpec {
    queue_spec("jobs", QueueType::Classic)
}

fn declaration(spec: QueueSpec) -> DeclareQueueRequest {
    DeclareQueueRequest { queue: Some(spec), ..Default::default() }
}

async fn delete(t: &Fixture, name: &str, force: bool) -> Result<u64, Status> {
    let request = DeleteQueueRequest { name: name.into(), force, broker: None };
    Ok(t.client.topology().delete_queue(request).await?.get_ref().deleted_messages)
}

async fn purge(t: &Fixture, name: &str) -> Result<u64, Status> {
    let request = PurgeQueueRequest { name: name.into(), broker: None };
    Ok(t.client.topology().purge_queue(request).await?.get_ref().purged_messages)
}

#[tokio::test]
async fn each_type_of_queue_is_durable_and_can_be_declared_twice() {
    let t = Fixture::new().await;
    let cases = [
        ("unset", QueueType::Unspecified, "classic"),
        ("classic", QueueType::Classic, "classic"),
        ("quorum", QueueType::Quorum, "quorum"),
        ("stream", QueueType::Stream, "stream"),
    ];

    for (name, kind, spelled) in cases {
        t.client.declare(name, kind).await;
        t.client.declare(name, kind).await;

        let queue = t.vhost.describe("queues", name).await;
        assert_eq!((&queue["type"], &queue["durable"]), (&json!(spelled), &json!(true)));
    }
}

#[tokio::test]
async fn every_setting_reaches_the_broker() {
    let t = Fixture::new().await;
    let spec = QueueSpec {
        transient: true,
        auto_delete: true,
        message_ttl: proto_duration(millis(1500)),
        expires: proto_duration(secs(600)),
        max_length: Some(10),
        max_length_bytes: Some(1 << 33),
        overflow: Overflow::RejectPublishDlx.into(),
        max_priority: Some(5),
        dead_letter_exchange: Some("amq.direct".into()),
        dead_letter_routing_key: Some("dead".into()),
        single_active_consumer: true,
        arguments: fields([("x-owner", string("orders"))]),
        ..classic()
    };

    t.client.declare_queue(spec).await.unwrap();

    let queue = t.vhost.describe("queues", "jobs").await;
    assert_eq!((&queue["durable"], &queue["auto_delete"]), (&json!(false), &json!(true)));
    let arguments = json!({
        "x-queue-type": "classic",
        "x-message-ttl": 1500,
        "x-expires": 600_000,
        "x-max-length": 10,
        "x-max-length-bytes": 1u64 << 33,
        "x-overflow": "reject-publish-dlx",
        "x-max-priority": 5,
        "x-dead-letter-exchange": "amq.direct",
        "x-dead-letter-routing-key": "dead",
        "x-single-active-consumer": true,
        "x-owner": "orders",
    });
    assert_eq!(queue["arguments"], arguments);
}

#[tokio::test]
async fn a_new_quorum_queue_has_a_delivery_limit_only_when_asked() {
    let t = Fixture::new().await;
    let quorum = |name| queue_spec(name, QueueType::Quorum);
    let limited = QueueSpec { delivery_limit: Some(3), ..quorum("limited") };
    let dead_letter_exchange = Some("amq.fanout".into());
    let cases = [
        (declaration(quorum("plain")), json!(null)),
        (declaration(limited), json!(3)),
        (declaration(QueueSpec { dead_letter_exchange, ..quorum("routed") }), json!(null)),
        (DeclareQueueRequest { exact: true, ..declaration(quorum("exact")) }, json!(null)),
    ];

    for (request, limit) in cases {
        let name = request.queue.as_ref().unwrap().name.clone();
        t.client.topology().declare_queue(request).await.unwrap();
        let queue = t.vhost.describe("queues", &name).await;
        assert_eq!(queue["arguments"]["x-delivery-limit"], limit, "{name}");
    }
}

#[tokio::test]
async fn a_quorum_queue_that_another_client_declared_still_matches() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Quorum).await;
    t.amqp.fill("jobs", 2).await;
    t.amqp.wait_for_ready("jobs", 2).await;

    let stats = t.client.declare_queue(queue_spec("jobs", QueueType::Quorum)).await.unwrap();

    assert_eq!(stats.ready_messages, 2);
}

#[tokio::test]
async fn a_mismatched_declare_names_the_setting_unless_any_queue_will_do() {
    let t = Fixture::new().await;
    t.amqp.declare_with("jobs", amqp_table([("x-message-ttl", AMQPValue::LongInt(5000))])).await;
    let spec = queue_spec("jobs", QueueType::Unspecified);
    let spec = QueueSpec { message_ttl: proto_duration(secs(6)), ..spec };

    assert_fails(t.client.declare_queue(spec.clone()).await, Reason::Conflict, "ttl");

    let lenient = DeclareQueueRequest { if_missing: true, ..declaration(spec) };
    t.client.topology().declare_queue(lenient).await.unwrap();
    assert_eq!(t.vhost.describe("queues", "jobs").await["arguments"]["x-message-ttl"], 5000);
}

#[tokio::test]
async fn a_bad_declaration_names_its_field_and_declares_nothing() {
    let t = Fixture::new().await;
    let not_a_number = fields([("x-ratio", Kind::DoubleValue(f64::NAN))]);
    let cases = [
        (queue_spec("", QueueType::Classic), "queue.name"),
        (queue_spec(&"q".repeat(256), QueueType::Classic), "255"),
        (queue_spec("two\nlines", QueueType::Classic), "queue.name"),
        (QueueSpec { r#type: 9, ..classic() }, "queue.type"),
        (QueueSpec { max_length: Some(10), ..classic() }, "queue.overflow"),
        (QueueSpec { max_priority: Some(256), ..classic() }, "queue.max_priority"),
        (QueueSpec { transient: true, ..queue_spec("jobs", QueueType::Quorum) }, "transient"),
        (QueueSpec { arguments: not_a_number, ..classic() }, "x-ratio"),
    ];

    for (spec, mentions) in cases {
        assert_fails(t.client.declare_queue(spec).await, Reason::InvalidRequest, mentions);
    }

    assert!(t.vhost.list("queues").await.is_empty());
}

#[tokio::test]
async fn get_counts_ready_messages_and_consumers() {
    let t = Fixture::new().await;
    assert_fails(t.client.get_queue("jobs").await, Reason::NotFound, "jobs");
    t.client.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 5).await;
    let mut consumer = t.client.consume(from_queue_with("jobs", prefetch(2))).await;
    consumer.take(2).await;

    let stats = t.client.get_queue("jobs").await.unwrap();

    assert_eq!(stats, QueueStats { ready_messages: 3, consumers: 1 });
}

#[tokio::test]
async fn purge_empties_a_queue_but_not_a_stream() {
    let t = Fixture::new().await;
    t.client.declare("jobs", QueueType::Quorum).await;
    t.client.declare("log", QueueType::Stream).await;
    t.amqp.fill("jobs", 4).await;

    assert_fails(purge(&t, "log").await, Reason::Unsupported, "log");
    assert_fails(purge(&t, "missing").await, Reason::NotFound, "missing");
    assert_eq!(purge(&t, "jobs").await.unwrap(), 4);
    t.amqp.wait_for_ready("jobs", 0).await;
}

#[tokio::test]
async fn a_queue_with_messages_or_consumers_is_deleted_only_by_force() {
    let t = Fixture::new().await;
    for name in ["full", "busy", "idle"] {
        t.client.declare(name, QueueType::Classic).await;
    }
    t.amqp.fill("full", 3).await;
    let _consumer = t.client.consume(from_queue("busy")).await;

    assert_fails(delete(&t, "full", false).await, Reason::Conflict, "full");
    assert_fails(delete(&t, "busy", false).await, Reason::Conflict, "busy");

    assert_eq!(delete(&t, "idle", false).await.unwrap(), 0);
    assert_eq!(delete(&t, "full", true).await.unwrap(), 3);
    assert_eq!(delete(&t, "busy", true).await.unwrap(), 0);
    assert!(t.vhost.list("queues").await.is_empty());
}

#[tokio::test]
async fn quorum_and_stream_queues_are_deleted_only_by_force() {
    let t = Fixture::new().await;
    for (name, kind) in [("quorum", QueueType::Quorum), ("stream", QueueType::Stream)] {
        t.client.declare(name, kind).await;
        t.amqp.publish(name, "precious").await;

        assert_fails(delete(&t, name, false).await, Reason::Unsupported, "force");
        t.client.get_queue(name).await.unwrap();

        delete(&t, name, true).await.unwrap();
        assert_fails(t.client.get_queue(name).await, Reason::NotFound, name);
    }
}
