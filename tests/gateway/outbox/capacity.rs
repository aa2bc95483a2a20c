//! A full outbox, disk or buffer refuses the newest message, and keeps all that it accepted.

use std::{fs::File, process::Command};

use rabbitgate::pb::*;

use super::{OUTBOX, buffered, drain_numbers, numbered, stored};
use crate::{
    profiles::{begin_outage, behind_relay},
    support::*,
};

async fn assert_refuses_then_recovers(
    t: &Fixture,
    relay: &Relay,
    guarantee: fn(PublishRequest) -> PublishRequest,
    backlog_metric: &str,
) {
    t.amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(t, relay).await;
    let client = t.gateway.client();
    let request = |number| guarantee(to_queue("jobs", numbered(number, 100 << 10)));

    let mut accepted = 0;
    let refusal = loop {
        match client.publish(request(accepted)).await {
            Ok(_) => accepted += 1,
            Err(status) => break status,
        }
        assert!(accepted < 200, "nothing was refused");
    };
    assert_eq!(reason(&refusal), Reason::LimitReached, "{refusal:?}");
    assert!(accepted >= 5, "only {accepted} were accepted");

    relay.restore();
    t.amqp.wait_for_ready("jobs", accepted).await;
    t.gateway.wait_for_metric(backlog_metric, 0.0).await;
    assert_eq!(drain_numbers(&t.amqp, "jobs").await, Vec::from_iter(0..accepted));
    eventually("room again", async || client.publish(request(accepted)).await.is_ok()).await;
    assert!(t.amqp.get("jobs").await.data.starts_with(&accepted.to_be_bytes()));
}

/// Starts the gateway again, unable to grow any file past 8 MiB.
async fn restart_on_a_small_disk(gateway: &mut Gateway) {
    gateway.process.kill();
    let binary = rabbitgate_command();
    let mut command = Command::new("sh");
    for (removed, _) in binary.get_envs() {
        command.env_remove(removed);
    }
    // With the signal ignored, a write past the limit fails as one to a full disk does.
    command.args(["-c", r#"trap '' XFSZ; ulimit -f 16384; exec "$0" serve --config "$1""#]);
    command.arg(binary.get_program()).arg(gateway.path("rabbitgate.toml"));
    command.stderr(File::options().append(true).open(gateway.path("log")).unwrap());
    gateway.process = Process::spawn(&mut command);

    let client = gateway.client();
    eventually("the gateway to listen", async || client.serving("").await.is_ok()).await;
}

#[tokio::test]
async fn a_full_outbox_refuses_and_keeps_the_oldest() {
    let (t, relay) = behind_relay(&format!("{OUTBOX}\nlimits.outbox_bytes = '1MiB'")).await;
    assert_refuses_then_recovers(&t, &relay, stored, "outbox_messages").await;
}

#[tokio::test]
async fn a_full_disk_refuses_and_keeps_the_oldest() {
    let (mut t, relay) = behind_relay(OUTBOX).await;
    restart_on_a_small_disk(&mut t.gateway).await;
    assert_refuses_then_recovers(&t, &relay, stored, "outbox_messages").await;
}

#[tokio::test]
async fn a_full_buffer_refuses_and_keeps_the_oldest() {
    let (t, relay) = behind_relay("limits.buffer_bytes = '1MiB'").await;
    assert_refuses_then_recovers(&t, &relay, buffered, "buffered_messages").await;
}

#[tokio::test]
async fn one_identity_filling_its_share_leaves_room_for_another() {
    let shares =
        "limits = { outbox_bytes_per_identity = '250KiB', buffer_bytes_per_identity = '250KiB' }";
    let (t, relay) = crate::relayed::broker_behind_relay(&format!("{OUTBOX}\n{shares}")).await;
    begin_outage(&t, &relay).await;

    for guarantee in [stored, buffered] {
        let request = guarantee(to_queue("jobs", numbered(0, 100 << 10)));
        super::publish_all(&t.client, [request.clone(), request.clone()]).await;
        assert_fails(
            t.client.publish(request.clone()).await,
            Reason::LimitReached,
            "_per_identity",
        );
        t.gateway.client_as("other").publish(request).await.unwrap();
    }
}
