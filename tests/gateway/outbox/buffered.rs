//! What OK promises for BUFFERED.

use rabbitgate::pb::*;

use super::{buffered, publish_all};
use crate::{
    profiles::{begin_outage, behind_relay},
    support::*,
};

async fn buffer(t: &Fixture, count: usize) {
    t.amqp.declare("jobs", QueueType::Classic).await;
    let requests = numbers(0..count).into_iter().map(|number| buffered(to_queue("jobs", number)));
    publish_all(&t.client, requests).await;
}

async fn wait_for_a_warning_about_the_buffer(gateway: &Gateway) {
    let warns = |line: &str| {
        line.contains("buffered") && (line.contains("\"warn\"") || line.contains("\"error\""))
    };
    eventually("a warning", async || gateway.logs().to_lowercase().lines().any(warns)).await;
}

#[tokio::test]
async fn buffered_messages_wait_out_an_outage_and_arrive_in_order() {
    let (t, relay) = behind_relay("").await;
    begin_outage(&t, &relay).await;
    buffer(&t, 2000).await;
    t.gateway.wait_for_metric("buffered_messages", 2000.0).await;

    relay.restore();

    t.gateway.wait_for_metric("buffered_messages", 0.0).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..2000));
    assert_eq!(t.gateway.metric("buffered_dropped_total").await, 0.0);
}

#[tokio::test]
async fn the_buffer_is_flushed_at_shutdown() {
    let (mut t, relay) = behind_relay("").await;
    relay.stall(Direction::Both);
    buffer(&t, 500).await;

    t.gateway.process.signal("TERM");
    let admin = t.gateway.admin();
    eventually("the shutdown to begin", async || !admin.serving("").await.unwrap_or(false)).await;
    relay.restore();

    assert!(t.gateway.process.exit_status().await.success());
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..500));
}

#[tokio::test]
async fn an_unroutable_buffered_message_is_counted_and_logged() {
    let t = Fixture::new().await;

    t.client.publish(buffered(to_queue("nowhere", "lost"))).await.unwrap();
    buffer(&t, 3).await;

    t.amqp.wait_for_ready("jobs", 3).await;
    t.gateway.wait_for_metric("buffered_dropped_total", 1.0).await;
    wait_for_a_warning_about_the_buffer(&t.gateway).await;
}

#[tokio::test]
async fn buffered_messages_left_at_exit_are_logged() {
    let (mut t, relay) = behind_relay("server.drain_time = '300ms'").await;
    begin_outage(&t, &relay).await;
    buffer(&t, 3).await;

    assert!(t.gateway.stop().await.success());

    wait_for_a_warning_about_the_buffer(&t.gateway).await;
}
