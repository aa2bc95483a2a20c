//! A broker that has stopped taking publishes.

use rabbitgate::pb::*;

use super::with_flat_memory;
use crate::{
    support::*,
    traffic::{Incident, Traffic},
};

const PUBLISHER_HEALTH: &str = "rabbitgate.v1.PublisherService";

#[tokio::test]
async fn a_memory_alarm_refuses_publishes_at_once_and_lets_consumers_work() {
    let node = Node::start("").await;
    let vhost = node.vhost().await;
    let t = Fixture::of(Gateway::on(&vhost.url()).start().await, vhost).await;
    for queue in ["load", "backlog", "refused"] {
        t.client.declare(queue, QueueType::Classic).await;
    }
    t.amqp.fill("backlog", 100).await;
    let mut traffic = Traffic::light(&t.client, "load", 2).await;

    node.alarm(true).await;
    t.gateway.wait_for_health(PUBLISHER_HEALTH, false).await;

    let large = to_queue("refused", vec![0_u8; 1 << 20]);
    with_flat_memory(&t.gateway, async {
        for _ in 0..200 {
            let refusal = within(secs(2), "a refusal", t.client.publish(large.clone())).await;
            assert_fails(refusal, Reason::BrokerBlocked, "memory");
        }
    })
    .await;
    let mut consumer = t.client.consume(from_queue("backlog")).await;
    for _ in 0..10 {
        t.client.ack(&consumer.take(10).await).await.unwrap();
    }
    assert_eq!(t.client.get_queue("backlog").await.unwrap().ready_messages, 0);
    for name in ["", "broker", "rabbitgate.v1.ConsumerService"] {
        assert!(t.client.serving(name).await.unwrap(), "{name:?} is not serving");
    }

    node.alarm(false).await;
    t.gateway.wait_for_health(PUBLISHER_HEALTH, true).await;
    traffic.progress().await;
    assert_eq!(traffic.reconcile().await.duplicated, 0);
    assert!(!traffic.ledger.saw(Incident::Interrupted));
    assert_eq!(t.amqp.ready("refused").await, 0);
}
