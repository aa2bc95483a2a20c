//! Every load at once, each from its own identity.

use super::{MEMORY_MIB, assert_peak_under, loads, with_memory_limit};
use crate::{neighbours::declare_stuck_route, support::*};

/// The loads that take time are smaller than in their own tests. Kept whole in memory, they would
/// still come to about three times the limit.
#[tokio::test]
async fn all_loads_at_once_stay_under_the_memory_limit() {
    let node = Node::start("").await;
    let t = with_memory_limit(&node).await;
    declare_stuck_route(&node, &t).await;

    let _held = tokio::join!(
        loads::used_streams(&t, 50),
        loads::used_consumers(&t, 100),
        loads::stalled_streams(&t, 1000),
        loads::unfinished_batches(&t, 40),
        loads::unread_consumer(&t, 600),
    );

    let latecomer = t.gateway.client_as("latecomer");
    latecomer.declare("late", rabbitgate::pb::QueueType::Classic).await;
    latecomer.publish(to_queue("late", "there is room")).await.unwrap();
    assert_eq!(t.amqp.get("late").await.data, b"there is room");
    assert_peak_under(MEMORY_MIB, &t.gateway, "all loads at once");
}
