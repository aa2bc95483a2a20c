//! A queue that answers nothing.

use futures_util::future::join_all;
use rabbitgate::pb::*;

use crate::{retries::delayed, support::*};

/// The checks share a node, because each boot costs seconds.
#[tokio::test]
async fn a_frozen_queue_holds_up_only_its_own_callers() {
    let node = Node::start("").await;

    a_confirm_that_never_comes_is_an_unknown_outcome(&node).await;
    its_due_messages_hold_up_no_others(&node).await;
    calls_about_it_hold_up_no_other_identity(&node).await;
}

async fn with_frozen_queue(node: &Node, settings: &str) -> Fixture {
    let vhost = node.vhost().await;
    let t = Fixture::of(Gateway::on(&vhost.url()).settings(settings).start().await, vhost).await;
    for queue in ["frozen", "healthy"] {
        t.amqp.declare(queue, QueueType::Classic).await;
    }
    node.freeze_queue(&t.vhost.name, "frozen").await;
    t
}

async fn a_confirm_that_never_comes_is_an_unknown_outcome(node: &Node) {
    let t = with_frozen_queue(node, "brokers.default.confirm_timeout = '1s'").await;

    let outcome = t.client.publish(to_queue("frozen", "x")).await;

    assert_fails(outcome, Reason::OutcomeUnknown, "unconfirmed for 1s");
    t.client.publish(to_queue("healthy", "x")).await.unwrap();
}

async fn its_due_messages_hold_up_no_others(node: &Node) {
    let settings = "brokers.default.confirm_timeout = '10m'
        limits.in_flight_bytes_per_identity = '8MiB'";
    let t = with_frozen_queue(node, settings).await;
    for _ in 0..20 {
        let large = to_queue("frozen", vec![0_u8; 1 << 20]);
        t.client.publish(delayed(millis(100), large)).await.unwrap();
    }

    t.client.publish(delayed(secs(1), to_queue("healthy", "on its way"))).await.unwrap();

    assert_eq!(t.amqp.get("healthy").await.data, b"on its way");
}

async fn calls_about_it_hold_up_no_other_identity(node: &Node) {
    let t = with_frozen_queue(node, "").await;
    let crowd = join_all((0..50).map(|_| t.client.get_queue("frozen")));
    let other = async {
        let stuck = async || t.gateway.metric("broker_channels").await >= 6.0;
        eventually("the crowd's calls to be under way", stuck).await;
        let client = t.gateway.client_as("other");
        for _ in 0..20 {
            client.get_queue("healthy").await.unwrap();
        }
    };

    tokio::select! {
        answers = crowd => panic!("a frozen queue answered: {answers:?}"),
        () = other => {}
    }
}
