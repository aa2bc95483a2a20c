//! Times the gateway beside a direct lapin client on the same broker. Run it with `scripts/bench`.
//!
//! As in a test, whatever goes wrong panics; that fails one row, and the others still run.

mod arrivals;
mod call;
mod catalog;
mod chart;
mod consume;
mod latency;
mod messages;
mod meter;
mod program;
mod publish;
mod report;
mod rig;
mod rounds;
mod row;
#[path = "../../tests/gateway/support/mod.rs"]
#[allow(dead_code, unused_imports)]
mod support;
mod topology;
mod workload;

use std::{panic::AssertUnwindSafe, process::ExitCode};

use clap::{Parser, builder::RangedU64ValueParser};
use futures_util::FutureExt;

use crate::support::Rabbit;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Times the gateway beside a direct AMQP client, on a private broker.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Options {
    /// Only the rows that have a target, in short runs
    #[arg(long)]
    quick: bool,
    /// One JSON object a line, in place of the table
    #[arg(long)]
    json: bool,
    /// Only the rows whose label contains TEXT, such as "consume quorum"
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Timed runs of each client in a row
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    rounds: Option<usize>,
    /// Rewrite the results in docs/performance.md, and draw docs/performance.svg
    #[arg(long, conflicts_with_all = ["quick", "only"])]
    report: bool,
    #[arg(long, hide = true)]
    broker_pid: Option<u32>,
    /// Cargo passes this to every benchmark.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

// One thread, because the clients share the machine with what they measure.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let Some(broker_pid) = options.broker_pid else {
        eprintln!("use scripts/bench, which starts the broker");
        return ExitCode::FAILURE;
    };
    let mut workloads = if options.quick { catalog::quick() } else { catalog::full() };
    workloads.retain(|workload| workload.label().contains(options.only.as_deref().unwrap_or("")));
    if workloads.is_empty() {
        eprintln!(
            "no label contains that text; one reads \"publish_stream classic 1KiB rules=10\""
        );
        return ExitCode::FAILURE;
    }
    program::build_examples_for(&workloads);

    let rabbit = Rabbit::shared();
    let mut vhost = rabbit.vhost().await;
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    if !options.json {
        println!("{}", report::heading_line());
    }
    for mut workload in workloads {
        workload.rounds = options.rounds.unwrap_or(workload.rounds);
        let measuring = rounds::measure(&workload, &vhost, broker_pid);
        let outcome = AssertUnwindSafe(measuring).catch_unwind().await;
        let Ok(row) = outcome else {
            eprintln!("{}: FAILED", workload.label());
            failed.push(workload.label());
            // What it left in the broker goes with the old virtual host.
            vhost = rabbit.vhost().await;
            continue;
        };
        let line =
            if options.json { serde_json::to_string(&row).unwrap() } else { report::line(&row) };
        println!("{line}");
        rows.push(row);
    }

    if options.report {
        let overview = rabbit.get("overview").await;
        report::write(&rows, &failed, overview["rabbitmq_version"].as_str().unwrap());
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("failed: {}", failed.join("; "));
    ExitCode::FAILURE
}
