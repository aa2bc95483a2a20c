//! Each message gets its own true verdict.

use rabbitgate::pb::*;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio_stream::StreamExt;
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::*;

/// Sends every batch without waiting, and returns why each message failed, if it did.
async fn stream(client: &Client, batches: Vec<Vec<PublishRequest>>) -> Vec<Option<Reason>> {
    let sizes: Vec<_> = batches.iter().map(Vec::len).collect();
    let requests = batches.into_iter().map(|requests| PublishStreamRequest { requests });
    let call = client.publisher().publish_stream(tokio_stream::iter(requests)).await;
    let mut responses = call.unwrap().into_inner();
    let mut results = Vec::new();
    for size in sizes {
        let response = within(PATIENCE, "results", responses.next()).await.unwrap().unwrap();
        assert_eq!(response.results.len(), size);
        results.extend(response.results);
    }
    assert!(within(PATIENCE, "the end of the results", responses.next()).await.is_none());
    failures(results.into_iter().map(verdict))
}

fn failures(
    verdicts: impl IntoIterator<Item = Result<PublishResponse, Failure>>,
) -> Vec<Option<Reason>> {
    verdicts.into_iter().map(|verdict| verdict.err().map(|failure| failure.reason())).collect()
}

#[tokio::test]
async fn the_ok_set_of_pipelined_publishes_equals_the_queues_contents() {
    let t = Fixture::new().await;
    t.amqp.declare("kept", QueueType::Classic).await;
    t.amqp.bind("amq.direct", "bound", "kept").await;
    let seed = rand::random();
    let mut random = StdRng::seed_from_u64(seed);
    // So few bodies and ids that neither can tell which publish a return belongs to.
    let plan: Vec<(bool, String, String)> = (0..50_000)
        .map(|_| {
            let (body, id) = (random.random_range(0..20u8), random.random_range(0..5u8));
            (random.random_bool(0.8), body.to_string(), id.to_string())
        })
        .collect();
    let request = |(routable, body, id): &(bool, String, String)| {
        let key = if *routable { "bound" } else { "unbound" };
        let id = MessageProperties { message_id: Some(id.clone()), ..Default::default() };
        with_properties(to_exchange("amq.direct", key, body), id)
    };

    let batches = plan.chunks(37).map(|chunk| chunk.iter().map(request).collect()).collect();
    let outcomes = stream(&t.client, batches).await;

    for (index, ((routable, ..), outcome)) in plan.iter().zip(outcomes).enumerate() {
        let expected = (!routable).then_some(Reason::Unroutable);
        assert_eq!(outcome, expected, "message {index} with seed {seed}");
    }
    let confirmed: Vec<_> = plan.iter().filter(|(routable, ..)| *routable).collect();
    let queued = t.amqp.drain("kept").await;
    assert_eq!(queued.len(), confirmed.len(), "seed {seed}");
    for (message, (_, body, id)) in queued.iter().zip(confirmed) {
        assert_eq!(message.data, body.as_bytes(), "seed {seed}");
        assert_eq!(message.properties.message_id().as_ref().unwrap().as_str(), id, "seed {seed}");
    }
}

#[tokio::test]
async fn concurrent_callers_each_hear_about_their_own_message() {
    let t = Fixture::new().await;
    t.amqp.declare("kept", QueueType::Quorum).await;
    let queue = |number: usize| if number.is_multiple_of(3) { "missing" } else { "kept" };

    let calls = (0..600).map(|number| t.client.publish(to_queue(queue(number), "same")));
    let results = futures_util::future::join_all(calls).await;

    for (number, result) in results.into_iter().enumerate() {
        let expected = (queue(number) == "missing").then_some(Reason::Unroutable);
        assert_eq!(result.err().as_ref().map(reason), expected, "call {number}");
    }
    t.amqp.wait_for_ready("kept", 400).await;
}

