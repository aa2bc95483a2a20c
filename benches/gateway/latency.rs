//! From publisher to consumer at a fixed rate. Each latency counts from the time that the message
//! was due to be sent, so a stall is charged to every message that it holds up.

use std::{
    thread,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use hdrhistogram::Histogram;
use rabbitgate::pb::PublishStreamRequest;
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    arrivals::Arrivals,
    consume,
    messages::Messages,
    meter::Sample,
    publish::assert_published,
    rig::Rig,
    support::millis,
    workload::{Intake, Side},
};

const INTERVAL: Duration = Duration::from_micros(200);
/// For the consumer to attach.
const HEAD_START: Duration = millis(50);

pub async fn run(rig: &Rig, side: Side, messages: &Messages, intake: Intake) -> Sample {
    let first = Instant::now() + HEAD_START;
    let arrivals = Arrivals::new(messages);
    let publishing = publish(rig, side, messages, pace(first, messages.count));
    let receiving = consume::receive(rig, side, messages, intake, &arrivals);
    let ((), sample) = tokio::join!(publishing, receiving);

    let mut latencies = Histogram::<u64>::new(3).unwrap();
    for (number, arrived) in arrivals.times().enumerate() {
        latencies.record((arrived - due(first, number)).as_micros() as u64).unwrap();
    }
    let latency_us = Some([0.5, 0.99].map(|quantile| latencies.value_at_quantile(quantile) as f64));
    Sample { latency_us, elapsed: sample.elapsed.saturating_sub(HEAD_START), ..sample }
}

fn due(first: Instant, number: usize) -> Instant {
    first + INTERVAL * number as u32
}

/// Yields each number when it is due. It takes a thread, as tokio's timers count milliseconds.
fn pace(first: Instant, count: usize) -> UnboundedReceiverStream<usize> {
    let (sender, numbers) = unbounded_channel();
    thread::spawn(move || {
        for number in 0..count {
            thread::sleep(due(first, number).saturating_duration_since(Instant::now()));
            if sender.send(number).is_err() {
                return;
            }
        }
    });
    UnboundedReceiverStream::new(numbers)
}

async fn publish(
    rig: &Rig,
    side: Side,
    messages: &Messages,
    numbers: UnboundedReceiverStream<usize>,
) {
    if side == Side::Direct {
        // On a connection apart from the consumer's, as in the gateway.
        let send = |number| messages.send(&rig.admin.channel, number);
        numbers.for_each_concurrent(None, send).await;
        return;
    }
    let messages = messages.clone();
    let requests = numbers.ready_chunks(rig.workload.batch()).map(move |numbers: Vec<usize>| {
        PublishStreamRequest { requests: messages.requests(numbers) }
    });
    let mut publisher = rig.grpc[0].publisher();
    let mut responses = publisher.publish_stream(requests).await.unwrap().into_inner();
    while let Some(response) = responses.message().await.unwrap() {
        assert_published(response.results);
    }
}
