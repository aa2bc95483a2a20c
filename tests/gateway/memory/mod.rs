//! Whatever clients do, resident memory stays bounded, and what is no longer used is given back.

mod busy;
mod idle;
mod loads;
mod together;

use std::{fs, time::Instant};

use tokio::time::sleep;

use crate::{neighbours::on_node, support::*};

const MIB: usize = 1 << 20;
/// It is set, because its default follows the container that the tests run in.
const MEMORY_MIB: u64 = 1024;
const IDLE_MIB: u64 = 150;
const BUSY_MIB: u64 = 400;

async fn with_memory_limit(node: &Node) -> Fixture {
    on_node(node, &format!("limits.memory = '{MEMORY_MIB}MiB'")).await
}

/// The kernel keeps the peak, so none can fall between two samples.
fn assert_peak_under(limit_mib: u64, gateway: &Gateway, load: &str) {
    let status = fs::read_to_string(format!("/proc/{}/status", gateway.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10;
    println!("{load}: at most {peak} MiB resident");
    assert!(peak < limit_mib, "{load} took {peak} MiB");
}

/// Memory is given back a moment after its last use, so this waits for that.
async fn assert_comes_to_rest(gateway: &Gateway, load: &str) {
    let started = Instant::now();
    let resident = loop {
        let resident = gateway.process.rss() >> 20;
        if resident < IDLE_MIB || started.elapsed() > secs(10) {
            break resident;
        }
        sleep(millis(100)).await;
    };
    println!("{load}: {resident} MiB resident at rest");
    assert!(resident < IDLE_MIB, "{load} kept {resident} MiB");
    assert_peak_under(BUSY_MIB, gateway, load);
}
