//! An outbox whose disk has filled up empties by itself.

use rabbitgate::pb::*;

use super::{OUTBOX, damage::segments_in, drain_numbers, numbered, stored};
use crate::{profiles::begin_outage, support::*};

const DISK_BYTES: u64 = 2 << 20;

async fn in_an_outage_on_a_small_disk() -> (Fixture, Relay) {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let launch = Gateway::on(&vhost.url_via(relay.port))
        .settings(OUTBOX)
        .settings("brokers.default.reconnect_interval = '100ms'")
        .with_fillable_disk();
    let t = Fixture::of(launch.start().await, vhost).await;
    t.gateway.process.limit_file_size(DISK_BYTES);
    t.amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(&t, &relay).await;
    (t, relay)
}

/// Stores large messages and then small ones until neither fits, and returns how many it took.
async fn fill(client: &Client) -> usize {
    let mut accepted = 0;
    for bytes in [100 << 10, 1 << 10] {
        let refusal = loop {
            let outcome = client.publish(stored(to_queue("jobs", numbered(accepted, bytes)))).await;
            if outcome.is_err() {
                break outcome;
            }
            accepted += 1;
            assert!(accepted < 200, "nothing was refused");
        };
        assert_fails(refusal, Reason::LimitReached, "disk is full");
    }
    assert!(accepted > 20, "only {accepted} were accepted");
    accepted
}

async fn assert_drains(t: &Fixture, count: usize) {
    t.amqp.wait_for_ready("jobs", count).await;
    t.gateway.wait_for_metric("outbox_bytes", 0.0).await;
    assert_eq!(drain_numbers(&t.amqp, "jobs").await, Vec::from_iter(0..count));
}

#[tokio::test]
async fn a_disk_filled_during_an_outage_drains_by_itself_and_takes_messages_again() {
    let (t, relay) = in_an_outage_on_a_small_disk().await;
    let accepted = fill(&t.client).await;

    relay.restore();

    assert_drains(&t, accepted).await;
    let next = stored(to_queue("jobs", numbered(0, 100 << 10)));
    eventually("room again", async || t.client.publish(next.clone()).await.is_ok()).await;
    assert_drains(&t, 1).await;
    t.gateway.wait_for_log("disk failed").await;
    let errors = t.gateway.logs().matches("disk failed").count();
    assert!(errors <= 2, "{errors} errors were logged for two refusals");
}

#[tokio::test]
async fn draining_needs_no_write_and_gives_the_space_back() {
    let (t, relay) = in_an_outage_on_a_small_disk().await;
    let accepted = fill(&t.client).await;
    t.gateway.process.limit_file_size(0);

    relay.restore();

    assert_drains(&t, accepted).await;
    let folder = t.gateway.path("data/outbox");
    eventually("the files to be removed", async || segments_in(&folder).is_empty()).await;
}

#[tokio::test]
async fn a_refused_message_that_cannot_be_parked_is_kept_until_there_is_room() {
    let (t, relay) = in_an_outage_on_a_small_disk().await;
    t.client.publish(stored(to_queue("nowhere", "refused"))).await.unwrap();
    t.client.publish(stored(to_queue("jobs", "behind it"))).await.unwrap();
    t.gateway.process.limit_file_size(0);

    relay.restore();

    assert_eq!(t.amqp.get("jobs").await.data, b"behind it");
    t.gateway.wait_for_log("disk failed").await;
    t.gateway.wait_for_metric("outbox_messages", 1.0).await;
    assert_eq!(t.gateway.metric("outbox_parked_messages").await, 0.0);

    t.gateway.process.limit_file_size(DISK_BYTES);
    t.gateway.wait_for_metric("outbox_parked_messages", 1.0).await;
    t.gateway.wait_for_metric("outbox_messages", 0.0).await;
}
