//! SIGTERM: work under way is finished, and the rest goes back to its queue.

use std::{
    io::{self, Seek, Write},
    time::Duration,
};

use rabbitgate::pb::*;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::{net::TcpStream, task::spawn_blocking, time::sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};

use crate::{relayed::*, support::*};

/// Declares "jobs" with one message in it, and "dead" for whatever is rejected from it.
async fn one_job_with_dead_lettering(t: &Fixture) {
    t.amqp.declare("dead", QueueType::Classic).await;
    let arguments = amqp_table([
        ("x-dead-letter-exchange", amqp_string("")),
        ("x-dead-letter-routing-key", amqp_string("dead")),
    ]);
    t.amqp.declare_with("jobs", arguments).await;
    t.amqp.publish("jobs", "job").await;
}

async fn assert_exits_cleanly(gateway: &mut Gateway, limit: Duration) {
    let status = within(limit, "the exit", gateway.process.exit_status()).await;
    assert_eq!(status.code(), Some(0));
}

#[tokio::test]
async fn a_worker_finishes_its_ten_second_job() {
    let mut t = Fixture::new().await;
    one_job_with_dead_lettering(&t).await;
    t.amqp.declare("results", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let job = consumer.next().await;

    t.gateway.process.signal("TERM");
    consumer.notice(NoticeKind::Draining).await;
    assert_eq!((t.gateway.http("/livez").await.0, t.gateway.http("/readyz").await.0), (200, 503));
    let newcomer = t.gateway.client();
    assert_fails(newcomer.try_consume(from_queue("jobs")).await, Reason::ShuttingDown, "");
    t.amqp.publish("jobs", "for another replica").await;
    consumer.assert_idle(secs(10)).await;
    t.client.publish(to_queue("results", "done")).await.unwrap();
    t.client.ack([&job]).await.unwrap();

    assert_fails(consumer.end().await, Reason::ShuttingDown, "");
    // Well before the drain time ends, since nothing is unsettled.
    assert_exits_cleanly(&mut t.gateway, secs(5)).await;
    t.amqp.wait_for_ready("jobs", 1).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["for another replica"]);
    assert_eq!(t.amqp.drain_bodies("results").await, ["done"]);
    assert_eq!(t.amqp.ready("dead").await, 0);
}

/// Syncs a file beside the broker's own over and over, until the guard is dropped.
fn keep_the_disk_busy() -> DropGuard {
    let stop = CancellationToken::new();
    let guard = stop.clone().drop_guard();
    spawn_blocking(move || -> io::Result<()> {
        let (mut file, block) = (tempfile::tempfile()?, vec![1; 1 << 20]);
        while !stop.is_cancelled() {
            file.rewind()?;
            file.write_all(&block)?;
            file.sync_all()?;
        }
        Ok(())
    });
    guard
}

/// A worker acknowledges all but `kept` of its quorum deliveries in random order, during a drain.
async fn assert_no_ok_ack_is_undone(drain_time: &str, kept: usize) {
    const COUNT: usize = 600;
    const PER_CALL: usize = 10;
    let mut t = Fixture::with(&format!("server.drain_time = {drain_time:?}")).await;
    t.client.declare("jobs", QueueType::Quorum).await;
    t.amqp.fill("jobs", COUNT).await;
    let mut consumer = t.client.consume(from_queue_with("jobs", prefetch(1000))).await;
    let mut held = consumer.take(COUNT).await;
    held[kept..].shuffle(&mut StdRng::seed_from_u64(1));
    let _busy = keep_the_disk_busy();

    let mut acknowledged: Vec<&str> = Vec::new();
    for (call, deliveries) in held[kept..].chunks(PER_CALL).enumerate() {
        if call == 10 {
            t.gateway.process.signal("TERM");
        }
        if t.client.ack(deliveries).await.is_err() {
            assert!(call >= 10 && kept > 0, "an ack failed within the drain time");
            break;
        }
        acknowledged.extend(bodies(deliveries));
    }
    assert_exits_cleanly(&mut t.gateway, PATIENCE).await;

    t.amqp.wait_for_consumers("jobs", 0).await;
    // Once this is confirmed, the queue has dealt with everything before it.
    t.amqp.publish("jobs", "marker").await;
    // The one call that failed may have taken effect.
    let owed = (COUNT - acknowledged.len()).saturating_sub(PER_CALL).max(kept);
    eventually("the rest to be requeued", async || t.amqp.ready("jobs").await > owed).await;
    let mut undone = t.amqp.drain_bodies("jobs").await;
    undone.retain(|body| acknowledged.contains(&body.as_str()));
    assert!(undone.is_empty(), "acknowledged with OK, and back in the queue: {undone:?}");
}

#[tokio::test]
async fn quorum_acks_hold_when_the_last_one_ends_the_drain() {
    assert_no_ok_ack_is_undone("25s", 0).await;
}

#[tokio::test]
async fn quorum_acks_hold_when_the_drain_time_ends_among_them() {
    // With the first delivery kept, no ack can be cumulative.
    assert_no_ok_ack_is_undone("100ms", 1).await;
}

#[tokio::test]
async fn idle_frozen_and_silent_clients_cannot_delay_the_exit() {
    let mut t = Fixture::with(r#"server.drain_time = "2s""#).await;
    one_job_with_dead_lettering(&t).await;
    t.amqp.declare("empty", QueueType::Classic).await;
    let mut idle = t.client.consume(from_queue("empty")).await;
    let mut watches = Vec::new();
    for client in [t.client.clone(), t.gateway.admin()] {
        let watch = client.health().watch(HealthCheckRequest::default()).await;
        let mut watch = watch.unwrap().into_inner();
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
        watches.push(watch);
    }
    let (frozen, relay) = client_behind_relay(&t.gateway).await;
    let mut holder = frozen.consume(from_queue("jobs")).await;
    holder.next().await;
    relay.stall(Direction::Both);
    let _silent = TcpStream::connect(("127.0.0.1", t.gateway.port)).await.unwrap();
    let _silent_admin = TcpStream::connect(("127.0.0.1", t.gateway.admin_port)).await.unwrap();

    t.gateway.process.signal("TERM");
    assert_exits_cleanly(&mut t.gateway, secs(2) + secs(2)).await;

    assert_fails(idle.end().await, Reason::ShuttingDown, "");
    for mut watch in watches {
        assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    }
    assert_eq!(t.amqp.get("jobs").await.data, b"job");
    assert_eq!(t.amqp.ready("dead").await, 0);
}

#[tokio::test]
async fn a_publish_that_awaits_its_confirm_gets_it() {
    let (mut t, relay) = broker_behind_relay("").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish(to_queue("jobs", "opens the channel")).await.unwrap();

    relay.stall(Direction::ToClient);
    let terminate = async {
        t.amqp.wait_for_ready("jobs", 2).await;
        t.gateway.process.signal("TERM");
        // Time enough for a gateway that does not wait to be gone.
        sleep(millis(500)).await;
        relay.restore();
    };
    let (published, ()) = tokio::join!(t.client.publish(to_queue("jobs", "pending")), terminate);

    published.unwrap();
    assert_exits_cleanly(&mut t.gateway, secs(5)).await;
}

#[tokio::test]
async fn a_broker_that_answers_nothing_cannot_prevent_the_exit() {
    let (mut t, relay) = broker_behind_relay(r#"server.drain_time = "1s""#).await;
    one_job_with_dead_lettering(&t).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    consumer.next().await;

    relay.stall(Direction::Both);
    t.gateway.process.signal("TERM");

    assert_exits_cleanly(&mut t.gateway, secs(5)).await;
}
