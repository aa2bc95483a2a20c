//! A queue that has stopped confirming, for which the broker stops reading a whole connection.

use tokio_util::task::AbortOnDropHandle;

use super::{declare_route, declare_stuck_route, on_node, start_batch, victim::Victim};
use crate::{
    outbox::{OUTBOX, publish_all, stored},
    support::*,
};

const STALLED: &str = "stalled_publish_channels";

/// 800 messages are twice what the broker lets a channel get ahead of a queue.
async fn stall(node: &Node, t: &Fixture) -> AbortOnDropHandle<()> {
    declare_stuck_route(node, t).await;
    let batch = start_batch(&t.client, vec![to_exchange("stuck", "", [0_u8; 1024]); 800]);
    t.gateway.wait_for_metric(STALLED, 1.0).await;
    batch
}

async fn thaw(node: &Node, t: &Fixture) {
    let name = format!(r#"rabbit_misc:r(<<"{}">>, queue, <<"stuck">>)"#, t.vhost.name);
    let code =
        format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), sys:resume(amqqueue:get_pid(Q)).");
    node.ctl(&["eval", &code]).await;
}

/// The checks share a node, because each boot costs seconds.
#[tokio::test]
async fn a_stuck_queue_holds_up_only_the_publishes_to_its_exchange() {
    let node = Node::start("").await;

    another_identity_is_served(&node).await;
    the_same_identitys_other_exchanges_are_served(&node).await;
    the_stall_shows_in_the_log_and_in_a_metric_while_it_lasts(&node).await;
}

async fn another_identity_is_served(node: &Node) {
    let t = on_node(node, "").await;
    let mut victim = Victim::of(&t).await;

    let batch = stall(node, &t).await;

    victim.overtake(&batch).await;
    victim.assert_served(&t, "800 messages to a stuck queue").await;
}

async fn the_same_identitys_other_exchanges_are_served(node: &Node) {
    let t = on_node(node, "").await;
    for name in ["used", "unused"] {
        declare_route(&t.amqp, name).await;
    }
    // This leaves a channel on the connection that is about to stall.
    t.client.publish(to_exchange("used", "", "before")).await.unwrap();

    let batch = stall(node, &t).await;

    for name in ["used", "unused"] {
        within(PATIENCE, name, t.client.publish(to_exchange(name, "", "during"))).await.unwrap();
    }
    assert!(!batch.is_finished(), "a frozen queue answered");
    assert_eq!(t.amqp.drain_bodies("used").await, ["before", "during"]);
    assert_eq!(t.amqp.drain_bodies("unused").await, ["during"]);
}

async fn the_stall_shows_in_the_log_and_in_a_metric_while_it_lasts(node: &Node) {
    let t = on_node(node, "").await;
    assert_eq!(t.gateway.metric(STALLED).await, 0.0);

    let batch = stall(node, &t).await;

    let line = t.gateway.wait_for_log("publishing has stalled").await;
    assert_eq!(line["level"], "WARN");
    assert_eq!(line["identity"], "spiffe://test/client");
    assert_eq!(line["exchange"], "stuck");

    thaw(node, &t).await;
    within(PATIENCE, "the batch's confirms", batch).await.unwrap();
    t.gateway.wait_for_metric(STALLED, 0.0).await;
    assert_eq!(t.amqp.ready("stuck").await, 800);
}

#[tokio::test]
async fn a_stored_message_to_a_stuck_queue_holds_up_no_other_identitys() {
    const COUNT: usize = 10_000;
    let node = Node::start("").await;
    let t = on_node(&node, OUTBOX).await;
    declare_route(&t.amqp, "victim").await;
    declare_stuck_route(&node, &t).await;
    t.client.publish(stored(to_exchange("stuck", "", "x"))).await.unwrap();
    t.gateway.wait_for_metric(STALLED, 1.0).await;

    let (victim, started) = (t.gateway.client_as("victim"), std::time::Instant::now());
    for chunk in numbers(0..COUNT).chunks(1000) {
        publish_all(&victim, chunk.iter().map(|body| stored(to_exchange("victim", "", body))))
            .await;
    }

    t.amqp.wait_for_ready("victim", COUNT).await;
    println!("beside a stuck STORED message: {COUNT} arrived in {:.1?}", started.elapsed());
    t.gateway.wait_for_metric("outbox_messages", 1.0).await;
    assert!(t.amqp.drain_bodies("victim").await == numbers(0..COUNT), "the order changed");
}
