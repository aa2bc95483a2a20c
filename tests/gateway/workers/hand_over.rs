//! A single active consumer's turn passes on in order, and only once it holds nothing.

use rabbitgate::pb::{consume_stream_request::Command, *};
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{KINDS, drain};
use crate::{
    sources::{QUIET, queue_source, remove_source},
    support::*,
};

const JOBS: usize = 6;
const HELD: usize = 3;

async fn with_ordered_jobs(kind: QueueType) -> Fixture {
    let t = Fixture::new().await;
    let spec = QueueSpec { single_active_consumer: true, ..queue_spec("jobs", kind) };
    t.client.declare_queue(spec).await.unwrap();
    t.amqp.fill("jobs", JOBS).await;
    t
}

fn holding_half() -> ConsumeRequest {
    from_queue_with("jobs", prefetch(HELD as u32))
}

/// Does the held jobs one by one, since each ack makes room for the queue to send another.
async fn assert_the_standby_waits(client: &Client, held: &[Delivery], mut standby: Consumer) {
    assert_eq!(bodies(held), numbers(0..HELD));
    for job in held {
        standby.assert_idle(QUIET).await;
        client.ack([job]).await.unwrap();
    }
    let rest = standby.take(JOBS - HELD).await;
    assert_eq!(bodies(&rest), numbers(HELD..JOBS));
}

#[tokio::test]
async fn the_standby_gets_every_job_in_order_when_the_active_consumer_dies() {
    for kind in KINDS {
        let t = with_ordered_jobs(kind).await;
        let mut active = t.client.consume(holding_half()).await;
        active.take(HELD).await;
        let mut standby = t.client.consume(from_queue("jobs")).await;

        drop(active);

        let jobs = standby.take(JOBS).await;
        assert_eq!(bodies(&jobs), numbers(0..JOBS), "{kind:?}");
    }
}

#[tokio::test]
async fn the_standby_waits_for_a_consumer_that_drains() {
    for kind in KINDS {
        let t = with_ordered_jobs(kind).await;
        let mut active = t.client.consume(holding_half()).await;
        let held = active.take(HELD).await;
        let standby = t.client.consume(from_queue("jobs")).await;

        drain(&t.client, &mut active).await;

        assert_the_standby_waits(&t.client, &held, standby).await;
        active.end().await.unwrap();
    }
}

#[tokio::test]
async fn the_standby_waits_for_a_source_that_is_removed() {
    for kind in KINDS {
        let t = with_ordered_jobs(kind).await;
        let sources = vec![queue_source("jobs")];
        let request = ConsumeRequest { source: None, sources, ..holding_half() };
        let mut active = t.client.consume(request).await;
        let held = active.take(HELD).await;
        let standby = t.client.consume(from_queue("jobs")).await;

        remove_source(&t.client, &active, "jobs").await.unwrap();

        assert_the_standby_waits(&t.client, &held, standby).await;
    }
}

#[tokio::test]
async fn the_standby_waits_for_a_stream_that_is_half_closed() {
    for kind in KINDS {
        let t = with_ordered_jobs(kind).await;
        let (commands, queued) = unbounded_channel();
        let start = ConsumeStreamRequest { command: Some(Command::Start(holding_half())) };
        commands.send(start).unwrap();
        let opened = t.client.consumer().consume_stream(UnboundedReceiverStream::new(queued)).await;
        let mut active = opened.unwrap().into_inner();
        let mut held = Vec::new();
        while held.len() < HELD {
            let response = within(PATIENCE, "a delivery", active.message()).await;
            held.extend(response.unwrap().unwrap().deliveries);
        }
        let standby = t.client.consume(from_queue("jobs")).await;

        drop(commands);
        let response = within(PATIENCE, "DRAINING", active.message()).await.unwrap().unwrap();
        assert_eq!(response.notice.unwrap().kind(), NoticeKind::Draining);

        assert_the_standby_waits(&t.client, &held, standby).await;
    }
}

#[tokio::test]
async fn the_standby_waits_for_a_consumer_whose_gateway_shuts_down() {
    for kind in KINDS {
        let t = with_ordered_jobs(kind).await;
        let other = Gateway::on(&t.vhost.url()).start().await;
        let mut active = t.client.consume(holding_half()).await;
        let held = active.take(HELD).await;
        let elsewhere = other.client();
        let standby = elsewhere.consume(from_queue("jobs")).await;

        t.gateway.process.signal("TERM");
        active.notice(NoticeKind::Draining).await;

        assert_the_standby_waits(&t.client, &held, standby).await;
        assert_fails(active.end().await, Reason::ShuttingDown, "");
    }
}
