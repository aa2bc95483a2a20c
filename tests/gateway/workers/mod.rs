//! Workers that die, hang or stop: no job is lost, stuck or reordered.

mod balancer;
mod delivery_limit;
mod exclusive;
mod excused;
mod frozen;
mod hand_over;
mod leases;
mod poison;
mod setting_aside;

use rabbitgate::pb::*;

use crate::support::*;

const KINDS: [QueueType; 2] = [QueueType::Classic, QueueType::Quorum];
/// The default dead-letter queue of `jobs`.
const DEAD: &str = "jobs.dead";

/// With a queue `jobs` that another AMQP client declared, holding "0", "1" and so on.
async fn with_jobs_in(kind: QueueType, count: usize) -> Fixture {
    let t = Fixture::new().await;
    declare_jobs(&t, kind, count).await;
    t
}

async fn declare_jobs(t: &Fixture, kind: QueueType, count: usize) {
    t.amqp.declare("jobs", kind).await;
    t.amqp.fill("jobs", count).await;
}

fn attempts(max_attempts: u32) -> ConsumeOptions {
    let retry = Some(RetryPolicy { max_attempts, ..Default::default() });
    ConsumeOptions { retry, ..Default::default() }
}

/// Ends the only worker of `jobs` with nothing settled, and waits until the broker knows.
async fn die(t: &Fixture, worker: Consumer) {
    drop(worker);
    t.amqp.wait_for_consumers("jobs", 0).await;
}

/// Returns once the worker has been told.
async fn drain(client: &Client, worker: &mut Consumer) {
    client.consumer().drain(DrainRequest { consumer_id: worker.id.clone() }).await.unwrap();
    worker.notice(NoticeKind::Draining).await;
}

async fn broker_is_at_least(t: &Fixture, major: u32, minor: u32) -> bool {
    let overview = t.vhost.rabbit.get("overview").await;
    let parts = overview["rabbitmq_version"].as_str().unwrap().split('.');
    let version: Vec<u32> = parts.take(2).map(|part| part.parse().unwrap()).collect();
    (version[0], version[1]) >= (major, minor)
}
