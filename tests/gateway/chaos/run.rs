//! Three nodes, two gateways, many identities and random faults, with every message accounted for.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use rabbitgate::pb::*;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    QUEUES,
    faults::{Plan, Replica},
    messages, setting,
};
use crate::{
    support::*,
    traffic::{Door, Incident, POISON, Publisher, Tally, Traffic, Worker},
};

/// The exchange, and its queue, to which the catch-all policy sends what it can.
const STRAYS: &str = "strays";
/// About how many workers die of a job that does no harm the next time.
const DEATHS: usize = 40;
const TIME_PER_FAULT: Duration = secs(5);
/// A call that takes this long has hung: every timeout below is far shorter.
const HANG: Duration = secs(50);
/// RabbitMQ waits three minutes before it repeats a dead-lettering that a fault interrupted.
const LONGEST_RETRY: Duration = secs(200);

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: scripts/test --chaos"]
async fn random_faults_lose_no_confirmed_message_and_set_aside_only_the_poison_job() {
    let seed = setting("CHAOS_SEED", rand::random::<u32>() as usize);
    let (messages, faults) = (messages(), setting("CHAOS_FAULTS", 50));
    println!("\nCHAOS_SEED={seed} CHAOS_MESSAGES={messages} CHAOS_FAULTS={faults}");
    let span = TIME_PER_FAULT * faults.max(1) as u32;

    let mut nodes = Node::cluster().await;
    let vhost = nodes[0].vhost().await;
    set_catch_all_policy(&vhost, span).await;
    let mut replicas = [replica(&vhost, &nodes, 0).await, replica(&vhost, &nodes, 1).await];
    let started = Instant::now();
    let mut traffic = start_traffic(&replicas, messages as f64 / span.as_secs_f64()).await;

    let plan = Plan::new(seed as u64, faults, span);
    let poisoners = replicas.each_ref().map(|replica| replica.gateway.client_as("poisoner"));
    tokio::join!(
        plan.carry_out(&vhost, &mut nodes, &mut replicas),
        publish_poison(&poisoners, span / 3)
    );
    traffic.until_confirmed(messages).await;
    traffic.stop_publishing().await;

    let mut unparked = 0;
    for replica in &replicas {
        unparked += empty_outbox(&replica.gateway).await;
    }
    traffic.settle(secs(10)).await;
    // A retry that found its queue unreachable is kept here, and so is not lost.
    let amqp = vhost.amqp().await;
    let parked = amqp.drain("rabbitgate.parked").await;
    parked.iter().for_each(|message| traffic.ledger.receive(&message.data));
    let Tally { attempted, confirmed, received, lost, duplicated, unexpected } =
        traffic.settle(LONGEST_RETRY).await;

    println!("seed {seed}, {faults} faults, {} s", started.elapsed().as_secs());
    println!("attempted {attempted}, confirmed {confirmed}, received {received}");
    println!("lost {lost}, duplicated {duplicated}, unexpected {unexpected}");
    println!("parked in an outbox {unparked}, parked in the broker {}", parked.len());
    println!("incidents {:?}", traffic.ledger.incidents());
    assert_only_poison_is_set_aside(&amqp).await;
    traffic.ledger.assert_balanced();
    assert!(traffic.ledger.saw(Incident::WorkerDied));
    for Replica { gateway, .. } in &mut replicas {
        assert!(gateway.process.is_running(), "a gateway died by itself");
        assert_eq!(gateway.stop().await.code(), Some(0));
        assert_eq!(gateway.logs().lines().find(|line| line.contains("panicked")), None);
    }
}

/// An operator's policy on every queue and exchange, the gateway's own too. Its limits are ones that
/// no job reaches, since the broker would be right to drop a job that did.
async fn set_catch_all_policy(vhost: &Vhost, span: Duration) {
    let amqp = vhost.amqp().await;
    amqp.declare_exchange(STRAYS, "fanout").await;
    amqp.declare(STRAYS, QueueType::Quorum).await;
    amqp.bind(STRAYS, "", STRAYS).await;
    let lifetime = (span + secs(3600)).as_millis() as u64;
    let definition = json!({
        "alternate-exchange": STRAYS,
        "dead-letter-exchange": STRAYS,
        "dead-letter-routing-key": STRAYS,
        "message-ttl": lifetime,
        "expires": lifetime,
        "max-length": messages() * 10,
    });
    let policy = json!({ "pattern": ".*", "apply-to": "all", "definition": definition });
    vhost.rabbit.put(&format!("policies/{}/catch-all", vhost.name), policy).await;
}

