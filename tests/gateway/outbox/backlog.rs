//! A long outage: order, memory and the size of the file.

use std::{collections::HashSet, fs, ops::Range};

use rabbitgate::pb::*;
use tokio::time::timeout;

use super::{OUTBOX, drain_numbers, numbered, publish_all, stored};
use crate::{
    profiles::{begin_outage, behind_relay},
    support::*,
};

const TOTAL: usize = 100_000;
const BEFORE_THE_CRASH: usize = 20_000;
const BATCH: usize = 1000;
const BODY_BYTES: usize = 1024;
const SEGMENT_BYTES: u64 = 16 << 20;
/// Half of what the backlog grows by after the crash.
const MEMORY_SLACK: u64 = 40 << 20;

fn requests(numbers: Range<usize>, bytes: usize) -> Vec<PublishRequest> {
    numbers.map(|number| stored(to_queue("jobs", numbered(number, bytes)))).collect()
}

async fn store(client: &Client, numbers: Range<usize>) {
    for first in numbers.step_by(BATCH) {
        publish_all(client, requests(first..first + BATCH, BODY_BYTES)).await;
    }
}

/// Returns the most memory that the gateway was seen to use on the way.
async fn relay_until(gateway: &Gateway, left: usize) -> u64 {
    let mut peak = 0;
    eventually(&format!("a backlog of {left}"), async || {
        peak = peak.max(gateway.process.rss());
        gateway.metric("outbox_messages").await <= left as f64
    })
    .await;
    peak
}

#[tokio::test]
async fn a_hundred_thousand_messages_outlast_an_outage_and_crashes_in_order_and_in_flat_memory() {
    let (mut t, relay) = behind_relay(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(&t, &relay).await;
    store(&t.client, 0..BEFORE_THE_CRASH).await;
    let ceiling = t.gateway.process.rss() + MEMORY_SLACK;

    // Whatever becomes of the batch that the crash interrupts, the client sends it again.
    let requests = requests(BEFORE_THE_CRASH..BEFORE_THE_CRASH + BATCH, BODY_BYTES);
    let mut publisher = t.client.publisher();
    let batch = PublishBatchRequest { requests, ..Default::default() };
    let mut interrupted = Box::pin(publisher.publish_batch(batch));
    let _ = timeout(millis(20), &mut interrupted).await;
    t.gateway.restart().await;
    store(&t.gateway.client(), BEFORE_THE_CRASH..TOTAL).await;
    let mut peak = t.gateway.process.rss();

    relay.restore();
    for tenths in (0..10).rev() {
        peak = peak.max(relay_until(&t.gateway, TOTAL / 10 * tenths).await);
        if tenths == 6 {
            t.gateway.restart().await;
        }
    }
    t.gateway.wait_for_metric("outbox_bytes", 0.0).await;

    let mut seen = HashSet::new();
    let mut arrived = drain_numbers(&t.amqp, "jobs").await;
    arrived.retain(|number| seen.insert(*number));
    assert_eq!(arrived.len(), TOTAL);
    assert_eq!(arrived.iter().enumerate().find(|(place, number)| place != *number), None);
    assert!(peak < ceiling, "{peak} resident bytes, against a ceiling of {ceiling}");
}

#[tokio::test]
async fn the_outbox_does_not_grow_from_one_outage_to_the_next() {
    let (t, relay) = behind_relay(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut sizes = Vec::new();

    for _ in 0..10 {
        begin_outage(&t, &relay).await;
        publish_all(&t.client, requests(0..128, 32 << 10)).await;
        let files = fs::read_dir(t.gateway.path("data/outbox")).unwrap();
        sizes.push(files.flat_map(|file| file?.metadata()).map(|file| file.len()).sum::<u64>());
        relay.restore();
        t.amqp.wait_for_ready("jobs", 128).await;
        relay_until(&t.gateway, 0).await;
        t.amqp.drain("jobs").await;
    }

    assert!(sizes.iter().all(|size| *size <= sizes[0] + SEGMENT_BYTES), "{sizes:?}");
}
