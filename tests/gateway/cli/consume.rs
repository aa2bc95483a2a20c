use std::io::{self, Read};

use rabbitgate::pb::QueueType;

use super::{Shell, with_jobs};
use crate::{relayed::broker_behind_relay, support::*};

#[tokio::test]
async fn count_leaves_the_other_messages_untouched() {
    let (t, shell) = with_jobs().await;
    t.amqp.declare("quorum", QueueType::Quorum).await;
    for queue in ["jobs", "quorum"] {
        t.amqp.fill(queue, 60).await;
        assert_eq!(shell.ok(&format!("rabbitgate consume -q {queue} --count 2")).await, "0\n1\n");
        let more =
            shell.ok(&format!("rabbitgate consume -q {queue} --count 38 --prefetch 7")).await;
        assert_eq!(more.lines().collect::<Vec<_>>(), numbers(2..40));

        t.amqp.wait_for_ready(queue, 20).await;
        assert!(t.amqp.drain(queue).await.iter().all(|message| !message.redelivered));
    }
}

#[tokio::test]
async fn wait_ends_with_the_backlog_and_a_short_count_is_a_failure() {
    let (t, shell) = with_jobs().await;
    t.amqp.fill("jobs", 2000).await;
    let written = shell.ok("rabbitgate consume -q jobs --wait 2s").await;
    assert_eq!(written.lines().collect::<Vec<_>>(), numbers(0..2000));
    shell.run("rabbitgate consume -q jobs --wait 50ms --count 1").await.exits(1, "only 0 of 1");
}

