//! What an earlier release stored opens whole. The fixtures are never written again.

use std::{fs, process::Command};

use lapin::{BasicProperties, types::AMQPValue};
use rabbitgate::pb::*;

use super::OUTBOX;
use crate::support::*;

/// Holds "first" and "second" for the queue "jobs", and "parked" for the missing queue "absent".
const OUTBOX_FORMAT_1: &str = "tests/fixtures/outbox-format-1.redb.gz";

#[tokio::test]
async fn an_outbox_of_format_1_is_relayed_and_keeps_its_parked_message() {
    let vhost = Vhost::new().await;
    let amqp = vhost.amqp().await;
    amqp.declare("jobs", QueueType::Classic).await;
    let launch = Gateway::on(&vhost.url())
        .settings(OUTBOX)
        .settings("clients = [{ identity = '*', outbox = true }]");
    let mut gunzip = Command::new("gzip");
    gunzip.args(["-dc", OUTBOX_FORMAT_1]);
    fs::create_dir(launch.path("data")).unwrap();
    launch.write("data/outbox.redb", output_of(gunzip).await.stdout);
    let gateway = launch.start().await;

    amqp.wait_for_ready("jobs", 2).await;
    let relayed = amqp.drain("jobs").await;
    assert_eq!([&relayed[0].data[..], &relayed[1].data], [&b"first"[..], b"second"]);
    assert_eq!(
        relayed[0].properties.headers(),
        &Some(amqp_table([("tenant", amqp_string("north"))]))
    );

    let mut outbox = gateway.client().outbox();
    let parked =
        outbox.list_parked(ListParkedRequest::default()).await.unwrap().into_inner().parked;
    assert_eq!(
        (parked.len(), parked[0].failure.as_ref().unwrap().reason()),
        (1, Reason::Unroutable)
    );
    amqp.declare("absent", QueueType::Classic).await;
    outbox.retry_parked(RetryParkedRequest { id: parked[0].id, delayed: None }).await.unwrap();
    assert_eq!(amqp.get("absent").await.data, b"parked");
}

#[tokio::test]
async fn a_parcel_of_format_1_in_the_due_queue_reaches_its_queue() {
    // Routing key "jobs", mandatory, and AMQP properties with the content type "text/plain".
    const PARCEL: &[u8] = b"\x12\x04jobs\x18\x01\x22\x0d\x80\x00\x0atext/plain";
    let vhost = Vhost::new().await;
    let amqp = vhost.amqp().await;
    amqp.declare("jobs", QueueType::Classic).await;
    let as_released =
        [("x-queue-type", amqp_string("quorum")), ("x-delivery-limit", i32::MAX.into())];
    amqp.declare_with("rabbitgate.due", amqp_table(as_released)).await;
    let headers = amqp_table([("x-rabbitgate-parcel", AMQPValue::ByteArray(PARCEL.into()))]);
    let envelope = BasicProperties::default().with_user_id("guest".into()).with_headers(headers);
    amqp.publish_with("", "rabbitgate.due", "waited", envelope).await;

    let _gateway = Gateway::on(&vhost.url()).start().await;

    let message = amqp.get("jobs").await;
    assert_eq!(message.data, b"waited");
    assert_eq!(
        message.properties,
        BasicProperties::default().with_content_type("text/plain".into())
    );
}
