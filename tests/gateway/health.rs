//! Health on both ports, and reflection.

use prost::Message;
use rabbitgate::pb::*;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::*;

const PUBLISHER: &str = "rabbitgate.v1.PublisherService";
const CONSUMER: &str = "rabbitgate.v1.ConsumerService";
const TOPOLOGY: &str = "rabbitgate.v1.TopologyService";
const NAMES: [&str; 6] = ["liveness", "broker", "", PUBLISHER, CONSUMER, TOPOLOGY];

/// Waits until exactly these names are SERVING, and checks that both ports and the pages agree.
async fn assert_serving(gateway: &Gateway, serving: &[&str]) {
    for name in NAMES {
        gateway.wait_for_health(name, serving.contains(&name)).await;
    }
    for client in [gateway.client(), gateway.admin()] {
        for name in NAMES {
            assert_eq!(client.serving(name).await.unwrap(), serving.contains(&name), "{name:?}");
        }
    }
    assert_eq!(gateway.http("/livez").await.0, 200);
    assert_eq!(gateway.http("/readyz").await.0, if serving.contains(&"") { 200 } else { 503 });
}

async fn reflect(client: &Client, question: MessageRequest) -> MessageResponse {
    let request = ServerReflectionRequest { host: String::new(), message_request: Some(question) };
    let mut reflection = ServerReflectionClient::new(client.channel.clone());
    let call = reflection.server_reflection_info(tokio_stream::once(request)).await;
    call.unwrap().into_inner().message().await.unwrap().unwrap().message_response.unwrap()
}

#[tokio::test]
async fn everything_but_liveness_follows_the_broker() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    relay.refuse();
    let gateway = Gateway::on(&vhost.url_via(relay.port)).start_unready().await;
    assert_serving(&gateway, &["liveness"]).await;

    relay.restore();
    assert_serving(&gateway, &NAMES).await;

    relay.refuse();
    assert_serving(&gateway, &["liveness"]).await;
}

#[tokio::test]
async fn with_an_outbox_it_is_ready_without_the_broker() {
    let launch = Gateway::on(&format!("amqp://guest:guest@127.0.0.1:{}", free_port()));

    let gateway = launch.settings("server.data_dir = 'data'").start_unready().await;

    assert_serving(&gateway, &["liveness", ""]).await;
}

#[tokio::test]
async fn a_draining_gateway_is_alive_and_connected_but_not_ready() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.publish("jobs", "held").await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    consumer.next().await;

    t.gateway.process.signal("TERM");

    assert_serving(&t.gateway, &["liveness", "broker"]).await;
}

#[tokio::test]
async fn an_alarm_takes_out_only_the_publisher_service() {
    let node = Node::start("").await;
    let vhost = node.vhost().await;
    let gateway = Gateway::on(&vhost.url()).start().await;
    let client = gateway.client();
    client.declare("jobs", QueueType::Classic).await;

    node.alarm(true).await;
    // The broker tells only connections that publish.
    eventually("a failed publish", async || client.publish(to_queue("jobs", "x")).await.is_err())
        .await;
    assert_serving(&gateway, &["liveness", "broker", "", CONSUMER, TOPOLOGY]).await;

    node.alarm(false).await;
    assert_serving(&gateway, &NAMES).await;
}

#[tokio::test]
async fn a_watch_reports_each_change() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let gateway = Gateway::on(&vhost.url_via(relay.port)).start().await;
    let request = HealthCheckRequest { service: "broker".into() };
    let mut watch = gateway.client().health().watch(request).await.unwrap().into_inner();
    let mut next =
        async || within(PATIENCE, "a status", watch.message()).await.unwrap().unwrap().status();

    assert_eq!(next().await, ServingStatus::Serving);
    relay.refuse();
    assert_eq!(next().await, ServingStatus::NotServing);
    relay.restore();
    assert_eq!(next().await, ServingStatus::Serving);
}

#[tokio::test]
async fn the_admin_port_serves_health_and_metrics_and_nothing_else() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let admin = t.gateway.admin();

    let refusal = admin.publish(to_queue("jobs", "x")).await.unwrap_err();

    assert_eq!(refusal.code(), Code::Unimplemented);
    assert_eq!(t.amqp.ready("jobs").await, 0);
    assert_eq!(admin.serving("no.such.Service").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(t.gateway.http("/metrics").await.0, 200);
    assert_eq!(t.gateway.http("/config").await.0, 404);
}

#[tokio::test]
async fn reflection_describes_the_contract_to_any_valid_certificate() {
    let t = Fixture::new().await;
    let client = t.gateway.client_with(&t.gateway.pki.issue(&["spiffe://elsewhere/no-rule"]));

    let listed = reflect(&client, MessageRequest::ListServices(String::new())).await;
    let MessageResponse::ListServicesResponse(list) = &listed else { panic!("{listed:?}") };
    for name in [PUBLISHER, CONSUMER, TOPOLOGY, "grpc.health.v1.Health"] {
        assert!(list.service.iter().any(|service| service.name == name), "{name} in {list:?}");
    }

    let found = reflect(&client, MessageRequest::FileContainingSymbol(PUBLISHER.into())).await;
    let MessageResponse::FileDescriptorResponse(files) = &found else { panic!("{found:?}") };
    let file = prost_types::FileDescriptorProto::decode(files.file_descriptor_proto[0].as_slice());
    assert_eq!(file.unwrap().service[0].method[0].name(), "Publish");
}
