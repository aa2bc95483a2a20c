//! ConsumeStream: deliveries and settlements on one call.

use rabbitgate::pb::{consume_stream_request::Command, *};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};
use tonic::{Status, Streaming};

use super::{ack_deadline, with_jobs};
use crate::support::*;

#[derive(Debug)]
struct Responses(Streaming<ConsumeStreamResponse>);

impl Responses {
    /// The next response that `wanted` accepts. Those before it must report no failure.
    async fn find(&mut self, wanted: fn(&ConsumeStreamResponse) -> bool) -> ConsumeStreamResponse {
        loop {
            let response = within(PATIENCE, "a response", self.0.message()).await;
            let response = response.unwrap().expect("the stream ended");
            if wanted(&response) {
                return response;
            }
            assert_eq!(response.failures, []);
        }
    }

    async fn deliveries(&mut self) -> Vec<Delivery> {
        self.find(|response| !response.deliveries.is_empty()).await.deliveries
    }

    async fn end(mut self) -> Result<(), Status> {
        while let Some(response) = within(PATIENCE, "the end", self.0.message()).await? {
            assert_eq!((response.deliveries, response.failures), (vec![], vec![]));
        }
        Ok(())
    }
}

/// Sends the first command, and waits for READY.
async fn open(
    client: &Client,
    first: Command,
) -> Result<(UnboundedSender<Command>, Responses), Status> {
    let (commands, queued) = unbounded_channel();
    commands.send(first).unwrap();
    let requests = UnboundedReceiverStream::new(queued)
        .map(|command| ConsumeStreamRequest { command: Some(command) });
    let mut stream = client.consumer().consume_stream(requests).await?.into_inner();
    let first = within(PATIENCE, "READY", stream.message()).await?.unwrap();
    assert_eq!(first.notice.unwrap().kind(), NoticeKind::Ready);
    Ok((commands, Responses(stream)))
}

fn start(options: ConsumeOptions) -> Command {
    Command::Start(from_queue_with("jobs", options))
}

fn ack(ack_ids: Vec<String>) -> Command {
    Command::Ack(AckRequest { ack_ids, ..Default::default() })
}

#[tokio::test]
async fn a_worker_settles_on_the_stream_and_drains_it() {
    let t = with_jobs(500).await;
    let (commands, mut responses) = open(&t.client, start(prefetch(10))).await.unwrap();

    let mut seen = Vec::new();
    while seen.len() < 500 {
        let deliveries = responses.deliveries().await;
        commands.send(ack(ack_ids(&deliveries))).unwrap();
        seen.extend(deliveries);
    }
    commands.send(Command::Drain(DrainRequest::default())).unwrap();

    responses.end().await.unwrap();
    assert_eq!(bodies(&seen), numbers(0..500));
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn nacks_and_extensions_work_on_the_stream() {
    let t = with_jobs(1).await;
    let (commands, mut responses) = open(&t.client, start(ack_deadline(secs(600)))).await.unwrap();

    let (held, action) = (ack_ids(&responses.deliveries().await), NackAction::Retry.into());
    let (delay, deadline) = (proto_duration(millis(10)), proto_duration(millis(10)));
    let retry = NackRequest { ack_ids: held, action, delay, ..Default::default() };
    commands.send(Command::Nack(retry)).unwrap();
    let retried = responses.deliveries().await;
    assert_eq!(retried[0].attempt, 2);

    let soon = ExtendDeadlineRequest { ack_ids: ack_ids(&retried), deadline, ..Default::default() };
    commands.send(Command::Extend(soon)).unwrap();
    assert!(responses.deliveries().await[0].redelivered);
}

#[tokio::test]
async fn a_failed_settlement_is_reported_and_the_stream_lives() {
    let t = with_jobs(1).await;
    let (commands, mut responses) = open(&t.client, start(prefetch(1))).await.unwrap();
    let held = responses.deliveries().await.remove(0);

    commands.send(ack(vec!["nonsense".into(), held.ack_id])).unwrap();

    let failures = responses.find(|response| !response.failures.is_empty()).await.failures;
    assert_eq!((failures.len(), failures[0].ack_id.as_str()), (1, "nonsense"));
    assert_eq!(failures[0].failure.as_ref().unwrap().reason(), Reason::InvalidRequest);
    t.amqp.publish("jobs", "next").await;
    assert_eq!(bodies(&responses.deliveries().await), ["next"]);
}

#[tokio::test]
async fn a_half_close_keeps_the_last_ack_and_ends_the_stream() {
    let t = with_jobs(1).await;
    let (commands, mut responses) = open(&t.client, start(prefetch(1))).await.unwrap();

    commands.send(ack(ack_ids(&responses.deliveries().await))).unwrap();
    drop(commands);

    responses.end().await.unwrap();
    t.gateway.wait_for_metric("consumers", 0.0).await;
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn a_cancelled_stream_requeues_what_it_held() {
    let t = with_jobs(1).await;
    let (commands, mut responses) = open(&t.client, start(prefetch(1))).await.unwrap();
    responses.deliveries().await;

    drop((responses, commands));

    t.amqp.wait_for_ready("jobs", 1).await;
}

#[tokio::test]
async fn start_comes_first_and_only_once() {
    let t = with_jobs(0).await;

    assert_fails(open(&t.client, ack(vec![])).await, Reason::InvalidRequest, "start");

    let (commands, responses) = open(&t.client, start(prefetch(1))).await.unwrap();
    commands.send(start(prefetch(1))).unwrap();
    assert_fails(responses.end().await, Reason::InvalidRequest, "start");
}
