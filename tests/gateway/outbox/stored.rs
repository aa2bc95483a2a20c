//! What OK promises for STORED.

use std::fs::{self, File};

use rabbitgate::pb::*;

use super::{OUTBOX, stored};
use crate::{
    profiles::{begin_outage, behind_relay, on_broker, profile},
    support::*,
};

#[tokio::test]
async fn without_a_data_dir_the_outbox_is_unsupported() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;

    let published = t.client.publish(stored(to_queue("jobs", "one"))).await;
    assert_fails(published, Reason::Unsupported, "data_dir");
    let listed = t.client.outbox().list_parked(ListParkedRequest::default()).await;
    assert_fails(listed, Reason::Unsupported, "data_dir");
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn a_stored_message_outlasts_an_outage_and_a_crash_unchanged() {
    let (mut t, relay) = behind_relay(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Quorum).await;
    begin_outage(&t, &relay).await;

    let properties = MessageProperties { app_id: Some("shop".into()), ..Default::default() };
    let request = with_header(to_queue("jobs", [0, 255]), "region", string("north"));
    let accepted = t.client.publish(stored(with_properties(request, properties))).await.unwrap();
    t.gateway.restart().await;
    t.gateway.wait_for_metric("outbox_messages", 1.0).await;
    t.gateway.wait_for_health("", true).await;

    relay.restore();
    let message = t.amqp.get("jobs").await;
    assert_eq!(message.data, [0, 255]);
    let expected = lapin::BasicProperties::default()
        .with_delivery_mode(2)
        .with_message_id(accepted.message_id.into())
        .with_app_id("shop".into());
    let headers = message.properties.headers().clone().unwrap();
    assert_eq!(headers.inner()["region"], amqp_string("north"));
    assert_eq!(message.properties, expected.with_headers(headers));
    t.gateway.wait_for_metric("outbox_bytes", 0.0).await;
}

#[tokio::test]
async fn the_relay_pipelines_and_removes_only_what_the_broker_confirms() {
    let (t, relay) = behind_relay(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish(stored(to_queue("jobs", "opens the lane"))).await.unwrap();
    t.amqp.get("jobs").await;
    t.gateway.wait_for_metric("outbox_messages", 0.0).await;

    relay.discard(Direction::ToClient);
    for number in numbers(0..5) {
        t.client.publish(stored(to_queue("jobs", number))).await.unwrap();
    }
    t.amqp.wait_for_ready("jobs", 5).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..5));
    t.gateway.wait_for_metric("outbox_messages", 5.0).await;

    relay.cut();
    relay.restore();
    t.gateway.wait_for_metric("outbox_messages", 0.0).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..5));
}

#[tokio::test]
async fn a_broker_that_is_down_holds_up_no_other() {
    let other = Vhost::new().await;
    let (t, relay) = behind_relay(&format!("{OUTBOX}\n{}", profile("other", &other.url()))).await;
    let amqp = other.amqp().await;
    amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(&t, &relay).await;

    t.client.publish(stored(to_queue("jobs", "waits"))).await.unwrap();
    t.client.publish(stored(on_broker("other", to_queue("jobs", "goes")))).await.unwrap();

    assert_eq!(amqp.get("jobs").await.data, b"goes");
    t.gateway.wait_for_metric("outbox_messages", 1.0).await;
}

#[tokio::test]
async fn a_second_gateway_on_the_same_folder_refuses_to_start() {
    let t = Fixture::with(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let log = t.gateway.path("second.log");

    let mut command = rabbitgate_command();
    command.args(["serve", "--config"]).arg(t.gateway.path("rabbitgate.toml"));
    command.env("RABBITGATE_SERVER__LISTEN", "127.0.0.1:0");
    command.env("RABBITGATE_SERVER__ADMIN_LISTEN", "127.0.0.1:0");
    let mut second = Process::spawn(command.stderr(File::create(&log).unwrap()));

    assert!(!second.exit_status().await.success());
    let said = fs::read_to_string(log).unwrap();
    assert!(said.contains(t.gateway.path("data").to_str().unwrap()), "{said}");
    t.client.publish(stored(to_queue("jobs", "one"))).await.unwrap();
    assert_eq!(t.amqp.get("jobs").await.data, b"one");
}
