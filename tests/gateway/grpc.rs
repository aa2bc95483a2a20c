//! What gRPC's own protocols ask of a server: compression, other content types, and health.

use std::io::Write;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http_body_util::Full;
use prost::Message;
use rabbitgate::pb::{
    health::{
        HealthCheckRequest, HealthListRequest, health_check_response::ServingStatus,
        health_client::HealthClient,
    },
    *,
};
use tokio::time::timeout;
use tonic::{Code, Status, body::Body, codec::CompressionEncoding::Gzip};
use tower::ServiceExt;

use crate::{relayed::broker_behind_relay, support::*};

const PUBLISH: &str = "/rabbitgate.v1.PublisherService/Publish";
const CHECK: &str = "/grpc.health.v1.Health/Check";

async fn with_queue(settings: &str) -> Fixture {
    let t = Fixture::with(settings).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t
}

/// Zeros, which compress to almost nothing.
fn sized(bytes: usize) -> PublishRequest {
    to_queue("jobs", vec![0_u8; bytes])
}

/// Plain HTTP/2, for what a generated client would not send.
async fn send(
    client: &Client,
    request: http::request::Builder,
    content: impl Into<Bytes>,
) -> http::Response<Body> {
    let request = request.body(Body::new(Full::<Bytes>::new(content.into()))).unwrap();
    client.channel.clone().oneshot(request).await.unwrap()
}

fn publish_encoded_as(encoding: &str) -> http::request::Builder {
    let request = http::Request::post(PUBLISH).header("content-type", "application/grpc");
    request.header("grpc-encoding", encoding)
}

#[tokio::test]
async fn a_client_with_gzip_on_can_use_every_service() {
    let t = with_queue("").await;
    let mut publisher = t.client.publisher().send_compressed(Gzip).accept_compressed(Gzip);
    let texts = ["small".to_owned(), "large".repeat(200_000)];
    for text in &texts {
        publisher.publish(to_queue("jobs", text)).await.unwrap();
    }

    let request = GetQueueRequest { name: "jobs".into(), broker: None };
    let found = t.client.topology().send_compressed(Gzip).get_queue(request).await.unwrap();
    assert_eq!(found.into_inner().stats.unwrap().ready_messages, 2);

    let call = t.client.consumer().send_compressed(Gzip).consume(from_queue("jobs")).await;
    let mut consumer = Consumer::ready(call.unwrap().into_inner()).await.unwrap();
    assert_eq!(bodies(&consumer.take(2).await), texts);

    for client in [t.gateway.client(), t.gateway.admin()] {
        let mut service = HealthClient::new(client.channel).send_compressed(Gzip);
        let answer = service.check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(answer.get_ref().status(), ServingStatus::Serving);
    }
}

#[tokio::test]
async fn each_request_of_a_stream_is_inflated() {
    let t = with_queue("").await;
    let requests = ["first", "second"]
        .map(|text| PublishStreamRequest { requests: vec![to_queue("jobs", text)] });
    let mut publisher = t.client.publisher().send_compressed(Gzip);

    let call = publisher.publish_stream(tokio_stream::iter(requests)).await;

    let mut responses = call.unwrap().into_inner();
    while within(PATIENCE, "a response", responses.message()).await.unwrap().is_some() {}
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["first", "second"]);
}

#[tokio::test]
async fn every_size_limit_applies_to_the_inflated_request() {
    let t = with_queue(
        "[limits]
        message_bytes = 1000
        header_bytes = 200
        batch_messages = 5
        request_bytes = '64KiB'",
    )
    .await;
    let mut publisher = t.client.publisher().send_compressed(Gzip);

    for (request, limit) in [
        (sized(1001), "limits.message_bytes"),
        (with_header(sized(1), "note", string(&"x".repeat(201))), "limits.header_bytes"),
        (sized(1 << 20), "limits.request_bytes"),
    ] {
        assert_fails(publisher.publish(request).await, Reason::TooLarge, limit);
    }
    let batch = PublishBatchRequest { requests: vec![sized(1); 6], ..Default::default() };
    assert_fails(publisher.publish_batch(batch).await, Reason::TooLarge, "batch_messages");
    publisher.publish(sized(1000)).await.unwrap();

    assert_eq!(t.amqp.ready("jobs").await, 1);
}