#[tokio::test]
async fn ctrl_c_acknowledges_what_was_written() {
    let (t, shell) = with_jobs().await;
    t.amqp.fill("jobs", 3).await;
    let job = shell.spawn("exec rabbitgate consume -q jobs --count 10");
    eventually("three lines", async || job.stdout() == "0\n1\n2\n").await;
    job.process.signal("INT");
    job.outcome().await.exits(0, "");

    assert_eq!(t.gateway.metric(r#"settlements_total{action="ack"}"#).await, 3.0);
    t.amqp.wait_for_consumers("jobs", 0).await;
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn what_cannot_be_written_stays_in_the_queue() {
    let (t, shell) = with_jobs().await;
    t.amqp.fill("jobs", 3).await;

    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let job = shell.spawn_into("rabbitgate consume -q jobs", Some(writer.into()));
    assert_eq!(job.outcome().await.exits(141, "").stderr, "");
    t.amqp.wait_for_ready("jobs", 3).await;

    shell.run("rabbitgate consume -q jobs > /dev/full").await.exits(74, "standard output");
    t.amqp.wait_for_ready("jobs", 3).await;
}

#[tokio::test]
async fn ctrl_c_works_while_the_reader_is_stalled() {
    let (t, shell) = with_jobs().await;
    t.amqp.publish("jobs", vec![b'x'; 1 << 20]).await;
    let (mut reader, writer) = io::pipe().unwrap();
    let job = shell.spawn_into("exec rabbitgate consume -q jobs", Some(writer.into()));
    let first_byte =
        tokio::task::spawn_blocking(move || reader.read_exact(&mut [0]).map(|()| reader));
    let _still_open = within(PATIENCE, "output", first_byte).await.unwrap().unwrap();

    job.process.signal("INT");
    job.outcome().await.exits(0, "");
    t.amqp.wait_for_ready("jobs", 1).await;
}

#[tokio::test]
async fn a_message_that_cannot_be_shown_whole_is_not_acknowledged() {
    let (t, shell) = with_jobs().await;
    t.amqp.publish("jobs", "text").await;
    t.amqp.publish("jobs", vec![0xff_u8; 2 << 20]).await;

    let outcome =
        shell.run("rabbitgate consume -q jobs --format jsonl").await.exits(65, "--base64");
    assert!(outcome.stdout.contains(r#""body":"text""#), "{}", outcome.stdout);
    t.amqp.wait_for_ready("jobs", 1).await;

    shell.run("rabbitgate consume -q jobs --max-mib 1").await.exits(65, "--max-mib");
    t.amqp.wait_for_ready("jobs", 1).await;
}

#[tokio::test]
async fn a_terminal_gets_no_control_sequences_and_a_file_gets_every_byte() {
    let (t, shell) = with_jobs().await;
    let body = "a\u{1b}]0;title\u{7}\u{9b}2J\rb";
    for format in ["text", "raw", "jsonl"] {
        t.amqp.publish("jobs", body).await;
        let script = format!("rabbitgate consume -q jobs -n 1 --format {format}");
        let screen = shell.on_terminal(&script).await.exits(0, "").stdout.replace("\r\n", "");
        assert!(screen.contains(r"a\u001b]0;title\u0007\u009b2J"), "{screen:?}");
        assert!(!screen.contains(char::is_control), "{screen:?}");
    }

    let bytes = [body.as_bytes(), b"\xff".as_slice()].concat();
    t.amqp.publish("jobs", &bytes).await;
    shell.ok("rabbitgate consume -q jobs -n 1 --format raw > saved").await;
    assert_eq!(shell.read("saved"), bytes);
}

#[tokio::test]
async fn a_stream_is_read_from_an_offset_and_an_exchange_by_key() {
    let (t, shell) = with_jobs().await;
    t.amqp.declare("log", QueueType::Stream).await;
    t.amqp.fill("log", 5).await;
    assert_eq!(shell.ok("rabbitgate consume -q log --offset first -n 2").await, "0\n1\n");
    assert_eq!(shell.ok("rabbitgate consume -q log --offset 3 -n 2").await, "3\n4\n");

    let job = shell.spawn("exec rabbitgate consume -e amq.topic -r 'order.*' -n 1");
    let event = to_exchange("amq.topic", "order.paid", "paid");
    eventually("a route", async || t.client.publish(event.clone()).await.is_ok()).await;
    assert_eq!(job.outcome().await.exits(0, "").stdout, "paid\n");
}

#[tokio::test]
async fn mistakes_are_refused_before_any_message_is_taken() {
    let (_t, shell) = with_jobs().await;
    for (arguments, code, mentions) in [
        ("-q missing", 66, "NOT_FOUND"),
        ("-q jobs --base64", 64, "--format jsonl"),
        ("-q jobs --format jsonl --rename bdoy=x", 64, "routing_key"),
        ("-q jobs --format jsonl --rename body=queue", 64, "the same name"),
    ] {
        shell.run(&format!("rabbitgate consume {arguments}")).await.exits(code, mentions);
    }
}

#[tokio::test]
async fn a_subscriptions_auto_ack_does_not_lose_the_surplus() {
    let t = Fixture::with(
        "subscriptions.all.sources.jobs = { queue = 'jobs', auto_ack = true }
        clients = [{ identity = '*', subscriptions = ['all'] }]",
    )
    .await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 50).await;

    let shell = Shell::for_gateway(&t.gateway);
    assert_eq!(shell.ok("rabbitgate consume --subscription all --count 1").await, "0\n");

    t.amqp.wait_for_ready("jobs", 49).await;
}

#[tokio::test]
async fn an_outage_does_not_count_as_an_empty_queue() {
    let (t, relay) = broker_behind_relay("").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let shell = Shell::for_gateway(&t.gateway);
    // Only a terminal is told that the command is ready.
    let job = shell.spawn_on_terminal("rabbitgate consume -q jobs --wait 3s > messages");
    eventually("the command", async || job.stdout().contains("waiting for messages")).await;

    relay.refuse();
    t.amqp.wait_for_consumers("jobs", 0).await;
    t.amqp.publish("jobs", "late").await;
    tokio::time::sleep(secs(4)).await;
    relay.restore();

    let screen = job.outcome().await.exits(0, "").stdout;
    assert!(screen.contains("resumed"), "{screen}");
    assert_eq!(shell.read("messages"), b"late\n");
}
