//! Three nodes, two gateways and random faults, with every message accounted for.

use std::time::Duration;

use futures_util::future::join_all;
use rabbitgate::pb::*;
use tokio::time::{Instant, sleep};

use super::{
    faults::{Plan, Replica},
    messages, setting,
};
use crate::{
    support::*,
    traffic::{Door, Incident, Publisher, Tally, Traffic, Worker},
};

const QUEUES: [&str; 2] = ["orders", "invoices"];
const TIME_PER_FAULT: Duration = secs(5);
/// A call that takes this long has hung: every timeout below is far shorter.
const HANG: Duration = secs(50);
/// RabbitMQ waits three minutes before it repeats a dead-lettering that a fault interrupted.
const LONGEST_RETRY: Duration = secs(200);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: scripts/test --chaos"]
async fn random_faults_lose_no_confirmed_message() {
    let seed = setting("CHAOS_SEED", rand::random::<u32>() as usize);
    let (messages, faults) = (messages(), setting("CHAOS_FAULTS", 50));
    println!("\nCHAOS_SEED={seed} CHAOS_MESSAGES={messages} CHAOS_FAULTS={faults}");
    let span = TIME_PER_FAULT * faults.max(1) as u32;

    let mut nodes = Node::cluster().await;
    let vhost = nodes[0].vhost().await;
    let mut replicas = [replica(&vhost, &nodes, 0).await, replica(&vhost, &nodes, 1).await];
    let started = Instant::now();
    let mut traffic = start_traffic(&replicas, messages as f64 / span.as_secs_f64()).await;

    Plan::new(seed as u64, faults, span).carry_out(&mut nodes, &mut replicas).await;
    traffic.until_confirmed(messages).await;
    traffic.stop_publishing().await;

    let mut unparked = 0;
    for replica in &replicas {
        unparked += empty_outbox(&replica.gateway).await;
    }
    traffic.settle(secs(10)).await;
    // A retry that found its queue unreachable is kept here, and so is not lost.
    let parked = vhost.amqp().await.drain("rabbitgate.parked").await;
    parked.iter().for_each(|message| traffic.ledger.receive(&message.data));
    let Tally { attempted, confirmed, received, lost, duplicated, unexpected } =
        traffic.settle(LONGEST_RETRY).await;

    println!("seed {seed}, {faults} faults, {} s", started.elapsed().as_secs());
    println!("attempted {attempted}, confirmed {confirmed}, received {received}");
    println!("lost {lost}, duplicated {duplicated}, unexpected {unexpected}");
    println!("parked in an outbox {unparked}, parked in the broker {}", parked.len());
    println!("incidents {:?}", traffic.ledger.incidents());
    traffic.ledger.assert_balanced();
    for Replica { gateway, .. } in &mut replicas {
        assert!(gateway.process.is_running(), "a gateway died by itself");
        assert_eq!(gateway.stop().await.code(), Some(0));
        assert_eq!(gateway.logs().lines().find(|line| line.contains("panicked")), None);
    }
}

/// Lists the nodes from `first` on, so that the gateways do not favour the same one.
async fn replica(vhost: &Vhost, nodes: &[Node], first: usize) -> Replica {
    let links = join_all(nodes.iter().map(|node| Relay::to(node.port))).await;
    let mut urls: Vec<_> = links.iter().map(|link| vhost.url_via(link.port)).collect();
    urls.rotate_left(first);
    let settings = format!(
        r#"
        server = {{ data_dir = "data", drain_time = "5s" }}

        [brokers.default]
        urls = {urls:?}
        heartbeat = "2s"
        confirm_timeout = "10s"
        "#
    );
    Replica { gateway: Gateway::on(&urls[0]).settings(&settings).start().await, links }
}

/// Publishes `rate` messages a second in all, by every door, and retries one in a hundred.
async fn start_traffic(replicas: &[Replica], rate: f64) -> Traffic {
    let mut traffic = Traffic::new(HANG);
    for queue in QUEUES {
        replicas[0].gateway.client().declare(queue, QueueType::Quorum).await;
    }
    for (Replica { gateway, .. }, queue) in replicas.iter().zip(QUEUES) {
        for (door, guarantee, round, share) in [
            (Door::Stream, Guarantee::Confirmed, 1000, 0.5),
            (Door::Batch, Guarantee::Confirmed, 400, 0.35),
            (Door::Unary, Guarantee::Confirmed, 32, 0.05),
            (Door::Batch, Guarantee::Stored, 100, 0.1),
        ] {
            let (client, rate) = (gateway.client(), rate * share / replicas.len() as f64);
            traffic.publish(Publisher { client, queue, door, guarantee, round, rate });
        }
        for queue in QUEUES {
            let client = gateway.client();
            traffic.consume(Worker { client, queue, prefetch: 1000, retry_one_in: Some(100) });
        }
    }
    eventually("a retry to come back", async || traffic.ledger.saw(Incident::Retried)).await;
    // RabbitMQ itself can lose a quorum queue's messages if it dies just after the declare.
    sleep(secs(2)).await;
    traffic
}

/// Retries what is parked until the outbox is empty, and returns how many retries that took.
async fn empty_outbox(gateway: &Gateway) -> usize {
    let (mut outbox, mut retried) = (gateway.client().outbox(), 0);
    loop {
        gateway.wait_for_metric("outbox_messages", 0.0).await;
        let page = ListParkedRequest { page_size: 1000, ..Default::default() };
        let parked = outbox.list_parked(page).await.unwrap().into_inner().parked;
        if parked.is_empty() {
            return retried;
        }
        assert!(retried < messages(), "messages keep being parked, such as {:?}", parked[0]);
        for message in parked {
            outbox
                .retry_parked(RetryParkedRequest { id: message.id, delayed: None })
                .await
                .unwrap();
            retried += 1;
        }
    }
}
