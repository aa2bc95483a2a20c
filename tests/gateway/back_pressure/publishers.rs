//! Publish streams that send faster than their results can be had or read.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use rabbitgate::pb::*;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{until_steady, with_flat_memory};
use crate::{relayed::*, support::*, traffic::Bystander};

/// A publish stream that sends as fast as it is let, each request in a frame of its own.
struct Flood {
    requests_sent: Arc<AtomicUsize>,
    stop: CancellationToken,
    responses: Streaming<PublishStreamResponse>,
}

impl Flood {
    async fn start(client: &Client, count: usize, make: fn(usize) -> Vec<PublishRequest>) -> Self {
        let (requests_sent, stop) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
        let counter = requests_sent.clone();
        let requests = stream::iter(0..count).then(move |number| {
            counter.fetch_add(1, Relaxed);
            async move {
                // tonic would otherwise join the requests that are ready.
                tokio::task::yield_now().await;
                PublishStreamRequest { requests: make(number) }
            }
        });
        let requests = requests.take_until(stop.clone().cancelled_owned());
        let responses = client.publisher().publish_stream(requests).await.unwrap().into_inner();
        Self { requests_sent, stop, responses }
    }

    async fn until_held_back(&self) -> usize {
        until_steady(async || self.requests_sent.load(Relaxed)).await;
        self.requests_sent.load(Relaxed)
    }

    /// Reads the results, which must all be OK, and counts them.
    async fn confirmed(mut self) -> usize {
        let mut count = 0;
        while let Some(response) =
            within(PATIENCE, "a result", self.responses.message()).await.unwrap()
        {
            for result in response.results {
                verdict(result).unwrap();
                count += 1;
            }
        }
        count
    }
}

#[tokio::test]
async fn a_stream_that_never_reads_its_results_is_held_back() {
    const OFFERED_REQUESTS: usize = 30_000;
    let t = Fixture::new().await;
    t.amqp.declare("flooded", QueueType::Classic).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.publish("jobs", "job").await;
    let bystander = Bystander::of(&t.gateway).await;
    let small_window =
        endpoint_via(t.gateway.port, &t.gateway).initial_stream_window_size(1_u32 << 14);
    let client = Client::new(small_window);

    let flood = with_flat_memory(&t.gateway, async {
        let ten = |_| vec![to_queue("flooded", [0_u8; 1024]); 10];
        let flood = Flood::start(&client, OFFERED_REQUESTS, ten).await;
        assert!(flood.until_held_back().await < OFFERED_REQUESTS);
        flood
    })
    .await;

    // The stalled upload leaves room for the other calls on its connection.
    let mut consumer = client.consume(from_queue("jobs")).await;
    client.ack([&consumer.next().await]).await.unwrap();
    bystander.assert_undisturbed().await;

    flood.stop.cancel();
    t.amqp.wait_for_ready("flooded", flood.confirmed().await).await;
}

#[tokio::test]
async fn a_stream_of_tiny_messages_survives_being_held_back() {
    const COUNT: usize = 40_000;
    let (t, relay) = broker_behind_relay(
        r#"
        limits.in_flight_bytes_per_identity = "256KiB"
        brokers.default.heartbeat = "60s"
        "#,
    )
    .await;
    t.amqp.declare("q", QueueType::Classic).await;
    // HTTP/2 allows unread small frames in proportion to this window, at the client's end too.
    let wide = endpoint_via(t.gateway.port, &t.gateway).initial_connection_window_size(1_u32 << 28);
    let client = Client::new(wide);
    client.publish(to_queue("q", "opens the channel")).await.unwrap();
    t.amqp.get("q").await;

    relay.stall(Direction::ToServer);
    let flood =
        Flood::start(&client, COUNT, |number| vec![to_queue("q", number.to_string())]).await;
    flood.until_held_back().await;
    relay.restore();

    assert_eq!(flood.confirmed().await, COUNT);
    assert!(t.amqp.drain_bodies("q").await == numbers(0..COUNT), "the order changed");
}
