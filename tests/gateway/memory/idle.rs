//! Calls that once carried something large, and are now only open.

use super::{assert_comes_to_rest, loads, with_memory_limit};
use crate::{neighbours::declare_stuck_route, support::*};

#[tokio::test]
async fn an_open_stream_keeps_nothing_of_a_confirmed_message() {
    let node = Node::start("").await;
    let t = with_memory_limit(&node).await;

    let _streams = loads::used_streams(&t, 100).await;

    assert_comes_to_rest(&t.gateway, "100 streams that each sent 8 MiB").await;
}

#[tokio::test]
async fn an_open_consumer_keeps_nothing_of_an_acknowledged_message() {
    let node = Node::start("").await;
    let t = with_memory_limit(&node).await;

    let _consumers = loads::used_consumers(&t, 200).await;

    assert_comes_to_rest(&t.gateway, "200 consumers that each acknowledged 3 MiB").await;
    assert_eq!(t.gateway.metric("consumers").await, 200.0);
}

#[tokio::test]
async fn an_unconfirmed_message_keeps_nothing_of_the_rest_of_its_batch() {
    let node = Node::start("").await;
    let t = with_memory_limit(&node).await;
    declare_stuck_route(&node, &t).await;

    let batches = loads::unfinished_batches(&t, 80).await;

    assert_comes_to_rest(&t.gateway, "80 batches of 12 MiB with 5 bytes unconfirmed").await;
    assert!(batches.iter().all(|batch| !batch.is_finished()), "a frozen queue answered");
}
