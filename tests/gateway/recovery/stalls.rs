//! The ways in which a consumer could go quiet with nobody noticing.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use rabbitgate::pb::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use super::SLACK;
use crate::{relayed::*, support::*};

#[tokio::test]
async fn deleting_a_queue_ends_its_stream_and_no_other() {
    let t = Fixture::new().await;
    t.amqp.declare("kept", QueueType::Classic).await;
    let mut other = t.client.consume(from_queue("kept")).await;

    for (queue, kind) in [("doomed-1", QueueType::Classic), ("doomed-2", QueueType::Quorum)] {
        t.amqp.declare(queue, kind).await;
        let mut consumer = t.client.consume(from_queue(queue)).await;
        t.amqp.delete(queue).await;
        let end = within(secs(2), "the stream to end", consumer.end()).await;
        assert_fails(end, Reason::ConsumerCancelled, queue);
    }

    t.amqp.publish("kept", "still here").await;
    assert_eq!(body(&other.next().await), "still here");
}

/// Carries one connection, and closes it once it has been quiet for `idle`.
async fn impatient_proxy(listener: TcpListener, server_port: u16, idle: Duration) -> Option<()> {
    let (mut client, _) = listener.accept().await.ok()?;
    let mut server = TcpStream::connect(("127.0.0.1", server_port)).await.ok()?;
    let (mut up, mut down) = ([0; 4096], [0; 4096]);
    loop {
        let (read, buffer, onward) = tokio::select! {
            read = client.read(&mut up) => (read, &up, &mut server),
            read = server.read(&mut down) => (read, &down, &mut client),
            () = sleep(idle) => return None,
        };
        let length = read.ok().filter(|length| *length > 0)?;
        onward.write_all(&buffer[..length]).await.ok()?;
    }
}

#[tokio::test]
async fn an_idle_stream_outlasts_a_proxys_idle_timeout() {
    let t = Fixture::with(r#"server.idle_notice_interval = "250ms""#).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(endpoint_via(listener.local_addr().unwrap().port(), &t.gateway));
    tokio::spawn(impatient_proxy(listener, t.gateway.port, secs(2)));

    let mut consumer = client.consume(from_queue("jobs")).await;
    consumer.assert_idle(secs(5)).await;

    t.amqp.publish("jobs", "much later").await;
    assert_eq!(body(&consumer.next().await), "much later");
}

#[tokio::test]
async fn a_thousand_cancelled_streams_leave_no_consumer_or_channel() {
    let t = Fixture::new().await;
    t.client.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 20).await;
    // The first consumer opens whatever the others share.
    drop(t.client.consume(from_queue("jobs")).await);
    t.gateway.wait_for_metric("consumers", 0.0).await;
    let channels = t.gateway.metric("broker_channels").await;

    // HTTP/2 may drop a connection that cancels this much, so the two sorts do not share one.
    let (patient, hasty) = (&t.client, &t.gateway.client());
    // Each cancel is a lost worker, and these must not use up the jobs' attempts.
    let retry = || Some(RetryPolicy { max_attempts: 10_000, ..Default::default() });
    let request =
        || from_queue_with("jobs", ConsumeOptions { retry: retry(), ..Default::default() });
    let cancel = |number: u64| async move {
        if number.is_multiple_of(2) {
            patient.consume(request()).await;
        } else {
            let _ = timeout(millis(number % 25), hasty.try_consume(request())).await;
        }
    };
    stream::iter(0..1000).for_each_concurrent(10, cancel).await;

    t.gateway.wait_for_metric("consumers", 0.0).await;
    t.amqp.wait_for_consumers("jobs", 0).await;
    t.amqp.wait_for_ready("jobs", 20).await;
    eventually("the channels to close", async || {
        // The broker's list also has this test's own channel.
        let on_broker = t.vhost.list("channels").await.len() as f64 - 1.0;
        t.gateway.metric("broker_channels").await.max(on_broker) <= channels
    })
    .await;
}

/// After `fault` strikes a consumer's link, what it held reaches another within `limit`.
async fn assert_handed_over(settings: &str, fault: fn(&Relay), limit: Duration) {
    let t = Fixture::with(settings).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 5).await;
    let (doomed, relay) = client_behind_relay(&t.gateway).await;
    let mut holder = doomed.consume(from_queue("jobs")).await;
    holder.take(5).await;
    let mut heir = t.client.consume(from_queue("jobs")).await;

    fault(&relay);

    let inherited = within(limit, "the deliveries to move", heir.take(5)).await;
    assert_eq!(bodies(&inherited), numbers(0..5));
    assert!(inherited.iter().all(|delivery| delivery.redelivered));
}

#[tokio::test]
async fn a_killed_consumers_deliveries_move_at_once() {
    assert_handed_over("", Relay::cut, SLACK).await;
}

#[tokio::test]
async fn a_frozen_consumers_deliveries_move_within_the_keepalive() {
    let freeze = |relay: &Relay| relay.stall(Direction::Both);
    assert_handed_over(r#"server.keepalive = "3s""#, freeze, secs(3) + SLACK).await;
}
