//! `move`, which acknowledges a message only once its copy is confirmed.

use lapin::{BasicProperties, types::AMQPValue};
use rabbitgate::pb::QueueType;

use super::{Shell, with_jobs};
use crate::support::*;

/// With this many messages in `jobs`, and an empty queue `done`.
async fn with_backlog(count: usize) -> (Fixture, Shell) {
    let (t, shell) = with_jobs().await;
    t.amqp.declare("done", QueueType::Classic).await;
    t.amqp.fill("jobs", count).await;
    (t, shell)
}

async fn assert_left_in_jobs(t: &Fixture, bodies: Vec<String>) {
    t.amqp.wait_for_consumers("jobs", 0).await;
    t.amqp.wait_for_ready("jobs", bodies.len()).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, bodies);
}

#[tokio::test]
async fn a_backlog_of_several_prefetches_moves_in_order() {
    let (t, shell) = with_backlog(1200).await;

    assert_eq!(shell.ok("rabbitgate move --from jobs --queue done").await, "1200 moved\n");

    assert_eq!(t.amqp.drain_bodies("done").await, numbers(0..1200));
    assert_left_in_jobs(&t, vec![]).await;
    assert_eq!(shell.ok("rabbitgate move --from jobs --queue done").await, "0 moved\n");
}

#[tokio::test]
async fn count_moves_only_the_oldest() {
    let (t, shell) = with_backlog(5).await;

    assert_eq!(shell.ok("rabbitgate move --from jobs -q done --count 2").await, "2 moved\n");

    assert_eq!(t.amqp.drain_bodies("done").await, numbers(0..2));
    assert_left_in_jobs(&t, numbers(2..5)).await;
}

#[tokio::test]
async fn a_moved_message_keeps_its_bytes_key_properties_and_header_types() {
    let (t, shell) = with_backlog(0).await;
    t.amqp.declare_exchange("events", "direct").await;
    t.amqp.bind("events", "jobs", "done").await;
    let headers = amqp_table([("n", AMQPValue::LongInt(5)), ("at", AMQPValue::Timestamp(7))]);
    let properties = BasicProperties::default()
        .with_delivery_mode(1)
        .with_message_id("first".into())
        .with_priority(3)
        .with_timestamp(5)
        .with_headers(headers);
    t.amqp.publish_with("", "jobs", b"\xff\0", properties.clone()).await;

    shell.ok("rabbitgate move --from jobs --exchange events").await;

    let copy = t.amqp.get("done").await;
    assert_eq!(copy.data, b"\xff\0");
    assert_eq!(copy.routing_key.as_str(), "jobs");
    assert_eq!(copy.properties, properties);
}

#[tokio::test]
async fn a_mistyped_destination_loses_nothing() {
    for (destination, code, mentions) in
        [("--queue typo", 67, "UNROUTABLE"), ("--exchange typo", 66, "NOT_FOUND")]
    {
        let (t, shell) = with_backlog(5).await;

        let outcome = shell.run(&format!("rabbitgate move --from jobs {destination}")).await;

        assert_eq!(outcome.exits(code, mentions).stdout, "0 moved\n");
        assert_left_in_jobs(&t, numbers(0..5)).await;
    }
}

#[tokio::test]
async fn only_what_the_broker_confirms_leaves_its_queue() {
    let (t, shell) = with_backlog(5).await;
    shell.ok("rabbitgate queue declare small --max-length 2 --overflow reject-publish").await;

    let outcome = shell.run("rabbitgate move --from jobs --queue small").await;

    assert_eq!(outcome.exits(75, "REJECTED").stdout, "2 moved\n");
    assert_eq!(t.amqp.drain_bodies("small").await, numbers(0..2));
    assert_left_in_jobs(&t, numbers(2..5)).await;
}

#[tokio::test]
async fn messages_that_route_back_to_their_queue_move_only_once() {
    let (t, shell) = with_backlog(3).await;

    assert_eq!(shell.ok("rabbitgate move --from jobs --queue jobs").await, "3 moved\n");

    assert_left_in_jobs(&t, numbers(0..3)).await;
}

#[tokio::test]
async fn a_move_that_cannot_work_or_could_lose_messages_takes_none() {
    let (t, shell) = with_backlog(1).await;
    for (arguments, code, mentions) in [
        ("--from jobs", 64, "--queue"),
        ("--from jobs -q typo --allow-unroutable", 64, "could lose"),
        ("--from jobs -q done --guarantee buffered", 64, "could lose"),
        ("--from jobs --publisher events", 64, "may discard"),
        ("--from typo -q done", 66, "NOT_FOUND"),
    ] {
        shell.run(&format!("rabbitgate move {arguments}")).await.exits(code, mentions);
    }
    assert!(!t.amqp.get("jobs").await.redelivered);
}
