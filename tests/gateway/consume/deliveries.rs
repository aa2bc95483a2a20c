//! What a consumer receives, how much at a time, and its notices.

use rabbitgate::pb::*;

use crate::support::*;

async fn next_batch(consumer: &mut Consumer) -> Vec<Delivery> {
    within(PATIENCE, "a response", consumer.stream.message()).await.unwrap().unwrap().deliveries
}

#[tokio::test]
async fn classic_and_quorum_queues_deliver_in_order_and_forget_what_is_acknowledged() {
    let t = Fixture::new().await;
    for (queue, kind) in [("classic", QueueType::Classic), ("quorum", QueueType::Quorum)] {
        t.client.declare(queue, kind).await;
        t.amqp.fill(queue, 300).await;
        let mut consumer = t.client.consume(from_queue(queue)).await;

        for expected in numbers(0..300).chunks(20) {
            let deliveries = consumer.take(20).await;
            assert_eq!(bodies(&deliveries), expected);
            t.client.ack(&deliveries).await.unwrap();
        }

        drop(consumer);
        t.amqp.wait_for_consumers(queue, 0).await;
        t.client.consume(from_queue(queue)).await.assert_idle(millis(200)).await;
    }
}

#[tokio::test]
async fn a_delivery_says_where_it_came_from() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.bind("amq.topic", "order.*", "jobs").await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    t.client.publish(to_exchange("amq.topic", "order.placed", "x")).await.unwrap();

    let delivery = consumer.next().await;
    let expected = Delivery {
        ack_id: delivery.ack_id.clone(),
        message: delivery.message.clone(),
        exchange: "amq.topic".into(),
        routing_key: "order.placed".into(),
        queue: "jobs".into(),
        attempt: 1,
        ..Default::default()
    };
    assert_eq!(delivery, expected);
}

#[tokio::test]
async fn prefetch_bounds_the_unsettled_deliveries_even_when_unset() {
    let t = Fixture::new().await;
    for (queue, asked, bound) in [("asked", 5, 5), ("unset", 0, 32)] {
        t.amqp.declare(queue, QueueType::Classic).await;
        t.amqp.fill(queue, 50).await;
        let mut consumer = t.client.consume(from_queue_with(queue, prefetch(asked))).await;

        let held = consumer.take(bound).await;
        consumer.assert_idle(millis(200)).await;
        assert_eq!(t.amqp.ready(queue).await, 50 - bound);

        t.client.ack(&held[..2]).await.unwrap();
        assert_eq!(bodies(&consumer.take(2).await), numbers(bound..bound + 2));
        t.amqp.wait_for_ready(queue, 48 - bound).await;
    }
}

#[tokio::test]
async fn a_backlog_leaves_in_batches_of_at_most_max_batch() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 2000).await;
    let options = ConsumeOptions { max_batch: 7, ..prefetch(2000) };
    let mut consumer = t.client.consume(from_queue_with("jobs", options)).await;

    let mut sizes = Vec::new();
    while sizes.iter().sum::<usize>() < 2000 {
        sizes.push(next_batch(&mut consumer).await.len());
    }

    assert_eq!(sizes.iter().max(), Some(&7));
}

#[tokio::test]
async fn a_batch_never_waits_to_fill() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let options = ConsumeOptions { max_batch: 100, ..prefetch(100) };
    let mut consumer = t.client.consume(from_queue_with("jobs", options)).await;

    t.amqp.publish("jobs", "alone").await;

    assert_eq!(bodies(&next_batch(&mut consumer).await), ["alone"]);
}

#[tokio::test]
async fn a_batch_fits_the_clients_receive_limit() {
    const LIMIT: u32 = 10_000;
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish_batch(vec![to_queue("jobs", "x".repeat(3000)); 100]).await;
    let options = ConsumeOptions { max_response_bytes: LIMIT, ..prefetch(100) };
    let mut strict = t.client.consumer().max_decoding_message_size(LIMIT as usize);

    let stream = strict.consume(from_queue_with("jobs", options)).await.unwrap().into_inner();

    let deliveries = Consumer::ready(stream).await.unwrap().take(100).await;
    assert!(deliveries.iter().all(|delivery| body(delivery).len() == 3000));
}

#[tokio::test]
async fn auto_ack_goes_past_the_prefetch_and_leaves_nothing_to_requeue() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Quorum).await;
    t.amqp.fill("jobs", 100).await;
    let options = ConsumeOptions { auto_ack: Some(true), ..prefetch(10) };
    let mut consumer = t.client.consume(from_queue_with("jobs", options)).await;

    assert_eq!(bodies(&consumer.take(100).await), numbers(0..100));

    drop(consumer);
    t.amqp.wait_for_consumers("jobs", 0).await;
    t.client.consume(from_queue("jobs")).await.assert_idle(millis(300)).await;
}

#[tokio::test]
async fn an_idle_stream_gets_heartbeats() {
    let t = Fixture::with(r#"server.idle_notice_interval = "50ms""#).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    assert_eq!(t.amqp.consumers("jobs").await, 1, "READY means attached");
    within(secs(10), "two heartbeats", async {
        consumer.notice(NoticeKind::Heartbeat).await;
        consumer.notice(NoticeKind::Heartbeat).await;
    })
    .await;
}

#[tokio::test]
async fn an_exclusive_consumer_keeps_others_off_its_queue() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let options = ConsumeOptions { exclusive: Some(true), ..Default::default() };
    let mut owner = t.client.consume(from_queue_with("jobs", options)).await;

    let refusal = t.client.try_consume(from_queue("jobs")).await.unwrap_err();

    assert!(refusal.message().contains("exclusive"), "{refusal:?}");
    t.amqp.publish("jobs", "mine").await;
    assert_eq!(body(&owner.next().await), "mine");
}

#[tokio::test]
async fn a_bad_request_fails_the_call_and_declares_nothing() {
    let t = Fixture::new().await;
    let cases = [
        (from_queue("missing"), Reason::NotFound, "missing"),
        (ConsumeRequest::default(), Reason::InvalidRequest, "source"),
        (from_queue(""), Reason::InvalidRequest, "queue"),
        (from_queue(&"q".repeat(256)), Reason::InvalidRequest, "255"),
        (from_queue_with("jobs", prefetch(65_536)), Reason::InvalidRequest, "65535"),
    ];

    for (request, why, mentions) in cases {
        assert_fails(t.client.try_consume(request).await, why, mentions);
    }

    assert!(t.vhost.list("queues").await.is_empty());
}

#[tokio::test]
async fn a_client_that_acks_each_response_in_turn_keeps_getting_batches() {
    const BACKLOG: usize = 1000;
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue_with("jobs", prefetch(64))).await;
    // The worst state: the whole prefetch as responses of one.
    let mut singles = Vec::new();
    for _ in 0..64 {
        t.amqp.publish("jobs", "alone").await;
        singles.extend(next_batch(&mut consumer).await);
    }
    t.amqp.fill("jobs", BACKLOG).await;
    let work_and_ack = async |deliveries: &[Delivery]| {
        tokio::time::sleep(millis(5)).await;
        t.client.ack(deliveries).await.unwrap();
    };
    work_and_ack(&singles[..2]).await;
    for single in singles[2..].chunks(1) {
        work_and_ack(single).await;
    }

    let (mut received, mut responses) = (0, 0);
    while received < BACKLOG {
        let response = next_batch(&mut consumer).await;
        work_and_ack(&response).await;
        (received, responses) = (received + response.len(), responses + 1);
    }

    assert!(responses < BACKLOG / 2, "{responses} responses");
}
