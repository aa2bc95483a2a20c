//! An identity that does nothing wrong, only a great deal.

use rabbitgate::pb::*;

use super::{on_node, start_batch, victim::Victim};
use crate::support::*;

#[tokio::test]
async fn a_large_batch_to_a_wide_fanout_does_not_make_others_wait_for_it() {
    let node = Node::start("").await;
    let t = on_node(&node, "").await;
    t.amqp.declare_exchange("wide", "fanout").await;
    for queue in numbers(0..50) {
        t.amqp.declare(&queue, QueueType::Classic).await;
        t.amqp.bind("wide", "", &queue).await;
    }
    let mut victim = Victim::of(&t).await;

    let batch = start_batch(&t.client, vec![to_exchange("wide", "", [0_u8; 1024]); 10_000]);
    eventually("the batch to be under way", async || t.amqp.ready("0").await > 500).await;

    victim.overtake(&batch).await;
    victim.assert_served(&t, "10,000 messages to a fanout of 50 queues").await;
}

#[tokio::test]
async fn others_are_served_while_a_large_prefetch_spills() {
    let node = Node::start("").await;
    let t = on_node(&node, "limits.memory = '1GiB'").await;
    t.amqp.declare("large", QueueType::Classic).await;
    for _ in 0..400 {
        t.amqp.publish("large", vec![0_u8; 1 << 20]).await;
    }
    let mut victim = Victim::of(&t).await;
    let spilled_mib = async || t.gateway.metric("spilled_bytes").await / f64::from(1_u32 << 20);

    let _unread = t.client.consume(from_queue_with("large", prefetch(400))).await;
    eventually("the spill to begin", async || spilled_mib().await > 0.0).await;

    let spill = eventually("the spill to end", async || spilled_mib().await > 350.0);
    victim.publish_throughout(spill).await;
    victim.assert_served(&t, "a prefetch that spills 350 MiB").await;
}