/// Tries the gateways in turn, because faults are under way by then.
async fn publish_poison(clients: &[Client], after: Duration) {
    sleep(after).await;
    let attempts = async {
        for client in clients.iter().cycle() {
            if client.publish(with_deadline(to_queue(QUEUES[0], POISON), HANG)).await.is_ok() {
                break;
            }
            sleep(millis(200)).await;
        }
    };
    within(4 * HANG, "the poison job to be confirmed", attempts).await;
}

/// A fault can duplicate the poison job like any other, so its copies count as one.
async fn assert_only_poison_is_set_aside(amqp: &Amqp) {
    let [poisoned, other] = QUEUES.map(dead_letter_queue);
    let arrival = async {
        while amqp.ready(&poisoned).await == 0 {
            sleep(millis(100)).await;
        }
    };
    within(LONGEST_RETRY, "the poison job to be set aside", arrival).await;
    let set_aside = BTreeSet::from_iter(amqp.drain_bodies(&poisoned).await);
    assert_eq!(Vec::from_iter(set_aside), [POISON]);
    assert_eq!(amqp.ready(&other).await, 0, "jobs were set aside in {other}");
    assert_eq!(amqp.ready(STRAYS).await, 0, "the policy led messages astray");
}

fn dead_letter_queue(queue: &str) -> String {
    format!("{queue}.dead")
}

/// Lists the nodes from `first` on, so that the gateways do not favour the same one.
async fn replica(vhost: &Vhost, nodes: &[Node], first: usize) -> Replica {
    let links = join_all(nodes.iter().map(|node| Relay::to(node.port))).await;
    let mut urls: Vec<_> = links.iter().map(|link| vhost.url_via(link.port)).collect();
    urls.rotate_left(first);
    let settings = format!(
        r#"
        server = {{ data_dir = "data", drain_time = "5s" }}
        clients = [
            {{ identity = "spiffe://test/*", configure = ["*"], write = ["*"], read = ["*"] }},
            {{ identity = "spiffe://test/operator", outbox = true }},
        ]

        [brokers.default]
        urls = {urls:?}
        heartbeat = "2s"
        confirm_timeout = "10s"
        "#
    );
    let launch = Gateway::on(&urls[0]).settings(&settings).with_fillable_disk();
    Replica { gateway: launch.start().await, links }
}

/// Publishes `rate` messages a second in all, by every door, and retries one in a hundred.
/// Each publisher and each worker is an identity of its own.
async fn start_traffic(replicas: &[Replica], rate: f64) -> Traffic {
    let mut traffic = Traffic::new(HANG);
    let operator = replicas[0].gateway.client_as("operator");
    for queue in QUEUES {
        operator.declare(queue, QueueType::Quorum).await;
        operator.declare(&dead_letter_queue(queue), QueueType::Quorum).await;
    }
    // Odd, so that few of the jobs that are to be retried kill their worker first.
    let dies_one_in = Some((messages() / DEATHS).max(1000) | 1);
    for (Replica { gateway, .. }, queue) in replicas.iter().zip(QUEUES) {
        for (name, door, guarantee, round, share) in [
            ("stream", Door::Stream, Guarantee::Confirmed, 1000, 0.5),
            ("batch", Door::Batch, Guarantee::Confirmed, 400, 0.35),
            ("unary", Door::Unary, Guarantee::Confirmed, 32, 0.05),
            ("stored", Door::Batch, Guarantee::Stored, 100, 0.1),
        ] {
            let client = gateway.client_as(&format!("{queue}-{name}"));
            let rate = rate * share / replicas.len() as f64;
            traffic.publish(Publisher { client, queue, door, guarantee, round, rate });
        }
        for queue in QUEUES {
            let (client, retry_one_in) = (gateway.client_as(&unique("worker")), Some(100));
            traffic.consume(Worker { client, queue, prefetch: 1000, retry_one_in, dies_one_in });
        }
    }
    eventually("a retry to come back", async || traffic.ledger.saw(Incident::Retried)).await;
    // RabbitMQ itself can lose a quorum queue's messages if it dies just after the declare.
    sleep(secs(2)).await;
    traffic
}

/// Retries what is parked until the outbox is empty, and returns how many retries that took.
async fn empty_outbox(gateway: &Gateway) -> usize {
    let (mut outbox, mut retried) = (gateway.client_as("operator").outbox(), 0);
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
