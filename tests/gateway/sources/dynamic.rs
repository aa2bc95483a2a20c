//! Sources that come and go on a live stream.

use rabbitgate::pb::*;

use super::{
    QUIET, add_source, body_form, exchange, key, no_source, queue_source, remove_all_sources,
    remove_source, source_keys, temporary_queues, text, with_jobs,
};
use crate::support::*;

/// A stream to which the queue `jobs` has been added.
async fn on_jobs(t: &Fixture) -> Consumer {
    let mut consumer = t.client.consume(no_source()).await;
    add_source(&t.client, &consumer, queue_source("jobs")).await.unwrap();
    assert_eq!(consumer.notice(NoticeKind::SourceAdded).await.source, key("jobs", true));
    consumer
}

#[tokio::test]
async fn a_stream_starts_without_a_source_only_if_it_says_so() {
    let t = Fixture::new().await;

    let unsaid = t.client.try_consume(ConsumeRequest::default()).await;

    assert_fails(unsaid, Reason::InvalidRequest, "start_empty");
    let consumer = t.client.consume(no_source()).await;
    assert_eq!(source_keys(&t.client, &consumer).await, ["", ""]);
}

#[tokio::test]
async fn sources_take_the_streams_options_unless_they_set_their_own() {
    let t = with_jobs(0).await;
    t.amqp.declare("modern", QueueType::Classic).await;
    let charset = |name: &str| Some(ConsumeOptions { charset: Some(name.into()), ..prefetch(0) });
    let modern = Source { options: charset("utf-8"), ..queue_source("modern") };
    let sources = vec![queue_source("jobs"), modern];
    let request = ConsumeRequest { sources, options: charset("latin1"), ..Default::default() };
    let mut consumer = t.client.consume(request).await;

    for (queue, decoded) in [("jobs", "Ã©"), ("modern", "é")] {
        t.amqp.publish(queue, "é").await;
        let delivery = consumer.next().await;
        assert_eq!((body_form(&delivery), delivery.source), (text(decoded), key(queue, true)));
    }
}

#[tokio::test]
async fn a_removed_source_delivers_no_more_but_its_deliveries_can_be_settled() {
    let t = with_jobs(1).await;
    let mut consumer = on_jobs(&t).await;
    let held = consumer.next().await;

    remove_source(&t.client, &consumer, "jobs").await.unwrap();
    t.amqp.publish("jobs", "later").await;
    t.client.ack([&held]).await.unwrap();

    assert_eq!(consumer.notice(NoticeKind::SourceRemoved).await.source, key("jobs", true));
    consumer.assert_idle(QUIET).await;
    t.amqp.wait_for_consumers("jobs", 0).await;
    assert_eq!(t.amqp.ready("jobs").await, 1);
    add_source(&t.client, &consumer, queue_source("jobs")).await.unwrap();
    assert_eq!(body(&consumer.next().await), "later");
}

#[tokio::test]
async fn removing_all_sources_announces_each_and_deletes_only_temporary_queues() {
    let t = with_jobs(0).await;
    let mut consumer = on_jobs(&t).await;
    let origin = Some(source::Origin::Exchange(exchange("amq.topic", &[])));
    add_source(&t.client, &consumer, Source { origin, ..queue_source("news") }).await.unwrap();
    assert_eq!(source_keys(&t.client, &consumer).await, ["", "jobs,news"]);
    temporary_queues(&t.vhost, 1).await;

    assert_eq!(remove_all_sources(&t.client, &consumer).await, ["jobs", "news"]);

    let first = consumer.notice(NoticeKind::SourceRemoved).await.source;
    let announced = [first, consumer.notice(NoticeKind::SourceRemoved).await.source];
    assert!(announced.contains(&key("jobs", true)) && announced.contains(&key("news", true)));
    temporary_queues(&t.vhost, 0).await;
    t.amqp.wait_for_consumers("jobs", 0).await;
    assert_eq!(source_keys(&t.client, &consumer).await, ["", ""]);
}

#[tokio::test]
async fn a_change_that_fails_is_answered_and_leaves_the_stream_as_it_was() {
    let t = with_jobs(0).await;
    let (mut consumer, other) = (on_jobs(&t).await, t.gateway.client_as("other"));

    let twice = add_source(&t.client, &consumer, queue_source("jobs")).await;
    assert_fails(twice, Reason::Conflict, "jobs");
    let missing = add_source(&t.client, &consumer, queue_source("missing")).await;
    assert_fails(missing, Reason::NotFound, "missing");
    assert_fails(remove_source(&t.client, &consumer, "unknown").await, Reason::NotFound, "unknown");
    assert_fails(remove_source(&other, &consumer, "jobs").await, Reason::AccessDenied, "");

    assert_eq!(source_keys(&t.client, &consumer).await, ["", "jobs"]);
    t.amqp.publish("jobs", "one").await;
    assert_eq!(body(&consumer.next().await), "one");
}

#[tokio::test]
async fn one_source_failing_leaves_the_others_running() {
    let t = with_jobs(1).await;
    t.amqp.declare("doomed", QueueType::Classic).await;
    let mut consumer = on_jobs(&t).await;
    add_source(&t.client, &consumer, queue_source("doomed")).await.unwrap();
    let held = consumer.next().await;

    t.amqp.delete("doomed").await;

    let notice = consumer.notice(NoticeKind::SourceFailed).await;
    assert_eq!(notice.source, key("doomed", true));
    assert_eq!(notice.failure.unwrap().reason(), Reason::ConsumerCancelled);
    t.client.ack([&held]).await.unwrap();
    t.amqp.publish("jobs", "more").await;
    assert_eq!(body(&consumer.next().await), "more");
}

#[tokio::test]
async fn dynamic_sources_end_with_their_stream() {
    let t = with_jobs(1).await;
    let mut consumer = on_jobs(&t).await;
    consumer.next().await;

    drop(consumer);

    t.amqp.wait_for_consumers("jobs", 0).await;
    t.amqp.wait_for_ready("jobs", 1).await;
}
