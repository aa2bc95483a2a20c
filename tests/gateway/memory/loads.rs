//! The ways to make a gateway hold memory. Each has an identity of its own, and lasts until what
//! it returns is dropped.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::{StreamExt, future::join_all, stream};
use rabbitgate::pb::*;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::MIB;
use crate::{neighbours::start_batch, outbox::publish_all, support::*};

type Results = Streaming<PublishStreamResponse>;

/// Confirmed and then discarded, so that the broker has nothing to store.
fn discarded(bytes: usize) -> PublishRequest {
    let request = to_exchange("amq.direct", "nowhere", vec![0_u8; bytes]);
    PublishRequest { allow_unroutable: true, ..request }
}

/// Its calls have no timeout, since some stay open for the whole test.
fn patient_client(gateway: &Gateway, name: &str) -> Client {
    let cert = gateway.pki.client(name);
    Client { channel: tls_endpoint(gateway.port, &gateway.pki, Some(&cert)).connect_lazy() }
}

/// Open publish streams, each with one 8 MiB message confirmed.
pub async fn used_streams(t: &Fixture, count: usize) -> Vec<Results> {
    let client = patient_client(&t.gateway, "streams");
    let request = PublishStreamRequest { requests: vec![discarded(8 * MIB)] };
    let mut streams = Vec::new();
    for _ in 0..count {
        let requests = stream::iter([request.clone()]).chain(stream::pending());
        let mut results = client.publisher().publish_stream(requests).await.unwrap().into_inner();
        let mut response = within(PATIENCE, "a result", results.message()).await.unwrap().unwrap();
        verdict(response.results.remove(0)).unwrap();
        streams.push(results);
    }
    streams
}

/// Open consumers, each of which has acknowledged one 3 MiB message.
pub async fn used_consumers(t: &Fixture, count: usize) -> Vec<Consumer> {
    let (client, amqp) = (patient_client(&t.gateway, "consumers"), t.vhost.amqp().await);
    let queues = numbers(0..count);
    for queue in &queues {
        amqp.declare(queue, QueueType::Classic).await;
        amqp.bind("amq.fanout", "", queue).await;
    }
    amqp.publish_with("amq.fanout", "", vec![0_u8; 3 * MIB], Default::default()).await;

    let mut consumers = Vec::new();
    for queue in &queues {
        let mut consumer = client.consume(from_queue(queue)).await;
        let delivery = consumer.next().await;
        assert_eq!(body(&delivery).len(), 3 * MIB);
        client.ack([&delivery]).await.unwrap();
        consumers.push(consumer);
    }
    consumers
}

/// Streams that send 32 KiB messages to the exchange `stuck`, until they are all held back.
pub async fn stalled_streams(t: &Fixture, count: usize) -> Vec<Results> {
    const OFFERED_BY_EACH: usize = 64;
    let (client, sent) = (patient_client(&t.gateway, "stalled"), Arc::new(AtomicUsize::new(0)));
    let request =
        PublishStreamRequest { requests: vec![to_exchange("stuck", "", vec![0_u8; 32 << 10])] };
    let openings = (0..count).map(|_| {
        let (mut service, sent) = (client.publisher(), sent.clone());
        let requests = stream::repeat(request.clone()).take(OFFERED_BY_EACH).map(move |request| {
            sent.fetch_add(1, Relaxed);
            request
        });
        async move { service.publish_stream(requests).await.unwrap().into_inner() }
    });
    let streams = within(PATIENCE, "the streams to open", join_all(openings)).await;

    eventually("the streams to be held back", async || {
        let before = sent.load(Relaxed);
        sleep(secs(1)).await;
        sent.load(Relaxed) == before
    })
    .await;
    let sent = sent.load(Relaxed);
    assert!((count..count * OFFERED_BY_EACH).contains(&sent), "{sent} messages were sent");
    streams
}

/// Batches of 12 MiB, each of which waits for five bytes that it sent to the exchange `stuck`.
pub async fn unfinished_batches(t: &Fixture, count: usize) -> Vec<AbortOnDropHandle<()>> {
    let (client, amqp) = (patient_client(&t.gateway, "batches"), t.vhost.amqp().await);
    amqp.declare("passed", QueueType::Classic).await;
    amqp.bind("amq.direct", "passed", "passed").await;
    let mut requests = vec![discarded(MIB); 12];
    requests.push(to_exchange("stuck", "", "small"));
    // An exchange keeps the order, so this one arrives once the large ones are through.
    requests.push(to_exchange("amq.direct", "passed", ""));

    let mut batches = Vec::new();
    for number in 1..=count {
        batches.push(start_batch(&client, requests.clone()));
        amqp.wait_for_ready("passed", number).await;
    }
    batches
}

/// A consumer that reads nothing, and whose whole prefetch of 1 MiB messages has left the broker.
pub async fn unread_consumer(t: &Fixture, count: usize) -> Consumer {
    /// More than a source may keep in memory.
    const UNSPILLED: usize = 64;
    let (client, amqp) = (patient_client(&t.gateway, "unread"), t.vhost.amqp().await);
    amqp.declare("unread", QueueType::Classic).await;
    let large = vec![0_u8; MIB];
    let publish = |_| amqp.publish_with("", "unread", &large, Default::default());
    stream::iter(0..count).for_each_concurrent(8, publish).await;

    let consumer = client.consume(from_queue_with("unread", prefetch(count as u32))).await;
    let spilled = async || t.gateway.metric("spilled_bytes").await as usize / MIB;
    // The wait lasts for as long as the spill keeps growing.
    loop {
        let before = spilled().await;
        if before + UNSPILLED >= count {
            break;
        }
        sleep(millis(200)).await;
        eventually("more to spill", async || spilled().await > before).await;
    }
    amqp.wait_for_ready("unread", 0).await;
    consumer
}

/// Runs `work` while another identity publishes as fast as it can, and must see no error.
pub async fn on_busy_gateway<T>(t: &Fixture, work: impl Future<Output = T>) -> T {
    let client = t.gateway.client_as("busy");
    let publishing = async {
        loop {
            publish_all(&client, vec![discarded(1024); 100]).await;
        }
    };
    tokio::select! {
        output = work => output,
        () = publishing => unreachable!(),
    }
}
