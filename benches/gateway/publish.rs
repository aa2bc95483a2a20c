//! Publishing, timed until the broker has every message.

use std::{collections::VecDeque, ops::Range};

use futures_util::{FutureExt, future::join_all};
use lapin::Channel;
use rabbitgate::pb::{PublishBatchRequest, PublishResult, PublishStreamRequest, QueueType};
use serde_json::json;
use tokio::{sync::mpsc::unbounded_channel, time::sleep};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    consume,
    messages::{Messages, id},
    meter::Sample,
    rig::Rig,
    support::{Client, eventually, millis, verdict},
    workload::{Baseline, Door, Feature, Side},
};

pub async fn run(rig: &Rig, side: Side, messages: &Messages, door: Door) -> Sample {
    let start = rig.meter.start();
    match (side, door) {
        (Side::Direct, _) if rig.workload.baseline == Baseline::Http => http(rig, messages).await,
        (Side::Direct, _) => direct(rig, messages).await,
        (Side::Gateway, Door::Unary) => unary(rig, messages).await,
        (Side::Gateway, Door::Batch) => batches(rig, messages).await,
        (Side::Gateway, Door::Stream) => stream(rig, messages).await,
    }
    // These are answered before the queue has the message.
    if matches!(rig.workload.feature(), Feature::Stored | Feature::Buffered | Feature::Delayed) {
        while rig.ready(messages).await < messages.count {
            sleep(millis(1)).await;
        }
    }
    let sample = rig.meter.since(start);
    assert_queued(rig, messages).await;
    sample
}

pub async fn assert_queued(rig: &Rig, messages: &Messages) {
    if rig.workload.queue_type == QueueType::Stream {
        // The broker's count of a stream lags by seconds.
        consume::read_back(rig, messages).await;
    } else {
        let what = format!("exactly {} messages in the queue", messages.count);
        eventually(&what, async || rig.ready(messages).await == messages.count).await;
    }
}

/// Gives a consumer its backlog.
pub async fn fill(rig: &Rig, messages: &Messages) {
    let window = if rig.workload.size <= 4096 { 1000 } else { rig.workload.window };
    pipeline(&rig.admin.channel, messages, window, 0..messages.count).await;
}

async fn direct(rig: &Rig, messages: &Messages) {
    let clients = rig.direct.iter().enumerate().map(|(client, channel)| {
        let numbers = messages.share(client, rig.direct.len(), 1).flatten();
        pipeline(channel, messages, rig.workload.window, numbers)
    });
    join_all(clients).await;
}

/// Polls each publish once, which sends it, and then waits only for the oldest. So the messages keep
/// their order, and lapin's thread wakes this one for few of them.
async fn pipeline(
    channel: &Channel,
    messages: &Messages,
    window: usize,
    numbers: impl Iterator<Item = usize>,
) {
    let mut unconfirmed = VecDeque::with_capacity(window);
    for number in numbers {
        let mut publish = Box::pin(messages.send(channel, number));
        if publish.as_mut().now_or_never().is_none() {
            unconfirmed.push_back(publish);
        }
        if unconfirmed.len() == window {
            unconfirmed.pop_front().unwrap().await;
        }
    }
    for publish in unconfirmed {
        publish.await;
    }
}

/// One caller for each batch that the clients' windows hold, with its share of the messages.
fn callers(rig: &Rig, messages: &Messages, batch: usize) -> Vec<(Client, Vec<Range<usize>>)> {
    let callers = rig.grpc.len() * rig.workload.window / batch;
    let shares =
        (0..callers).map(|caller| messages.share(caller, callers, batch).collect::<Vec<_>>());
    rig.grpc.iter().cloned().cycle().zip(shares).collect()
}

async fn unary(rig: &Rig, messages: &Messages) {
    let calling = callers(rig, messages, 1).into_iter().map(|(client, share)| async move {
        let mut publisher = client.publisher();
        for number in share.into_iter().flatten() {
            publisher.publish(messages.request(number)).await.unwrap();
        }
    });
    join_all(calling).await;
}

async fn batches(rig: &Rig, messages: &Messages) {
    let callers = callers(rig, messages, rig.workload.batch());
    let calling = callers.into_iter().map(|(client, share)| async move {
        let mut publisher = client.publisher();
        for numbers in share {
            let requests = messages.requests(numbers);
            let batch = PublishBatchRequest { requests, return_partial_success: false };
            publisher.publish_batch(batch).await.unwrap();
        }
    });
    join_all(calling).await;
}

async fn stream(rig: &Rig, messages: &Messages) {
    let batch = rig.workload.batch();
    let mut unsent = messages.share(0, 1, batch);
    let (requests, outgoing) = unbounded_channel();
    let mut send_batch = || {
        if let Some(numbers) = unsent.next() {
            requests.send(PublishStreamRequest { requests: messages.requests(numbers) }).unwrap();
        }
    };
    for _ in 0..rig.workload.window / batch {
        send_batch();
    }
    let mut publisher = rig.grpc[0].publisher();
    let call = publisher.publish_stream(UnboundedReceiverStream::new(outgoing));
    let mut responses = call.await.unwrap().into_inner();
    for _ in 0..messages.count.div_ceil(batch) {
        let response = responses.message().await.unwrap().expect("a response to each request");
        assert_published(response.results);
        send_batch();
    }
}

pub fn assert_published(results: Vec<PublishResult>) {
    for result in results {
        assert!(!verdict(result).unwrap().duplicate);
    }
}

async fn http(rig: &Rig, messages: &Messages) {
    // The harness's client keeps no connections, which would be unfair here.
    let client = &reqwest::Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
    let (callers, payload) = (rig.workload.window, str::from_utf8(&messages.body).unwrap());
    let calling = (0..callers).map(|caller| async move {
        for number in messages.share(caller, callers, 1).flatten() {
            let message = json!({
                "routing_key": messages.queue(),
                "properties": { "delivery_mode": 2, "message_id": id(number) },
                "payload": payload,
                "payload_encoding": "string",
            });
            let request = client
                .post(&rig.http_publish_url)
                .basic_auth("guest", Some("guest"))
                .header("content-type", "application/json")
                .body(message.to_string());
            let answer = request.send().await.unwrap().text().await.unwrap();
            assert_eq!(answer, r#"{"routed":true}"#);
        }
    });
    join_all(calling).await;
}
