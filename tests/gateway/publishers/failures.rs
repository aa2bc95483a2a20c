//! Retries, the batch size and failover.

use std::time::Instant;

use rabbitgate::pb::*;
use tokio::time::timeout;

use super::{through, with_witness};
use crate::{
    outbox::{OUTBOX, buffered, declare_full, publish_all, stored},
    profiles::{begin_outage, behind_relay, profile},
    support::*,
};

const WITH_SPARE: &str = "
    publishers.main = { routing_key = 'jobs', failover = 'spare' }
    publishers.spare.routing_key = 'spare'
";

/// The full queue makes each attempt fail, and the witness keeps a copy of each.
async fn with_a_refusing_exchange(settings: &str) -> Fixture {
    let t = with_witness(settings).await;
    declare_full(&t.amqp, "full").await;
    t.amqp.bind("events", "", "full").await;
    t
}

/// The main publisher goes through the relay, and the spare one straight to its own host.
async fn with_a_spare_broker(spare: &Vhost, settings: &str) -> (Fixture, Relay) {
    spare.amqp().await.declare("spare", QueueType::Classic).await;
    let elsewhere = profile("spare", &spare.url()) + "publishers.spare.broker = 'spare'";
    let (t, relay) = behind_relay(&format!("{settings}{WITH_SPARE}{elsewhere}")).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    assert!(!t.client.publish(through("main", "usual")).await.unwrap().failed_over);
    (t, relay)
}

#[tokio::test]
async fn a_failed_publish_is_sent_again_only_as_often_as_configured() {
    let settings = "
        publishers.once.exchange = 'events'
        publishers.thrice = { exchange = 'events', retries = 2, retry_delay = '200ms' }";
    let t = with_a_refusing_exchange(settings).await;

    assert_fails(t.client.publish(through("once", "a")).await, Reason::Rejected, "");
    let started = Instant::now();
    assert_fails(t.client.publish(through("thrice", "b")).await, Reason::Rejected, "");

    assert!(started.elapsed() >= millis(400));
    assert_eq!(t.amqp.drain_bodies("seen").await, ["a", "b", "b", "b"]);
}

#[tokio::test]
async fn a_retry_succeeds_once_the_cause_is_gone() {
    let settings = "publishers.keen = { exchange = 'events', retries = 100, retry_delay = '50ms' }";
    let t = with_a_refusing_exchange(settings).await;
    let make_room = async {
        t.amqp.get("seen").await;
        t.amqp.get("full").await;
    };

    let (published, ()) = tokio::join!(t.client.publish(through("keen", "one")), make_room);

    published.unwrap();
    assert_eq!(t.amqp.get("full").await.data, b"one");
}

#[tokio::test]
async fn the_batch_size_bounds_the_messages_that_await_a_confirm() {
    let (t, relay) =
        behind_relay("publishers.jobs = { routing_key = 'jobs', batch_size = 3 }").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish(through("jobs", "0")).await.unwrap();

    relay.stall(Direction::ToClient);
    let requests = numbers(1..11).into_iter().map(|number| through("jobs", number));
    tokio::join!(publish_all(&t.client, requests), async {
        t.amqp.wait_for_ready("jobs", 4).await;
        let more = eventually("one more", async || t.amqp.ready("jobs").await > 4);
        assert!(timeout(millis(300), more).await.is_err(), "more than three were in flight");
        relay.restore();
    });

    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..11));
}

#[tokio::test]
async fn the_failover_takes_an_unroutable_message_under_every_guarantee() {
    let t = Fixture::with(&format!("{OUTBOX}{WITH_SPARE}")).await;
    assert_fails(t.client.publish(through("main", "nowhere")).await, Reason::Unroutable, "");
    t.amqp.declare("spare", QueueType::Classic).await;

    assert!(t.client.publish(through("main", "one")).await.unwrap().failed_over);
    assert_eq!(t.amqp.drain_bodies("spare").await, ["one"]);
    for request in [stored(through("main", "two")), buffered(through("main", "two"))] {
        t.client.publish(request).await.unwrap();
        assert_eq!(t.amqp.get("spare").await.data, b"two");
    }

    assert_eq!(t.gateway.metric("outbox_parked_messages").await, 0.0);
    assert_eq!(t.gateway.metric("buffered_dropped_total").await, 0.0);
}

#[tokio::test]
async fn the_failover_takes_a_message_whose_broker_is_down() {
    let spare = Vhost::new().await;
    let (t, relay) = with_a_spare_broker(&spare, "brokers.default.recovery = false").await;
    begin_outage(&t, &relay).await;

    assert!(t.client.publish(through("main", "one")).await.unwrap().failed_over);

    assert_eq!(spare.amqp().await.drain_bodies("spare").await, ["one"]);
}

#[tokio::test]
async fn a_message_that_may_have_arrived_does_not_fail_over() {
    let spare = Vhost::new().await;
    let (t, relay) = with_a_spare_broker(&spare, "").await;
    relay.discard(Direction::ToClient);

    let (published, ()) = tokio::join!(t.client.publish(through("main", "one")), async {
        t.amqp.wait_for_ready("jobs", 2).await;
        relay.cut();
    });

    assert_fails(published, Reason::OutcomeUnknown, "");
    assert_eq!(spare.amqp().await.ready("spare").await, 0);
}
