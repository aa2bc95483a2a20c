//! A bulk publish gives back every line that it did not publish.

use std::{fs, os::unix::fs::PermissionsExt};

use super::{Shell, with_jobs};
use crate::support::*;

/// The file that the command names on standard error.
#[track_caller]
fn named_file(stderr: &str) -> &str {
    let mut lines = stderr.lines();
    let name = lines.find_map(|line| line.split_once("lines that are not published go to "));
    name.unwrap_or_else(|| panic!("no file is named in: {stderr}")).1
}

#[tokio::test]
async fn records_piped_to_a_mistyped_queue_come_back_whole_and_can_be_published_again() {
    let (t, shell) = with_jobs().await;
    t.amqp.fill("jobs", 5).await;
    let script = "rabbitgate consume --queue jobs --format jsonl --count 5 | tee taken |
        rabbitgate publish --records --queue typo";

    let outcome = shell.run(script).await.exits(67, "5 of 5 lines failed");

    let name = named_file(&outcome.stderr);
    assert_eq!(shell.read(name), shell.read("taken"));
    assert_eq!(fs::metadata(shell.path(name)).unwrap().permissions().mode() & 0o777, 0o600);
    shell.ok("rabbitgate publish --records --queue jobs --file rabbitgate-failed-*.jsonl").await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..5));
}

#[tokio::test]
async fn only_the_failed_lines_are_added_to_the_chosen_file_byte_for_byte() {
    let (t, shell) = with_jobs().await;
    let good: &[u8] = b"{\"routing_key\": \"jobs\", \"body\": \"kept\"}\n";
    let unroutable: &[u8] = b"{\"routing_key\": \"typo\",   \"body\": \"x\"}\r\n";
    let unreadable: &[u8] = b"\xff\n{oops\n";
    let earlier: &[u8] = b"from an earlier run\n";
    shell.write("lines", [good, unroutable, good, unreadable].concat());
    shell.write("again", earlier);

    let outcome = shell.run("rabbitgate publish --records -f lines --failed again").await;

    assert_eq!(named_file(&outcome.exits(1, "3 of 5 lines failed").stderr), "again");
    assert_eq!(shell.read("again"), [earlier, unroutable, unreadable].concat());
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["kept", "kept"]);
}

#[tokio::test]
async fn a_run_without_failures_leaves_no_file() {
    let (_t, shell) = with_jobs().await;
    shell.ok("seq 3 | rabbitgate publish -q jobs --jsonl").await;
    assert_eq!(shell.ok("ls").await, "ca.pem\nclient.key\nclient.pem\n");
}

#[tokio::test]
async fn a_whole_pipe_comes_back_when_no_gateway_answers() {
    let shell = Shell::for_port(free_port());
    shell.trust(&Pki::new());

    let outcome = shell.run("seq 5000 | rabbitgate publish -q jobs --jsonl").await;

    let outcome = outcome.exits(69, "cannot connect");
    assert_eq!(shell.read(named_file(&outcome.stderr)), shell.ok("seq 5000").await.into_bytes());
}

#[tokio::test]
async fn lines_in_doubt_come_back_when_the_gateway_is_lost() {
    let (mut t, shell) = with_jobs().await;
    shell.write("hold", "");
    let job = shell.spawn(
        "{ echo 1; while [ -e hold ]; do sleep 0.05; done; echo 2; echo 3; } |
         rabbitgate publish -q jobs --jsonl --failed again",
    );
    t.amqp.wait_for_ready("jobs", 1).await;

    t.gateway.process.kill();
    fs::remove_file(shell.path("hold")).unwrap();

    job.outcome().await.exits(76, "may or may not be published");
    // The first line is there too if the gateway died before it sent that result.
    let again = String::from_utf8(shell.read("again")).unwrap();
    assert_eq!(again.trim_start_matches("1\n"), "2\n3\n");
}

#[tokio::test]
async fn a_file_that_cannot_take_the_failed_lines_is_refused_before_any_is_sent() {
    let (t, shell) = with_jobs().await;
    shell.write("lines", "1\n");
    for (file, code, mentions) in [("missing/again", 74, "--failed"), ("./lines", 64, "same file")]
    {
        let script = format!("rabbitgate publish -q jobs --jsonl -f lines --failed {file}");
        shell.run(&script).await.exits(code, mentions);
    }
    assert_eq!(t.amqp.ready("jobs").await, 0);
}
