//! What the gateway holds does not depend on how much has passed through it.

use rabbitgate::pb::*;

use super::messages;
use crate::{
    support::*,
    traffic::{Door, Publisher, Traffic, Worker},
};

const QUEUES: [(&str, QueueType); 2] =
    [("classic", QueueType::Classic), ("quorum", QueueType::Quorum)];

struct Footprint {
    memory_mib: f64,
    tasks: f64,
    channels: f64,
    descriptors: usize,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: scripts/test --chaos"]
async fn ten_times_the_messages_leave_the_same_footprint() {
    let t = Fixture::new().await;
    let mut traffic = Traffic::new(PATIENCE);
    for (queue, kind) in QUEUES {
        t.client.declare(queue, kind).await;
        traffic.consume(Worker { prefetch: 1000, ..Worker::new(&t.client, queue) });
    }

    println!("\n  messages  memory (MiB)  tasks  channels  descriptors");
    let one = footprint_after(messages() / 10, &t, &mut traffic).await;
    let ten = footprint_after(messages(), &t, &mut traffic).await;

    // The allocator keeps its busiest moment, and a longer run has a busier one.
    assert!(ten.memory_mib <= one.memory_mib * 1.25 + 4.0, "memory grew");
    // The calls that read the metrics may not have ended yet.
    assert!(ten.tasks <= one.tasks + 4.0, "tasks grew");
    assert!(ten.descriptors <= one.descriptors + 2, "descriptors grew");
    assert!(ten.channels <= one.channels, "channels grew");
}

/// Publishes flat out until `total` have passed since the start, and measures at rest.
async fn footprint_after(total: usize, t: &Fixture, traffic: &mut Traffic) -> Footprint {
    for (queue, _) in QUEUES {
        for (door, round) in [(Door::Stream, 1000), (Door::Batch, 200), (Door::Unary, 32)] {
            let usual = Publisher::new(&t.client, queue);
            traffic.publish(Publisher { door, round, rate: f64::INFINITY, ..usual });
        }
    }
    traffic.until_confirmed(total).await;
    let received = traffic.reconcile().await.received;

    let descriptors = t.gateway.process.descriptors();
    let memory_mib = t.gateway.process.rss() as f64 / f64::from(1 << 20);
    let tasks = t.gateway.metric("tasks").await;
    let channels = t.gateway.metric("broker_channels").await;
    println!("{received:10}  {memory_mib:12.1}  {tasks:5}  {channels:8}  {descriptors:11}");
    Footprint { memory_mib, tasks, channels, descriptors }
}
