//! Time, and the CPU and memory of other processes, from Linux's /proc.

use std::{
    fs,
    time::{Duration, Instant},
};

pub struct Meter {
    pub gateways: Vec<u32>,
    pub broker: u32,
}

#[derive(Clone, Copy)]
pub struct Start {
    gateway_cpu: Duration,
    broker_cpu: Duration,
    time: Instant,
}

/// What one run took.
pub struct Sample {
    pub elapsed: Duration,
    pub gateway_cpu: Duration,
    pub broker_cpu: Duration,
    /// p50 and p99, where the run has a fixed rate.
    pub latency_us: Option<[f64; 2]>,
}

impl Meter {
    pub fn start(&self) -> Start {
        let gateway_cpu = self.gateways.iter().copied().map(cpu_time).sum();
        Start { gateway_cpu, broker_cpu: cpu_time(self.broker), time: Instant::now() }
    }

    pub fn since(&self, start: Start) -> Sample {
        let elapsed = start.time.elapsed();
        let end = self.start();
        Sample {
            elapsed,
            gateway_cpu: end.gateway_cpu.saturating_sub(start.gateway_cpu),
            broker_cpu: end.broker_cpu.saturating_sub(start.broker_cpu),
            latency_us: None,
        }
    }
}

/// Sums the scheduler's count for each thread, since the process's own is in steps of 10 ms.
fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("the process is running");
    let nanoseconds = threads.flatten().filter_map(|thread| {
        let counts = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        counts.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.sum())
}

/// The value of a `name: value` line in a file under /proc.
pub fn proc_value(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{file}")).ok()?;
    let line = text.lines().find(|line| line.starts_with(name))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

pub fn proc_mebibytes(file: &str, name: &str) -> f64 {
    let value = proc_value(file, name).unwrap_or_else(|| panic!("/proc/{file} has no {name}"));
    value.trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

/// The most memory that the process has had resident so far.
pub fn peak_mebibytes(pid: u32) -> f64 {
    proc_mebibytes(&format!("{pid}/status"), "VmHWM")
}
