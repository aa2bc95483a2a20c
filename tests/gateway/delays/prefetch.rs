//! What the mover asks of a broker.

use super::worker::Worker;
use crate::support::*;

/// Twelve wait queues and two due queues.
const QUEUES: usize = 14;

#[tokio::test]
async fn the_mover_prefetches_no_more_than_the_thousand_that_hosted_brokers_allow() {
    let t = Fixture::new().await;
    let _worker = Worker::start(&t, "jobs").await;
    let mut prefetches: Vec<u64> = Vec::new();

    eventually("the mover's consumers to be listed", async || {
        let mut consumers = t.vhost.list("consumers").await;
        consumers.retain(|consumer| {
            let queue = consumer["queue"]["name"].as_str().unwrap();
            queue.starts_with("rabbitgate.wait.") || queue == "rabbitgate.due"
        });
        prefetches = consumers.iter().map(|one| one["prefetch_count"].as_u64().unwrap()).collect();
        prefetches.len() == QUEUES
    })
    .await;

    assert!(!prefetches.contains(&0), "zero is no limit: {prefetches:?}");
    assert!(prefetches.iter().sum::<u64>() <= 1000, "{prefetches:?}");
}
