//! What becomes of a delivery.

use rabbitgate::pb::*;

use crate::support::*;

/// A consumer of "jobs", a queue with that many messages whose rejections go to "dead".
async fn worker(t: &Fixture, messages: usize, options: ConsumeOptions) -> Consumer {
    t.client.declare("dead", QueueType::Classic).await;
    let spec = QueueSpec {
        dead_letter_exchange: Some(String::new()),
        dead_letter_routing_key: Some("dead".into()),
        ..queue_spec("jobs", QueueType::Classic)
    };
    t.client.declare_queue(spec).await.unwrap();
    t.amqp.fill("jobs", messages).await;
    t.client.consume(from_queue_with("jobs", options)).await
}

#[tokio::test]
async fn what_is_unsettled_when_a_stream_ends_goes_back_to_its_queue() {
    let t = Fixture::new().await;
    let mut consumer = worker(&t, 3, prefetch(3)).await;
    let held = consumer.take(3).await;
    t.client.ack([&held[1]]).await.unwrap();

    drop(consumer);

    t.amqp.wait_for_ready("jobs", 2).await;
    let again = t.client.consume(from_queue("jobs")).await.take(2).await;
    assert_eq!(bodies(&again), ["0", "2"]);
    assert!(again.iter().all(|delivery| delivery.redelivered && delivery.attempt == 1));
    assert_eq!(t.amqp.ready("dead").await, 0);
}

#[tokio::test]
async fn a_requeued_delivery_comes_again_under_a_new_ack_id() {
    let t = Fixture::new().await;
    let mut consumer = worker(&t, 1, prefetch(1)).await;
    let first = consumer.next().await;

    t.client.nack([&first], NackAction::Requeue).await.unwrap();

    let second = consumer.next().await;
    assert_eq!((body(&second), first.redelivered, second.redelivered), ("0", false, true));
    assert_ne!(first.ack_id, second.ack_id);
    t.client.ack([&second]).await.unwrap();
}

#[tokio::test]
async fn a_rejected_delivery_goes_to_the_dead_letter_exchange() {
    let t = Fixture::new().await;
    let mut consumer = worker(&t, 2, prefetch(1)).await;

    t.client.nack([&consumer.next().await], NackAction::Reject).await.unwrap();

    assert_eq!(body(&consumer.next().await), "1");
    let dead = t.client.consume(from_queue("dead")).await.next().await;
    assert_eq!(body(&dead), "0");
    let headers = dead.message.unwrap().headers;
    assert_eq!(headers["x-first-death-reason"], field(string("rejected")));
}

#[tokio::test]
async fn a_nack_must_say_what_to_do_and_settles_nothing_otherwise() {
    let t = Fixture::new().await;
    let mut consumer = worker(&t, 1, prefetch(1)).await;
    let delivery = consumer.next().await;

    let result = t.client.nack([&delivery], NackAction::Unspecified).await;

    assert_fails(result, Reason::InvalidRequest, "action");
    t.client.ack([&delivery]).await.unwrap();
}

#[tokio::test]
async fn drain_stops_deliveries_and_ends_the_stream_once_the_rest_are_settled() {
    let t = Fixture::new().await;
    let mut consumer = worker(&t, 10, prefetch(3)).await;
    let held = consumer.take(3).await;

    t.client.consumer().drain(DrainRequest { consumer_id: consumer.id.clone() }).await.unwrap();

    consumer.notice(NoticeKind::Draining).await;
    t.client.ack(&held[..2]).await.unwrap();
    consumer.assert_idle(millis(200)).await;
    t.client.ack(&held[2..]).await.unwrap();
    consumer.end().await.unwrap();
    t.amqp.wait_for_ready("jobs", 7).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(3..10));
}

#[tokio::test]
async fn a_quorum_queue_declared_with_defaults_outlasts_25_dropped_consumers() {
    let t = Fixture::new().await;
    t.client.declare("jobs", QueueType::Quorum).await;
    t.amqp.fill("jobs", 3).await;

    for _ in 0..25 {
        let retry = Some(RetryPolicy { max_attempts: 100, ..Default::default() });
        t.client
            .consume(from_queue_with("jobs", ConsumeOptions { retry, ..Default::default() }))
            .await
            .next()
            .await;
        t.amqp.wait_for_consumers("jobs", 0).await;
    }

    t.amqp.wait_for_ready("jobs", 3).await;
    let mut survivors = t.amqp.drain_bodies("jobs").await;
    survivors.sort();
    assert_eq!(survivors, numbers(0..3));
}
