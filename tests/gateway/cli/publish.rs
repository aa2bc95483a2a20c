use std::fs;

use lapin::types::AMQPValue;
use rabbitgate::pb::QueueType;
use serde_json::json;

use super::{Shell, shell::Job, with_jobs};
use crate::support::*;

#[tokio::test]
async fn a_body_comes_from_an_argument_a_file_or_standard_input() {
    let (t, shell) = with_jobs().await;
    shell.write("body", b"\xef\xbb\xbf\xff\0\r\n");
    let id = shell.ok("rabbitgate publish --queue jobs héllo").await;
    shell.ok("rabbitgate publish --queue jobs --file body").await;
    shell.ok("cat body | rabbitgate publish --queue jobs").await;

    let messages = t.amqp.drain("jobs").await;
    let bodies: Vec<_> = messages.iter().map(|message| message.data.clone()).collect();
    assert_eq!(bodies, ["héllo".as_bytes().to_vec(), shell.read("body"), shell.read("body")]);
    assert_eq!(messages[0].properties.message_id().as_ref().unwrap().as_str(), id.trim_end());
}

#[tokio::test]
async fn options_become_properties_and_typed_headers() {
    let (t, shell) = with_jobs().await;
    shell.ok("rabbitgate publish -q jobs x -H a=1=2 -H b:=true --priority 3 --expiration 1m --transient").await;

    let properties = t.amqp.get("jobs").await.properties;
    let headers = amqp_table([("a", amqp_string("1=2")), ("b", AMQPValue::Boolean(true))]);
    assert_eq!(properties.headers(), &Some(headers));
    assert_eq!(properties.expiration().as_ref().unwrap().as_str(), "60000");
    assert_eq!((*properties.priority(), *properties.delivery_mode()), (Some(3), Some(1)));
}

#[tokio::test]
async fn each_kind_of_failure_has_its_exit_status() {
    let (_t, shell) = with_jobs().await;
    shell.ok("rabbitgate queue declare full --max-length 1 --overflow reject-publish").await;
    shell.ok("rabbitgate publish -q full x").await;
    for (arguments, code, mentions) in [
        ("x", 64, "--queue"),
        ("-q jobs --jsonl x", 64, "cannot be used with"),
        ("-q jobs -H x-rabbitgate-a=1 x", 65, "INVALID_REQUEST"),
        ("-q jobs --file missing.txt", 66, "missing.txt"),
        ("-e missing x", 66, "NOT_FOUND"),
        ("-q missing x", 67, "UNROUTABLE"),
        ("-q full x", 75, "REJECTED"),
        ("-q rabbitgate.due x", 77, "ACCESS_DENIED"),
    ] {
        shell.run(&format!("rabbitgate publish {arguments}")).await.exits(code, mentions);
    }
}

#[tokio::test]
async fn many_lines_arrive_in_order() {
    let (t, shell) = with_jobs().await;
    let outcome = shell.run("seq 0 9999 | rabbitgate publish -q jobs --jsonl").await.exits(0, "");
    assert_eq!(outcome.stdout, "10000 published, 0 failed\n");
    assert_eq!(outcome.stderr, "");
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..10_000));
}

