//! A locked-down broker, where someone else makes the topology.

use rabbitgate::pb::*;

use crate::support::*;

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
