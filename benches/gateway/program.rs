//! The command line and the example clients, each timed from its start to its exit.

use std::{
    fs::{self, File},
    io,
    process::{Command, Stdio},
};

use tokio::time::sleep;

use crate::{
    consume,
    messages::Messages,
    meter::Sample,
    publish,
    rig::Rig,
    support::{Process, millis, rabbitgate_command},
    workload::{Door, Intake, Job, Program, Side, Workload},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn build_examples_for(workloads: &[Workload]) {
    let is_example = |workload: &Workload| {
        matches!(workload.job, Job::Program(Program::Publisher(_) | Program::Worker(_)))
    };
    if workloads.iter().any(is_example) {
        let mut build = Command::new(format!("{ROOT}/scripts/examples"));
        if !build.arg("--build").stdout(io::stderr()).status().is_ok_and(|status| status.success())
        {
            eprintln!("scripts/examples --build failed, so the examples' rows may fail too");
        }
    }
}

pub async fn run(rig: &Rig, side: Side, messages: &Messages, program: Program) -> Sample {
    let (queue, count) = (messages.queue(), messages.count.to_string());
    match (side, program) {
        (Side::Direct, Program::Worker(_)) => {
            consume::run(rig, side, messages, Intake::Acked).await
        }
        (Side::Direct, _) => publish::run(rig, side, messages, Door::Stream).await,
        (Side::Gateway, Program::Worker(language)) => {
            publish::fill(rig, messages).await;
            let sample = time(rig, example(&[language, "worker", queue, &count, "--quiet"])).await;
            rig.admin.wait_for_consumers(queue, 0).await;
            assert_eq!(rig.ready(messages).await, 0, "messages that the worker left");
            sample
        }
        (Side::Gateway, Program::Publisher(language)) => {
            let size = messages.body.len().to_string();
            let command =
                example(&[language, "publisher", queue, "--count", &count, "--size", &size]);
            time_publisher(rig, messages, command).await
        }
        (Side::Gateway, Program::CommandLine) => {
            let line = [&messages.body[..], &b"\n"[..]].concat();
            rig.gateway.write("bodies.jsonl", line.repeat(messages.count));
            let mut command = rabbitgate_command();
            command
                .args(["publish", "--queue", queue, "--jsonl", "--file"])
                .arg(rig.gateway.path("bodies.jsonl"));
            time_publisher(rig, messages, command).await
        }
    }
}

fn example(arguments: &[&str]) -> Command {
    let mut command = Command::new(format!("{ROOT}/examples/run"));
    command.args(arguments);
    command
}

async fn time_publisher(rig: &Rig, messages: &Messages, command: Command) -> Sample {
    let sample = time(rig, command).await;
    publish::assert_queued(rig, messages).await;
    sample
}

async fn time(rig: &Rig, mut command: Command) -> Sample {
    let gateway = &rig.gateway;
    let cert = gateway.pki.client("bench");
    gateway.write("client.pem", cert.pem);
    gateway.write("client.key", cert.key);
    let errors = gateway.path("client.log");
    command
        .env("RABBITGATE_ADDRESS", format!("127.0.0.1:{}", gateway.port))
        .env("RABBITGATE_CA", gateway.path("ca.pem"))
        .env("RABBITGATE_CERT", gateway.path("client.pem"))
        .env("RABBITGATE_KEY", gateway.path("client.key"))
        .stdout(Stdio::null())
        .stderr(File::create(&errors).unwrap());

    let start = rig.meter.start();
    let mut process = Process::spawn(&mut command);
    while process.is_running() {
        sleep(millis(2)).await;
    }
    let sample = rig.meter.since(start);
    let status = process.exit_status().await;
    assert!(status.success(), "{status}: {}", fs::read_to_string(errors).unwrap());
    sample
}