#[tokio::test]
async fn a_queue_of_length_ten_takes_ten_and_rejects_the_rest_for_good() {
    let t = Fixture::new().await;
    let overflow = Overflow::RejectPublish.into();
    let spec = queue_spec("short", QueueType::Classic);
    t.client.declare_queue(QueueSpec { max_length: Some(10), overflow, ..spec }).await.unwrap();

    let batch = t.client.publish_batch(numbers(0..20).iter().map(|n| to_queue("short", n))).await;

    assert_eq!(failures(batch), [[None; 10], [Some(Reason::Rejected); 10]].concat());
    assert_eq!(t.amqp.drain_bodies("short").await, numbers(0..10));
    // There is room again, so a hidden resend would arrive.
    t.client.consume(from_queue("short")).await.assert_idle(millis(1200)).await;
}

#[tokio::test]
async fn a_failure_has_its_code_its_trailer_and_error_info() {
    let t = Fixture::new().await;

    let result = t.client.publish(to_queue("nowhere", "x")).await;

    let status = assert_fails(result, Reason::Unroutable, "nowhere");
    assert_eq!(status.code(), Code::FailedPrecondition);
    let info = status.get_details_error_info().unwrap();
    assert_eq!((info.reason.as_str(), info.domain.as_str()), ("UNROUTABLE", "rabbitgate"));
}

#[tokio::test]
async fn an_unroutable_message_succeeds_only_where_that_is_allowed() {
    let t = Fixture::new().await;
    let request = to_exchange("amq.topic", "nobody.listens", "x");

    assert_fails(t.client.publish(request.clone()).await, Reason::Unroutable, "nobody.listens");
    t.client.publish(PublishRequest { allow_unroutable: true, ..request }).await.unwrap();
}

#[tokio::test]
async fn a_missing_exchange_is_not_found_until_it_is_declared() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;

    let result = t.client.publish(to_exchange("later", "", "early")).await;
    assert_eq!(assert_fails(result, Reason::NotFound, "later").code(), Code::NotFound);

    t.client.declare_exchange(exchange_spec("later", "fanout")).await.unwrap();
    t.client.bind(queue_binding("later", "", "jobs")).await.unwrap();
    t.client.publish(to_exchange("later", "", "on time")).await.unwrap();
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["on time"]);
}

#[tokio::test]
async fn a_batch_and_a_stream_go_on_past_a_failed_message() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let requests = vec![
        to_queue("jobs", "first"),
        to_queue("missing", "x"),
        to_exchange("missing", "", "x"),
        to_queue(&"k".repeat(256), "x"),
        to_queue("jobs", "last"),
    ];
    let why = [Reason::Unroutable, Reason::NotFound, Reason::InvalidRequest].map(Some);
    let expected = [None, why[0], why[1], why[2], None];

    assert_eq!(failures(t.client.publish_batch(requests.clone()).await), expected);
    assert_eq!(stream(&t.client, vec![requests]).await, expected);
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["first", "last", "first", "last"]);
}

#[tokio::test]
async fn a_failure_fails_the_whole_batch_call_unless_partial_success_is_asked_for() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let publish = async |queues: [&str; 2]| {
        let requests = queues.map(|queue| to_queue(queue, queue)).into();
        let batch = PublishBatchRequest { requests, return_partial_success: false };
        t.client.publisher().publish_batch(batch).await
    };

    let partial = assert_fails(publish(["gone", "jobs"]).await, Reason::PartialFailure, "1 of 2");
    assert_eq!(partial.code(), Code::Aborted);
    assert_fails(publish(["gone", "gone"]).await, Reason::Unroutable, "gone");
    assert_eq!(publish(["jobs", "jobs"]).await.unwrap().get_ref().results.len(), 2);
    assert_eq!(t.amqp.ready("jobs").await, 3);
}

#[tokio::test]
async fn a_stream_answers_each_request_before_the_next_is_sent() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Quorum).await;
    let (sender, requests) = tokio::sync::mpsc::channel(1);
    let requests = tokio_stream::wrappers::ReceiverStream::new(requests);
    let mut responses = t.client.publisher().publish_stream(requests).await.unwrap().into_inner();

    for number in numbers(0..3) {
        let requests = vec![to_queue("jobs", &number)];
        sender.send(PublishStreamRequest { requests }).await.unwrap();
        let response = within(PATIENCE, "a result", responses.next()).await.unwrap().unwrap();
        assert_eq!(failures(response.results.into_iter().map(verdict)), [None]);
        assert_eq!(t.amqp.get("jobs").await.data, number.as_bytes());
    }
}
