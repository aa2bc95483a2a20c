//! A locked-down broker, where someone else makes the topology.

use rabbitgate::pb::*;

use crate::{support::*, traffic::Bystander};

/// The gateway logs in as a user with these configure, write and read patterns.
async fn as_user(patterns: [&str; 3]) -> Fixture {
    let vhost = Vhost::new().await;
    let user = vhost.user("password", patterns).await;
    let gateway = Gateway::on(&vhost.url_as(&user, "password")).start().await;
    Fixture::of(gateway, vhost).await
}

#[tokio::test]
async fn publish_consume_and_ack_need_only_write_on_the_exchange_and_read_on_the_queue() {
    let t = as_user(["^$", "^events$", "^jobs-"]).await;
    t.amqp.declare_exchange("events", "direct").await;

    for (queue, kind) in [("jobs-1", QueueType::Classic), ("jobs-2", QueueType::Quorum)] {
        t.amqp.declare(queue, kind).await;
        t.amqp.bind("events", queue, queue).await;
        let mut consumer = t.client.consume(from_queue(queue)).await;

        t.client.publish(to_exchange("events", queue, "work")).await.unwrap();

        let delivery = consumer.next().await;
        assert_eq!(body(&delivery), "work");
        t.client.ack([&delivery]).await.unwrap();
    }
    assert_eq!(t.vhost.list("queues").await.len(), 2);
}

#[tokio::test]
async fn what_the_broker_refuses_is_access_denied() {
    let t = as_user(["^$"; 3]).await;
    t.amqp.declare("jobs", QueueType::Classic).await;

    let declared = t.client.declare_queue(queue_spec("new", QueueType::Classic)).await;
    assert_fails(declared, Reason::AccessDenied, "new");
    let published = t.client.publish(to_exchange("amq.topic", "key", "x")).await;
    assert_fails(published, Reason::AccessDenied, "amq.topic");
    assert_fails(t.client.try_consume(from_queue("jobs")).await, Reason::AccessDenied, "jobs");
}

/// The broker lets the gateway's user publish to `amq.topic` only with keys that start with `open`.
async fn with_topic_permissions() -> Fixture {
    let vhost = Vhost::new().await;
    let user = vhost.user("secret", [".*"; 3]).await;
    let only_open = serde_json::json!({ "exchange": "amq.topic", "write": "^open", "read": ".*" });
    Rabbit::shared().put(&format!("topic-permissions/{}/{user}", vhost.name), only_open).await;
    let launch = Gateway::on(&vhost.url_as(&user, "secret")).settings(crate::outbox::OUTBOX);
    let t = Fixture::of(launch.start().await, vhost).await;
    t.amqp.declare("events", QueueType::Classic).await;
    t.amqp.bind("amq.topic", "#", "events").await;
    t
}

#[tokio::test]
async fn a_refused_key_that_is_long_and_not_ascii_drops_no_shared_connection() {
    let t = with_topic_permissions().await;
    let bystander = Bystander::of(&t.gateway).await;
    let long = |start: &str| to_exchange("amq.topic", &format!("{start}{}", "é".repeat(120)), "x");

    assert_fails(t.client.publish(long("closed")).await, Reason::AccessDenied, "topic");
    t.client.publish(crate::outbox::stored(long("closed"))).await.unwrap();
    t.client.publish(long("open")).await.unwrap();

    t.gateway.wait_for_metric("outbox_parked_messages", 1.0).await;
    assert_eq!(t.amqp.ready("events").await, 1);
    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn a_key_that_topic_permissions_refuse_is_parked_and_the_rest_arrive() {
    let t = with_topic_permissions().await;
    let key = |number| if number == 50 { "closed" } else { "open" };
    let requests = (0..100).map(|number| to_exchange("amq.topic", key(number), number.to_string()));

    crate::outbox::publish_all(&t.client, requests.map(crate::outbox::stored)).await;

    t.gateway.wait_for_metric("outbox_parked_messages", 1.0).await;
    t.gateway.wait_for_metric("outbox_messages", 0.0).await;
    let mut arrived = t.amqp.drain_bodies("events").await;
    assert!(arrived.len() < 200, "only what was in flight at the first refusal may repeat");
    arrived.sort();
    arrived.dedup();
    assert_eq!(arrived.len(), 99);
}
