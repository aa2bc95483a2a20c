use std::{convert::Infallible, sync::Arc};

use axum::body::{Body, to_bytes};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rabbitgate::pb::{field_value::Kind, *};
use tokio::net::TcpListener;
use tonic::Request;

use crate::support::*;

const TRACE_ID: u128 = 0x4bf9_2f35_77b3_4da6_a3ce_929d_0e0e_4736;
const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
const STATE: &str = "vendor=call";

fn traced<T>(message: T, parent: &str) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("traceparent", parent.parse().unwrap());
    request.metadata_mut().insert("tracestate", STATE.parse().unwrap());
    request
}

async fn with_consumer(t: &Fixture) -> Consumer {
    t.client.declare("jobs", QueueType::Classic).await;
    t.client.consume(from_queue("jobs")).await
}

/// The traceparent and tracestate of the next delivery.
async fn next_context(consumer: &mut Consumer) -> [Option<Kind>; 2] {
    let mut headers = consumer.next().await.message.unwrap().headers;
    ["traceparent", "tracestate"].map(|name| headers.remove(name).and_then(|value| value.kind))
}

#[tokio::test]
async fn trace_context_reaches_the_consumer_through_every_publish_call() {
    let t = Fixture::new().await;
    let mut consumer = with_consumer(&t).await;
    let requests = vec![to_queue("jobs", "x")];

    t.client.publish(traced(requests[0].clone(), PARENT)).await.unwrap();
    let batch = PublishBatchRequest { requests: requests.clone(), return_partial_success: false };
    t.client.publisher().publish_batch(traced(batch, PARENT)).await.unwrap();
    let stream = tokio_stream::once(PublishStreamRequest { requests });
    let mut results =
        t.client.publisher().publish_stream(traced(stream, PARENT)).await.unwrap().into_inner();
    results.message().await.unwrap();

    for _ in 0..3 {
        assert_eq!(next_context(&mut consumer).await, [Some(string(PARENT)), Some(string(STATE))]);
    }
}

#[tokio::test]
async fn a_message_keeps_its_own_trace_context() {
    let t = Fixture::new().await;
    let mut consumer = with_consumer(&t).await;
    let own = string("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let request = with_header(to_queue("jobs", "x"), "traceparent", own.clone());
    t.client.publish(traced(request, PARENT)).await.unwrap();
    assert_eq!(next_context(&mut consumer).await, [Some(own), None]);
}

#[tokio::test]
async fn a_missing_or_malformed_trace_context_adds_no_header() {
    let t = Fixture::new().await;
    let mut consumer = with_consumer(&t).await;
    for request in [Request::new(to_queue("jobs", "x")), traced(to_queue("jobs", "x"), "nonsense")]
    {
        t.client.publish(request).await.unwrap();
        assert_eq!(next_context(&mut consumer).await, [None, None]);
    }
}

/// Keeps the bytes of every OTLP trace export that it is sent.
async fn collect(listener: TcpListener, exports: Arc<Mutex<Vec<u8>>>) {
    while let Ok((socket, _)) = listener.accept().await {
        let exports = exports.clone();
        let service = service_fn(move |request| record(request, exports.clone()));
        let connection = http2::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(connection);
    }
}

async fn record(
    request: http::Request<Incoming>,
    exports: Arc<Mutex<Vec<u8>>>,
) -> Result<http::Response<String>, Infallible> {
    assert_eq!(request.uri().path(), "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
    let export = to_bytes(Body::new(request.into_body()), usize::MAX).await.unwrap();
    exports.lock().extend_from_slice(&export);
    let response = http::Response::builder()
        .header("content-type", "application/grpc")
        .header("grpc-status", "0");
    Ok(response.body(String::new()).unwrap())
}

#[tokio::test]
async fn a_collector_gets_the_span_that_the_message_names_as_its_parent() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = format!(
        "tracing = {{ otlp_endpoint = 'http://{}', service_name = 'front-door' }}",
        listener.local_addr().unwrap()
    );
    let exports = Arc::new(Mutex::new(Vec::new()));
    tokio::spawn(collect(listener, exports.clone()));
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url()).settings(&settings).env("OTEL_BSP_SCHEDULE_DELAY", "50");
    let t = Fixture::of(launch.start().await, vhost).await;

    let mut consumer = with_consumer(&t).await;
    t.client.publish(traced(to_queue("jobs", "x"), PARENT)).await.unwrap();
    let [Some(Kind::StringValue(parent)), _] = next_context(&mut consumer).await else {
        panic!("the message has no traceparent");
    };
    assert!(parent.starts_with(&format!("00-{TRACE_ID:032x}-")), "{parent}");
    assert_ne!(parent, PARENT);

    let span_id = u64::from_str_radix(parent.split('-').nth(2).unwrap(), 16).unwrap();
    let exported = |id: &[u8]| exports.lock().windows(id.len()).any(|bytes| bytes == id);
    eventually("the span", async || {
        exported(&TRACE_ID.to_be_bytes()) && exported(&span_id.to_be_bytes())
    })
    .await;
    assert!(exported(b"front-door"));
}