#[tokio::test]
async fn bad_lines_are_reported_by_number_and_the_rest_are_published() {
    let (t, shell) = with_jobs().await;
    shell.write(
        "lines",
        b"\xef\xbb\xbf{\"b\": 1, \"a\": 1.50}\r\n\r\n{oops\r\n\"\xff\"\r\n  \r\n[2]",
    );
    for batch in [1, 500] {
        let script = format!("rabbitgate publish -q jobs --jsonl -f lines --batch {batch}");
        let outcome =
            shell.run(&script).await.exits(1, "line 3: not JSON").exits(1, "line 4: not UTF-8");
        assert_eq!(outcome.stdout, "2 published, 2 failed\n");
        assert_eq!(t.amqp.drain_bodies("jobs").await, [r#"{"b": 1, "a": 1.50}"#, "[2]"]);
    }
}

#[tokio::test]
async fn a_line_that_the_gateway_refuses_is_reported_by_number() {
    let (t, shell) = with_jobs().await;
    let lines = [
        json!({"routing_key": "jobs", "body": "first"}),
        json!({"routing_key": "jobs", "bdoy": "typo"}),
        json!({"routing_key": "missing", "body": "lost"}),
        json!({"routing_key": "jobs", "body": "last"}),
    ];
    shell.write("lines", lines.map(|line| line.to_string()).join("\n"));
    let outcome = shell.run("rabbitgate publish --records -f lines").await;
    outcome.exits(1, "line 2: not a record: unknown field `bdoy`").exits(1, "line 3: UNROUTABLE");
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["first", "last"]);

    shell
        .run("seq 3 | rabbitgate publish -q missing --jsonl")
        .await
        .exits(67, "3 of 3 lines failed");
}

#[tokio::test]
async fn records_round_trip_under_other_names() {
    let (t, shell) = with_jobs().await;
    t.amqp.declare("copy", QueueType::Classic).await;
    shell.write("body", b"\xff\0");
    shell.ok("rabbitgate publish -q jobs -f body -H 'n:=[1,{\"a\":null}]' --type t --timestamp 5 --expiration 1h").await;
    let form = "--format jsonl --base64 --rename body_base64=data --count 1";
    shell.ok(&format!("rabbitgate consume -q jobs {form} > saved")).await;
    shell.ok("rabbitgate publish -q copy --records --rename body_base64=data -f saved").await;

    let original = shell.json_lines("cat saved").await.remove(0);
    let copy = shell.json_lines(&format!("rabbitgate consume -q copy {form}")).await.remove(0);
    assert_eq!(original["data"], "/wA=");
    assert_eq!(original["headers"], json!({"n": [1, {"a": null}]}));
    assert_eq!(original["properties"]["expiration"], "1h");
    for field in ["data", "headers", "properties"] {
        assert_eq!(copy[field], original[field]);
    }
}

#[tokio::test]
async fn records_redirected_to_a_queue_reach_no_other() {
    let (t, shell) = with_jobs().await;
    t.amqp.declare("other", QueueType::Classic).await;
    shell.write("lines", r#"{"body": "x", "exchange": "events", "headers": {"CC": ["other"]}}"#);

    shell.ok("rabbitgate publish -q jobs --records -f lines").await;

    assert_eq!((t.amqp.ready("jobs").await, t.amqp.ready("other").await), (1, 0));
}

/// Publishes the line 1, then waits for the file `hold` to go before it reads the line 2.
async fn paused_after_one_line(t: &Fixture, shell: &Shell) -> Job {
    shell.write("hold", "");
    let job = shell.spawn(
        "mkfifo lines
         { echo 1; while [ -e hold ]; do sleep 0.05; done; echo 2; } > lines &
         exec rabbitgate publish -q jobs --jsonl < lines",
    );
    t.amqp.wait_for_ready("jobs", 1).await;
    job
}

#[tokio::test]
async fn lines_from_a_slow_pipe_leave_as_they_come() {
    let (t, shell) = with_jobs().await;
    let job = paused_after_one_line(&t, &shell).await;
    fs::remove_file(shell.path("hold")).unwrap();
    assert_eq!(job.outcome().await.exits(0, "").stdout, "2 published, 0 failed\n");
}

#[tokio::test]
async fn ctrl_c_says_where_a_bulk_publish_stopped() {
    let (t, shell) = with_jobs().await;
    let job = paused_after_one_line(&t, &shell).await;
    job.process.signal("INT");
    let outcome = job.outcome().await.exits(130, "nothing after line 1 was sent");
    assert_eq!(outcome.stdout, "1 published, 0 failed\n");
}

#[tokio::test]
async fn losing_the_gateway_names_the_lines_in_doubt() {
    let (mut t, shell) = with_jobs().await;
    let job = paused_after_one_line(&t, &shell).await;
    t.gateway.process.kill();
    fs::remove_file(shell.path("hold")).unwrap();
    job.outcome().await.exits(76, "may or may not be published");
}

#[tokio::test]
async fn a_terminal_gets_a_progress_bar() {
    let (_t, shell) = with_jobs().await;
    let script = "seq 2000 > lines; rabbitgate publish -q jobs --jsonl -f lines";
    let screen = shell.on_terminal(script).await.exits(0, "").stdout;
    assert!(screen.contains('%') && screen.contains("2000 published, 0 failed"), "{screen}");
}
