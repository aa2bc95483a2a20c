//! Denied publishes, each of which asks for a line in the log.

use std::{
    fs::{self, File},
    process::Command,
};

use futures_util::future::join;
use rabbitgate::pb::*;

use super::victim::Victim;
use crate::support::*;

const RULES: &str = "
    [[clients]]
    identity = 'spiffe://test/victim'
    write = ['victim']

    [[clients]]
    identity = '*'
    write = ['mine']
";

async fn publish_denied(client: &Client, count: usize) {
    let verdicts = client.publish_batch(vec![to_exchange("secret", "", "x"); count]).await;
    assert_eq!(verdicts.len(), count);
    for verdict in verdicts {
        assert_eq!(verdict.unwrap_err().reason(), Reason::AccessDenied);
    }
}

/// The gateway's standard error is the pipe that is returned, which nothing reads.
async fn with_unread_log() -> (Fixture, File) {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url()).settings(RULES);
    let log = launch.path("log");
    assert!(Command::new("mkfifo").arg(&log).status().unwrap().success());
    // Opening one end alone would wait for the other.
    let pipe = File::options().read(true).write(true).open(&log).unwrap();
    // A failing test prints that file, which would hang on a pipe. By the time this is polled,
    // the process has it open.
    let replace = async {
        fs::remove_file(&log).unwrap();
        fs::write(&log, "").unwrap();
    };
    let (gateway, ()) = join(launch.start(), replace).await;
    (Fixture::of(gateway, vhost).await, pipe)
}

#[tokio::test]
async fn denied_batches_are_all_counted_but_flood_neither_the_log_nor_others() {
    let t = Fixture::with(RULES).await;
    let mut victim = Victim::of(&t).await;

    let offence = async {
        for _ in 0..5 {
            publish_denied(&t.client, 10_000).await;
        }
    };
    victim.publish_throughout(offence).await;

    victim.assert_served(&t, "denied batches of 10,000").await;
    assert_eq!(t.gateway.metric("denials_total").await, 50_000.0);
    t.gateway.wait_for_log("denied").await;
    let lines = t.gateway.logs().lines().count();
    println!("50,000 denials left {lines} lines in the log");
    assert!(lines < 1000, "{lines} lines");
}

#[tokio::test]
async fn a_log_that_nothing_reads_stops_neither_calls_nor_liveness() {
    let (t, _pipe) = with_unread_log().await;
    let mut victim = Victim::of(&t).await;

    let offence = async {
        publish_denied(&t.client, 10_000).await;
        // One identity may log too little to fill the pipe and the lines that wait for it.
        for number in 0..600 {
            publish_denied(&t.gateway.client_as(&format!("denied-{number}")), 20).await;
        }
    };
    victim.publish_throughout(offence).await;

    let has_dropped = async || t.gateway.metric("log_lines_dropped_total").await > 0.0;
    eventually("the log to be full", has_dropped).await;
    assert_eq!(t.gateway.http("/livez").await.0, 200);
    victim.publish().await;
    victim.assert_served(&t, "denials that nothing reads the log of").await;
}
