//! Queues that live on another node than the one that the gateway uses.

use rabbitgate::pb::*;
use tokio::time::sleep;
use tonic::Status;

use super::{from_log, named};
use crate::support::*;

/// The two checks share a cluster, because each boot costs seconds.
#[tokio::test]
async fn a_stream_is_read_where_its_replica_is_and_a_queue_whose_leader_moves_is_never_missing() {
    let mut nodes = Node::cluster().await;

    a_stream_is_read_at_the_address_that_has_a_replica(&nodes).await;
    a_queue_whose_node_dies_is_never_missing(&mut nodes).await;
}

async fn a_stream_is_read_at_the_address_that_has_a_replica(nodes: &[Node; 3]) {
    let vhost = nodes[0].vhost().await;
    let urls: Vec<_> = nodes.iter().map(|node| vhost.url_via(node.port)).collect();
    let far = Amqp::connect(&urls[2]).await;
    let only_here = amqp_table([
        ("x-queue-type", amqp_string("stream")),
        ("x-initial-cluster-size", lapin::types::AMQPValue::LongInt(1)),
        ("x-queue-leader-locator", amqp_string("client-local")),
    ]);
    far.declare_with("log", only_here).await;
    far.fill("log", 3).await;

    // With only the near address, the gateway can do no more than say why.
    let near = Gateway::on(&urls[0]).start().await;
    let refused = near.client().try_consume(from_log(named(StreamPosition::First))).await;
    assert_fails(refused, Reason::BrokerUnavailable, "replica");

    let listed = format!("brokers.default.urls = {urls:?}");
    let gateway = Gateway::on(&urls[0]).settings(&listed).start().await;
    let client = gateway.client();
    let mut reader = client.consume(from_log(named(StreamPosition::First))).await;
    let deliveries = reader.take(3).await;
    assert_eq!(bodies(&deliveries), numbers(0..3));
    client.ack(&deliveries).await.unwrap();
}

async fn a_queue_whose_node_dies_is_never_missing(nodes: &mut [Node; 3]) {
    let vhost = nodes[0].vhost().await;
    // A queue is led from the node on which it is declared.
    let far = Amqp::connect(&vhost.url_via(nodes[2].port)).await;
    far.declare("moves", QueueType::Quorum).await;
    far.declare("stays", QueueType::Classic).await;
    let gateway = Gateway::on(&vhost.url()).start().await;
    let client = gateway.client();
    let mut consumer = client.consume(from_queue("moves")).await;
    // RabbitMQ itself can lose a quorum queue's messages if it dies just after the declare.
    sleep(secs(2)).await;

    nodes[2].kill();

    eventually("the new leader to take calls", async || {
        has_passed(client.get_queue("moves").await)
            && has_passed(client.publish(to_queue("moves", "after")).await)
    })
    .await;
    assert_eq!(body(&consumer.next().await), "after");
    // A classic queue has no other leader, so the broker's 404 lasts for as long as its node is down.
    assert_fails(client.try_consume(from_queue("stays")).await, Reason::BrokerUnavailable, "");
    assert_fails(client.try_consume(from_queue("missing")).await, Reason::NotFound, "missing");
}

/// Asserts that a failure is one that a client would try again.
#[track_caller]
fn has_passed<T>(outcome: Result<T, Status>) -> bool {
    let Err(status) = outcome else { return true };
    let temporary = [Reason::BrokerUnavailable, Reason::OutcomeUnknown, Reason::Rejected];
    assert!(temporary.contains(&reason(&status)), "{status:?}");
    false
}
