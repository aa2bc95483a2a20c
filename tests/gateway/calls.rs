//! Call: request and reply with an ordinary AMQP responder.

use std::time::Duration;

use futures_util::future::join_all;
use lapin::BasicProperties;
use rabbitgate::pb::{amqp_message::Body, *};
use tonic::Status;

use crate::{profiles::behind_relay, publishers::through, sources::with_jobs, support::*};

async fn call_within(
    client: &Client,
    deadline: Duration,
    request: PublishRequest,
) -> Result<AmqpMessage, Status> {
    let request = with_deadline(CallRequest { request: Some(request) }, deadline);
    Ok(client.publisher().call(request).await?.into_inner().reply.unwrap())
}

async fn call(client: &Client, request: PublishRequest) -> Result<AmqpMessage, Status> {
    call_within(client, PATIENCE, request).await
}

/// Answers as the RabbitMQ tutorials do, with the request's body after "re: ".
async fn answer(amqp: &Amqp, request: &lapin::message::Delivery) {
    let address = request.properties.reply_to().as_ref().unwrap();
    let properties = BasicProperties::default()
        .with_correlation_id(request.properties.correlation_id().clone().unwrap())
        .with_headers(amqp_table([("status", amqp_string("done"))]));
    let body = [&b"re: "[..], &request.data[..]].concat();
    amqp.publish_with("", address.as_str(), body, properties).await;
}

fn answer_to(request: &str) -> Option<Body> {
    Some(Body::Data(format!("re: {request}").into()))
}

/// Makes a call that ends in the queue `jobs`, and answers it.
async fn answered(t: &Fixture, request: PublishRequest) -> AmqpMessage {
    let respond = async { answer(&t.amqp, &t.amqp.get("jobs").await).await };
    tokio::join!(call(&t.client, request), respond).0.unwrap()
}

#[tokio::test]
async fn a_call_returns_the_responders_reply_with_or_without_a_named_publisher() {
    let t = Fixture::with("publishers.asking.routing_key = 'jobs'").await;
    t.amqp.declare("jobs", QueueType::Quorum).await;

    for request in [to_queue("jobs", "ping"), through("asking", "ping")] {
        let reply = answered(&t, request).await;

        assert_eq!(reply.body, answer_to("ping"));
        assert_eq!(reply.headers, fields([("status", string("done"))]));
    }
}

#[tokio::test]
async fn many_calls_at_once_each_get_their_own_reply_in_any_order() {
    let t = with_jobs(0).await;
    let questions = numbers(0..200);
    let calls = questions.iter().map(|question| call(&t.client, to_queue("jobs", question)));
    let respond = async {
        t.amqp.wait_for_ready("jobs", questions.len()).await;
        for request in t.amqp.drain("jobs").await.iter().rev() {
            answer(&t.amqp, request).await;
        }
    };

    let (replies, ()) = tokio::join!(join_all(calls), respond);

    for (question, reply) in questions.iter().zip(replies) {
        assert_eq!(reply.unwrap().body, answer_to(question));
    }
}

#[tokio::test]
async fn an_unanswered_call_ends_with_no_reply_and_the_late_reply_is_discarded() {
    let t = with_jobs(0).await;
    answered(&t, to_queue("jobs", "opens the channel")).await;

    let hurried = call_within(&t.client, secs(1), to_queue("jobs", "slow"));
    let (unanswered, slow) = tokio::join!(hurried, t.amqp.get("jobs"));
    assert_fails(unanswered, Reason::NoReply, "");

    let respond_to_both = async {
        for request in [slow, t.amqp.get("jobs").await] {
            answer(&t.amqp, &request).await;
        }
    };
    let (reply, ()) = tokio::join!(call(&t.client, to_queue("jobs", "next")), respond_to_both);
    assert_eq!(reply.unwrap().body, answer_to("next"));
}

#[tokio::test]
async fn a_request_that_goes_nowhere_fails_with_its_reason_and_disturbs_no_other_call() {
    let t = with_jobs(0).await;
    let fail_then_respond = async {
        let waiting = t.amqp.get("jobs").await;
        let unroutable = call(&t.client, to_queue("nowhere", "ping")).await;
        assert_fails(unroutable, Reason::Unroutable, "nowhere");
        let missing = call(&t.client, to_exchange("missing", "key", "ping")).await;
        assert_fails(missing, Reason::NotFound, "missing");
        answer(&t.amqp, &waiting).await;
    };

    let (reply, ()) = tokio::join!(call(&t.client, to_queue("jobs", "ping")), fail_then_respond);

    assert_eq!(reply.unwrap().body, answer_to("ping"));
}

#[tokio::test]
async fn a_responder_behind_the_gateway_needs_no_rule_to_reply() {
    let rules = "clients = [
        { identity = 'spiffe://test/client', write = ['jobs'] },
        { identity = 'spiffe://test/responder', read = ['jobs'] },
    ]";
    let t = Fixture::with(rules).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let responder = t.gateway.client_as("responder");
    let respond = async {
        let mut consumer = responder.consume(from_queue("jobs")).await;
        let asked = consumer.next().await.message.unwrap().properties.unwrap();
        let reply = to_queue(asked.reply_to(), "re: ping");
        let ours = MessageProperties { correlation_id: asked.correlation_id, ..Default::default() };
        responder.publish(with_properties(reply, ours)).await.unwrap();
    };

    let (reply, ()) = tokio::join!(call(&t.client, to_queue("jobs", "ping")), respond);

    assert_eq!(reply.unwrap().body, answer_to("ping"));
    assert_fails(call(&responder, to_queue("jobs", "ping")).await, Reason::AccessDenied, "jobs");
}

#[tokio::test]
async fn a_lost_connection_ends_waiting_calls_and_later_ones_work() {
    let (t, relay) = behind_relay("").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let cut = async {
        t.amqp.get("jobs").await;
        relay.cut();
    };

    let waiting = within(secs(10), "the call to end", call(&t.client, to_queue("jobs", "lost")));
    let status = tokio::join!(waiting, cut).0.unwrap_err();

    assert!(matches!(reason(&status), Reason::OutcomeUnknown | Reason::NoReply), "{status:?}");
    assert_eq!(answered(&t, to_queue("jobs", "ping")).await.body, answer_to("ping"));
}
