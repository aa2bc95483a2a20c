//! A seeded plan of faults, and carrying it out.

use std::{fmt::Debug, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::time::{Instant, sleep, sleep_until};

use super::QUEUES;
use crate::support::*;

/// A gateway, and its link to each node.
pub struct Replica {
    pub gateway: Gateway,
    pub links: Vec<Relay>,
}

#[derive(Debug, Clone, Copy)]
enum BrokerFault {
    KillNode,
    Alarm,
    StickQueue,
}

#[derive(Debug, Clone, Copy)]
enum ReplicaFault {
    CutLinks,
    StallLinks,
    DiscardOnLinks,
    TerminateGateway,
    KillGateway,
    FillDisk,
}

struct Step<F> {
    fault: F,
    /// From the start of the run. A step also waits for the one before it.
    at: Duration,
    target: usize,
    lasts: Duration,
}

/// Two series that overlap each other. Within each, one fault is mended before the next begins,
/// so a majority of the nodes and one of the gateways always remain.
pub struct Plan {
    brokers: Vec<Step<BrokerFault>>,
    replicas: Vec<Step<ReplicaFault>>,
}

impl Plan {
    pub fn new(seed: u64, faults: usize, span: Duration) -> Self {
        use BrokerFault::*;
        use ReplicaFault::*;
        let rng = &mut StdRng::seed_from_u64(seed);
        let on_replicas =
            [KillGateway, TerminateGateway, CutLinks, StallLinks, DiscardOnLinks, FillDisk];
        // Each of the nine kinds gets an equal share.
        let on_brokers = faults.div_ceil(3);
        Self {
            brokers: series(rng, &[KillNode, Alarm, StickQueue], on_brokers, 3, span),
            replicas: series(rng, &on_replicas, faults - on_brokers, 2, span),
        }
    }

    pub async fn carry_out(&self, vhost: &Vhost, nodes: &mut [Node], replicas: &mut [Replica]) {
        let start = Instant::now();
        let on_brokers = async {
            for step in &self.brokers {
                step.announce_when_due(start).await;
                strike_node(&mut nodes[step.target], vhost, step).await;
            }
        };
        let on_replicas = async {
            for step in &self.replicas {
                step.announce_when_due(start).await;
                strike_replica(&mut replicas[step.target], step).await;
            }
        };
        tokio::join!(on_brokers, on_replicas);
    }
}

fn series<F: Copy>(
    rng: &mut StdRng,
    kinds: &[F],
    count: usize,
    targets: usize,
    span: Duration,
) -> Vec<Step<F>> {
    let mut faults: Vec<F> = kinds.iter().copied().cycle().take(count).collect();
    faults.shuffle(rng);
    let step = |(place, fault): (usize, F)| Step {
        fault,
        at: span.mul_f64((place as f64 + rng.random::<f64>() / 2.0) / count as f64),
        target: rng.random_range(0..targets),
        lasts: millis(rng.random_range(200..8000)),
    };
    faults.into_iter().enumerate().map(step).collect()
}

impl<F: Debug> Step<F> {
    async fn announce_when_due(&self, start: Instant) {
        sleep_until(start + self.at).await;
        println!("{:6.1} s  {:?} #{}", start.elapsed().as_secs_f64(), self.fault, self.target);
    }
}

async fn strike_node(node: &mut Node, vhost: &Vhost, step: &Step<BrokerFault>) {
    match step.fault {
        BrokerFault::KillNode => {
            node.kill();
            node.boot().await;
        }
        BrokerFault::Alarm => {
            node.alarm(true).await;
            sleep(step.lasts).await;
            node.alarm(false).await;
        }
        BrokerFault::StickQueue => {
            stick_queue(node, vhost, QUEUES[step.target % QUEUES.len()], step.lasts).await;
        }
    }
}

/// Leaves a quorum queue taking messages and confirming none. Every member is suspended, so that no
/// new leader takes over. One on a node that has just booted may not be running yet.
async fn stick_queue(node: &Node, vhost: &Vhost, queue: &str, lasts: Duration) {
    let (vhost, pause) = (&vhost.name, lasts.as_millis());
    let code = format!(
        r#"{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{vhost}">>, queue, <<"{queue}">>)),
        {{Name, _}} = amqqueue:get_pid(Q),
        Members = [{{Name, Node}} || Node <- [node() | nodes()]],
        Suspended = [catch sys:suspend(Member) || Member <- Members],
        timer:sleep({pause}),
        [catch sys:resume(Member) || Member <- Members],
        true = lists:member(ok, Suspended)."#
    );
    node.ctl(&["eval", &code]).await;
}

async fn strike_replica(Replica { gateway, links }: &mut Replica, step: &Step<ReplicaFault>) {
    assert!(gateway.process.is_running(), "a gateway died by itself");
    match step.fault {
        ReplicaFault::CutLinks => {
            links.iter().for_each(Relay::refuse);
            sleep(step.lasts / 2).await;
        }
        ReplicaFault::StallLinks => {
            links.iter().for_each(|link| link.stall(Direction::Both));
            sleep(step.lasts).await;
        }
        ReplicaFault::DiscardOnLinks => {
            links.iter().for_each(|link| link.discard(Direction::Both));
            sleep(step.lasts).await;
            // TCP never resumes after a gap.
            links.iter().for_each(Relay::cut);
        }
        ReplicaFault::TerminateGateway => {
            assert_eq!(gateway.stop().await.code(), Some(0));
            gateway.restart().await;
        }
        ReplicaFault::KillGateway => gateway.restart().await,
        ReplicaFault::FillDisk => {
            gateway.process.limit_file_size(0);
            sleep(step.lasts).await;
            gateway.process.limit_file_size(u64::MAX);
        }
    }
    links.iter().for_each(Relay::restore);
}
