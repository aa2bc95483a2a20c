//! Clients and brokers that offer far more than the other side takes.

use super::{BUSY_MIB, assert_peak_under, loads, with_memory_limit};
use crate::{neighbours::declare_stuck_route, support::*};

#[tokio::test]
async fn a_thousand_streams_to_a_stalled_broker_are_held_back_within_the_bound() {
    let node = Node::start("").await;
    let t = with_memory_limit(&node).await;
    declare_stuck_route(&node, &t).await;

    let _streams = loads::stalled_streams(&t, 1000).await;

    assert_peak_under(BUSY_MIB, &t.gateway, "1,000 stalled streams of 32 KiB messages");
}

#[tokio::test]
async fn an_unread_consumers_prefetch_does_not_pile_up_in_memory() {
    let node = Node::start("").await;
    let t = with_memory_limit(&node).await;

    let _consumer = loads::on_busy_gateway(&t, loads::unread_consumer(&t, 1800)).await;

    assert_peak_under(BUSY_MIB, &t.gateway, "an unread prefetch of 1,800 messages of 1 MiB");
    t.gateway.wait_for_metric("unsettled_deliveries", 1800.0).await;
}
