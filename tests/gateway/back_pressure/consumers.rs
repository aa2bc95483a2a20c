//! Consumers that are slow, or read nothing at all.

use rabbitgate::pb::*;

use super::{until_steady, with_flat_memory};
use crate::{support::*, traffic::Bystander};

const BODY_BYTES: usize = 512 << 10;
const BACKLOG: usize = 300;

/// Differs from every other at every place, so that a misplaced read shows.
fn large_body(number: usize) -> String {
    format!("{number:07} ").repeat(BODY_BYTES / 8)
}

async fn with_large_backlog() -> Fixture {
    let t = Fixture::with(r#"limits.prefetch_bytes_per_source = "4MiB""#).await;
    t.amqp.declare("large", QueueType::Classic).await;
    for number in 0..BACKLOG {
        t.amqp.publish("large", large_body(number)).await;
    }
    t
}

#[tokio::test]
async fn unread_deliveries_wait_on_disk_and_arrive_unchanged_and_in_order() {
    let t = with_large_backlog().await;
    let bystander = Bystander::of(&t.gateway).await;

    with_flat_memory(&t.gateway, async {
        let mut consumer = t.client.consume(from_queue_with("large", prefetch(65_535))).await;
        let most = (BACKLOG * BODY_BYTES) as f64 * 0.8;
        eventually("the spill", async || t.gateway.metric("spilled_bytes").await > most).await;

        let mut unsettled = Vec::new();
        for number in 0..BACKLOG {
            let delivery = consumer.next().await;
            assert!(body(&delivery) == large_body(number), "delivery {number} has another body");
            assert!(!delivery.redelivered);
            unsettled.push(Delivery { message: None, ..delivery });
        }
        t.client.ack(&unsettled).await.unwrap();
        t.gateway.wait_for_metric("spilled_bytes", 0.0).await;
    })
    .await;

    bystander.assert_undisturbed().await;
    assert_eq!(t.amqp.ready("large").await, 0);
}

#[tokio::test]
async fn an_auto_ack_consumer_that_never_reads_leaves_the_backlog_in_the_broker() {
    let t = with_large_backlog().await;
    let bystander = Bystander::of(&t.gateway).await;

    with_flat_memory(&t.gateway, async {
        let options = ConsumeOptions { auto_ack: Some(true), ..Default::default() };
        let _unread = t.client.consume(from_queue_with("large", options)).await;
        until_steady(async || t.amqp.ready("large").await).await;
        bystander.assert_undisturbed().await;
        assert!(t.amqp.ready("large").await > BACKLOG * 2 / 3);
    })
    .await;
}

#[tokio::test]
async fn a_slow_worker_with_prefetch_unset_leaves_work_for_those_that_join() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 500).await;
    let mut workers = vec![t.client.consume(from_queue("jobs")).await];
    let slow_job = workers[0].next().await;
    until_steady(async || t.amqp.ready("jobs").await).await;

    for _ in 0..4 {
        workers.push(t.client.consume(from_queue("jobs")).await);
    }

    t.client.ack([&slow_job]).await.unwrap();
    for worker in &mut workers {
        t.client.ack(&worker.take(20).await).await.unwrap();
        worker.take(20).await;
    }
}
