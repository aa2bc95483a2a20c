//! Opening an outbox can take long, and an orchestrator must not kill the gateway for it.

use std::{fs, process::Command};

use rabbitgate::pb::*;
use tokio::time::sleep;

use super::{OUTBOX, stored};
use crate::{
    profiles::{begin_outage, behind_relay},
    support::*,
};

#[tokio::test]
async fn while_the_outbox_opens_the_gateway_is_alive_and_not_ready_and_can_be_stopped() {
    let (mut t, relay) = behind_relay(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(&t, &relay).await;
    t.client.publish(stored(to_queue("jobs", "one"))).await.unwrap();
    t.gateway.process.kill();
    relay.restore();
    // A read from a named pipe never ends, like one from a disk that has stalled.
    let (format, aside) = (t.gateway.path("data/outbox/format"), t.gateway.path("format"));
    fs::rename(&format, &aside).unwrap();
    let mut mkfifo = Command::new("mkfifo");
    mkfifo.arg(&format);
    assert!(output_of(mkfifo).await.status.success());

    t.gateway.restart_without_waiting();

    let admin = t.gateway.admin();
    eventually("liveness", async || admin.serving("liveness").await.is_ok()).await;
    assert_eq!(t.gateway.http("/metrics").await.0, 503, "the outbox would look empty");
    for _ in 0..10 {
        assert_eq!(t.gateway.http("/livez").await.0, 200);
        assert!(admin.serving("liveness").await.unwrap());
        assert_eq!(t.gateway.http("/readyz").await.0, 503);
        assert!(!admin.serving("").await.unwrap());
        sleep(millis(100)).await;
    }
    assert_eq!(t.gateway.stop().await.code(), Some(0));

    fs::rename(aside, format).unwrap();
    t.gateway.restart().await;
    assert_eq!(t.amqp.get("jobs").await.data, b"one");
}
