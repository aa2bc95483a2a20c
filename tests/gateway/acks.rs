//! A settlement takes effect on the deliveries that it names, and on no others.

use rabbitgate::pb::*;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use crate::{relayed::*, support::*};

/// The stream still delivers, and closing it returns exactly `unsettled` to the queue "jobs".
async fn assert_alive_and_holding(t: &Fixture, mut consumer: Consumer, unsettled: &[&str]) {
    t.amqp.publish("jobs", "probe").await;
    let probe = consumer.next().await;
    assert_eq!(body(&probe), "probe");
    t.client.ack([&probe]).await.unwrap();

    drop(consumer);
    t.amqp.wait_for_consumers("jobs", 0).await;
    t.amqp.wait_for_ready("jobs", unsettled.len()).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, unsettled);
}

/// A consumer that has received "0", "1" and "2" from the queue "jobs".
async fn holding_three(t: &Fixture) -> (Consumer, Vec<Delivery>) {
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 3).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let held = consumer.take(3).await;
    (consumer, held)
}

#[tokio::test]
async fn an_ack_from_before_a_reconnect_is_stale() {
    let (t, relay) = broker_behind_relay("").await;
    let (mut consumer, before) = holding_three(&t).await;

    force_reconnect(&relay, &mut consumer).await;
    // The new channel counts its delivery tags from 1 again.
    let after = consumer.take(3).await;

    assert_fails(t.client.ack(&before).await, Reason::StaleAck, "");
    assert_fails(t.client.nack(&before, NackAction::Reject).await, Reason::StaleAck, "");
    t.client.ack(after.iter().filter(|delivery| body(delivery) == "1")).await.unwrap();
    assert_alive_and_holding(&t, consumer, &["0", "2"]).await;
}

#[tokio::test]
async fn an_ack_from_before_a_gateway_restart_is_stale() {
    let mut t = Fixture::new().await;
    let (_lost, before) = holding_three(&t).await;

    t.gateway.restart().await;
    t.client = t.gateway.client();
    t.amqp.wait_for_ready("jobs", 3).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    consumer.take(3).await;

    assert_fails(t.client.ack(&before).await, Reason::StaleAck, "");
    assert_alive_and_holding(&t, consumer, &["0", "1", "2"]).await;
}

#[tokio::test]
async fn a_repeated_ack_is_ok_and_a_change_of_mind_is_a_conflict() {
    let t = Fixture::new().await;
    let (consumer, held) = holding_three(&t).await;

    t.client.ack([&held[1], &held[1]]).await.unwrap();
    t.client.ack([&held[1]]).await.unwrap();
    assert_fails(t.client.nack([&held[1]], NackAction::Requeue).await, Reason::Conflict, "");

    assert_alive_and_holding(&t, consumer, &["0", "2"]).await;
    t.client.ack([&held[1]]).await.expect("it is remembered after its stream has ended");
}

#[tokio::test]
async fn an_invented_ack_id_settles_nothing() {
    let t = Fixture::new().await;
    let (consumer, held) = holding_three(&t).await;
    let (stem, _tag) = held[0].ack_id.rsplit_once('.').unwrap();

    for (ack_id, why) in [
        (format!("{stem}.4"), Reason::StaleAck),
        (format!("{stem}.999999"), Reason::StaleAck),
        (format!("{stem}.-1"), Reason::InvalidRequest),
        ("1".to_owned(), Reason::InvalidRequest),
        (String::new(), Reason::InvalidRequest),
    ] {
        let invented = Delivery { ack_id, ..Default::default() };
        assert_fails(t.client.ack([&invented]).await, why, "");
    }
    // To the broker, tag 0 can mean every delivery.
    let zero = Delivery { ack_id: format!("{stem}.0"), ..Default::default() };
    t.client.ack([&zero]).await.unwrap_err();

    assert_alive_and_holding(&t, consumer, &["0", "1", "2"]).await;
}

#[tokio::test]
async fn only_the_identity_that_received_a_delivery_can_settle_it() {
    let t = Fixture::new().await;
    let (consumer, held) = holding_three(&t).await;

    let other = t.gateway.client_as("other");
    assert_fails(other.ack(&held).await, Reason::AccessDenied, "");
    assert_fails(other.nack(&held, NackAction::Reject).await, Reason::AccessDenied, "");
    let renewed = t.gateway.client();
    renewed.ack([&held[0]]).await.unwrap();

    assert_alive_and_holding(&t, consumer, &["1", "2"]).await;
}

#[tokio::test]
async fn settling_out_of_order_affects_exactly_the_named_deliveries() {
    const COUNT: usize = 300;
    const LEFT: usize = 0;
    const REQUEUED: usize = 1;
    const REJECTED: usize = 2;
    const ACKED: usize = 3;
    // An unbroken run of acks comes first, so that cumulative acks meet the first gap.
    let fate = |number: usize| if number < 50 { ACKED } else { number % 7 };
    let t = Fixture::new().await;
    t.amqp.declare("dead", QueueType::Classic).await;

    for (queue, kind) in [("classic", QueueType::Classic), ("quorum", QueueType::Quorum)] {
        let spec = QueueSpec {
            dead_letter_exchange: Some(String::new()),
            dead_letter_routing_key: Some("dead".into()),
            ..queue_spec(queue, kind)
        };
        t.client.declare_queue(spec).await.unwrap();
        t.amqp.fill(queue, COUNT).await;
        let mut consumer = t.client.consume(from_queue_with(queue, prefetch(1000))).await;
        let mut held = consumer.take(COUNT).await;
        held.shuffle(&mut StdRng::seed_from_u64(1));

        for delivery in &held {
            match fate(body(delivery).parse().unwrap()) {
                LEFT => {}
                REQUEUED => t.client.nack([delivery], NackAction::Requeue).await.unwrap(),
                REJECTED => t.client.nack([delivery], NackAction::Reject).await.unwrap(),
                _ => t.client.ack([delivery]).await.unwrap(),
            }
        }
        drop(consumer);

        t.amqp.wait_for_consumers(queue, 0).await;
        for (place, fates) in [(queue, &[LEFT, REQUEUED][..]), ("dead", &[REJECTED][..])] {
            let expected: Vec<_> = (0..COUNT).filter(|n| fates.contains(&fate(*n))).collect();
            t.amqp.wait_for_ready(place, expected.len()).await;
            let found = t.amqp.drain_bodies(place).await;
            let mut found: Vec<usize> = found.iter().map(|body| body.parse().unwrap()).collect();
            found.sort_unstable();
            assert_eq!(found, expected, "in {place}, after settling on {queue}");
        }
    }
}

#[tokio::test]
async fn a_delivery_held_past_the_brokers_consumer_timeout_ends_its_stream() {
    let node = Node::start("consumer_timeout = 2000").await;
    // Otherwise the broker looks for such deliveries once a minute.
    node.ctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 500)."]).await;
    let vhost = node.vhost().await;
    let t = Fixture::of(Gateway::on(&vhost.url()).start().await, vhost).await;
    let (mut consumer, held) = holding_three(&t).await;

    assert_fails(consumer.end().await, Reason::ConsumerCancelled, "time");

    assert_fails(t.client.ack(&held).await, Reason::StaleAck, "");
    t.amqp.wait_for_ready("jobs", 3).await;
}
