//! Brokers that die under load.

use rabbitgate::pb::*;
use tokio::time::sleep;

use super::SLACK;
use crate::{
    support::*,
    traffic::{Door, Incident, Publisher, Traffic},
};

const STREAMS: usize = 20;

async fn start_load(gateway: &Gateway) -> Traffic {
    let client = gateway.client();
    client.declare("jobs", QueueType::Quorum).await;
    let mut traffic = Traffic::light(&client, "jobs", STREAMS).await;
    for door in [Door::Batch, Door::Stream] {
        traffic.publish(Publisher { door, round: 20, ..Publisher::new(&client, "jobs") });
    }
    gateway.wait_for_metric("consumers", STREAMS as f64).await;
    // RabbitMQ itself can lose a quorum queue's messages if it dies just after the declare.
    sleep(secs(2)).await;
    traffic
}

async fn assert_recovered(traffic: &mut Traffic) {
    traffic.reconcile().await;
    assert!(traffic.ledger.saw(Incident::Interrupted));
    assert!(!traffic.ledger.saw(Incident::StreamEnded), "streams resume by themselves");
}

#[tokio::test]
async fn five_broker_kills_lose_no_message_and_no_stream() {
    let mut node = Node::start("").await;
    let vhost = node.vhost().await;
    let gateway = Gateway::on(&vhost.url()).start().await;
    let mut traffic = start_load(&gateway).await;

    for _ in 0..5 {
        node.kill();
        gateway.wait_for_health("broker", false).await;
        node.boot().await;
        within(secs(3) + SLACK, "work to resume", traffic.progress()).await;
    }

    assert_recovered(&mut traffic).await;
    vhost.amqp().await.wait_for_consumers("jobs", STREAMS).await;
}

#[tokio::test]
async fn work_moves_to_another_node_of_the_cluster() {
    let mut nodes = Node::cluster().await;
    let never_booted = nodes[0].sibling();
    let vhost = nodes[0].vhost().await;
    let urls: Vec<_> =
        [&never_booted].into_iter().chain(&nodes).map(|node| vhost.url_via(node.port)).collect();
    let gateway =
        Gateway::on(&urls[0]).settings(&format!("brokers.default.urls = {urls:?}")).start().await;
    let mut traffic = start_load(&gateway).await;

    let mut in_use = None;
    eventually("the consumers' node to be listed", async || {
        let channels = vhost.list("channels").await;
        let consuming = channels.iter().find(|channel| channel["consumer_count"] == 1);
        in_use = consuming.and_then(|channel| nodes.iter().position(|n| channel["node"] == n.name));
        in_use.is_some()
    })
    .await;
    let in_use = in_use.unwrap();
    nodes[in_use].kill();

    within(secs(5) + SLACK, "work to resume", traffic.progress()).await;
    assert_recovered(&mut traffic).await;
    // A quorum queue goes on counting the consumers of a node that is down, so ask the others.
    eventually("every stream to have one consumer", async || {
        let list = ["list_channels", "consumer_count", "prefetch_count"];
        let channels = nodes[(in_use + 1) % 3].ctl(&list).await;
        // The consumer without a prefetch is the gateway's reply address.
        channels.lines().filter(|line| line.starts_with("1\t") && *line != "1\t0").count()
            == STREAMS
    })
    .await;
}