#[tokio::test]
async fn gzip_that_understates_its_size_is_refused() {
    let t = with_queue("").await;
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&sized(1 << 20).encode_to_vec()).unwrap();
    let mut compressed = encoder.finish().unwrap();
    // Its last four bytes are the inflated size.
    compressed.truncate(compressed.len() - 4);
    compressed.extend(100_u32.to_le_bytes());
    let mut frame = vec![1_u8];
    frame.extend(u32::try_from(compressed.len()).unwrap().to_be_bytes());
    frame.extend(compressed);

    let response = send(&t.client, publish_encoded_as("gzip"), frame).await;

    let status = Status::from_header_map(response.headers()).unwrap();
    assert_fails(Err::<(), _>(status), Reason::InvalidRequest, "not valid gzip");
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn another_compression_is_unimplemented_and_the_answer_offers_gzip() {
    let t = Fixture::new().await;

    let response = send(&t.client, publish_encoded_as("snappy"), "").await;

    assert_eq!(Status::from_header_map(response.headers()).unwrap().code(), Code::Unimplemented);
    assert_eq!(response.headers()["grpc-accept-encoding"], "gzip,identity");
}

#[tokio::test]
async fn a_post_that_is_not_grpc_gets_415_and_a_get_405() {
    let t = Fixture::new().await;
    let (client, admin) = (t.gateway.client(), t.gateway.admin());

    for (client, path) in [(&client, PUBLISH), (&client, CHECK), (&admin, CHECK)] {
        for kind in ["application/json", "application/grpc-web", "application/grpc+json"] {
            let request = http::Request::post(path).header("content-type", kind);
            let response = send(client, request, r#"{"routing_key": "jobs"}"#).await;
            assert_eq!(response.status().as_u16(), 415, "{kind} to {path}");
        }
        assert_eq!(send(client, http::Request::post(path), "x").await.status().as_u16(), 415);
        assert_eq!(send(client, http::Request::get(path), "").await.status().as_u16(), 405);
    }
}

/// Asserts that both ports list every name, each with the status that `expected` gives it.
async fn assert_listed(gateway: &Gateway, expected: impl Fn(&str) -> ServingStatus) {
    let names = [
        "",
        "broker",
        "liveness",
        "rabbitgate.v1.ConsumerService",
        "rabbitgate.v1.OutboxService",
        "rabbitgate.v1.PublisherService",
        "rabbitgate.v1.TopologyService",
    ];
    for client in [gateway.client(), gateway.admin()] {
        let response = HealthClient::new(client.channel).list(HealthListRequest {}).await;
        let statuses = response.unwrap().into_inner().statuses;
        let listed: Vec<_> =
            statuses.iter().map(|(name, entry)| (name.as_str(), entry.status())).collect();
        assert_eq!(listed, names.map(|name| (name, expected(name))));
    }
}

#[tokio::test]
async fn health_lists_every_name_with_its_status() {
    let (t, relay) = broker_behind_relay("").await;
    assert_listed(&t.gateway, |_| ServingStatus::Serving).await;

    relay.refuse();
    t.gateway.wait_for_health("broker", false).await;

    assert_listed(&t.gateway, |name| match name {
        "liveness" => ServingStatus::Serving,
        _ => ServingStatus::NotServing,
    })
    .await;
}

#[tokio::test]
async fn a_watch_of_an_unknown_name_says_so_and_stays_open() {
    let t = Fixture::new().await;

    for client in [t.gateway.client(), t.gateway.admin()] {
        let mut service = HealthClient::new(client.channel);
        let request = HealthCheckRequest { service: "no.such.Service".into() };
        let mut watch = service.watch(request).await.unwrap().into_inner();

        let first = within(PATIENCE, "a status", watch.message()).await.unwrap().unwrap();

        assert_eq!(first.status(), ServingStatus::ServiceUnknown);
        let next = timeout(millis(300), watch.message()).await;
        assert!(next.is_err(), "{next:?}");
    }
}
