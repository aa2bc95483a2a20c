//! Rows as tables: for the terminal, and for docs/performance.md.

use std::{fs, thread};

use crate::{
    catalog::TARGETS,
    chart,
    meter::{proc_mebibytes, proc_value},
    row::Row,
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.md");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.svg");
const OPENING: &str = "<!-- results -->";
const CLOSING: &str = "<!-- /results -->";

const RATE_HEADINGS: [&str; 4] = ["Gateway/s", "Direct/s", "Ratio", "Target"];
const LATENCY_HEADINGS: [&str; 4] = ["p50 µs", "p99 µs", "Direct p50/p99 µs", "p99 ratio"];
const COST_HEADINGS: [&str; 4] = ["Gateway µs", "Broker µs", "Idle MiB", "Peak MiB"];

const LEGEND: &str = "Rates are messages a second. Gateway µs and Broker µs are CPU time for each \
    message sent through the gateway. Each row has a fresh gateway, whose resident memory is given \
    before its first client and at its peak.";

fn rates(row: &Row) -> [String; 4] {
    let target = row.target.map_or(String::new(), |target| format!("{target:.2}"));
    [
        format!("{:.0}", row.gateway),
        format!("{:.0}", row.direct),
        format!("{:.2}", row.ratio),
        target,
    ]
}

fn latencies(row: &Row) -> Option<[String; 4]> {
    let latency = row.latency.as_ref()?;
    Some([
        format!("{:.0}", latency.gateway_p50_us),
        format!("{:.0}", latency.gateway_p99_us),
        format!("{:.0}/{:.0}", latency.direct_p50_us, latency.direct_p99_us),
        format!("{:.2}", latency.p99_ratio),
    ])
}

fn costs(row: &Row) -> [String; 4] {
    [row.gateway_cpu_us, row.broker_cpu_us, row.gateway_idle_rss_mib, row.gateway_rss_mib]
        .map(|figure| format!("{figure:.1}"))
}

fn aligned(label: &str, cells: &[impl AsRef<str>]) -> String {
    cells.iter().fold(format!("{label:<46}"), |line, cell| format!("{line}{:>11}", cell.as_ref()))
}

pub fn heading_line() -> String {
    aligned("Workload", &[RATE_HEADINGS, COST_HEADINGS].concat())
}

pub fn line(row: &Row) -> String {
    let line = aligned(&row.label, &[rates(row), costs(row)].concat());
    match latencies(row) {
        Some([p50, p99, direct, ratio]) => {
            format!("{line}\n  p50/p99 µs: gateway {p50}/{p99}, direct {direct}; p99 ratio {ratio}")
        }
        None => line,
    }
}

/// Replaces what is between the page's markers, or adds them at its end.
pub fn write(rows: &[Row], failed: &[String], broker_version: &str) {
    let mut results = format!("{}, RabbitMQ {broker_version}.\n\n{LEGEND}\n\n", hardware());
    results += "![Ratios of the gateway's rate to a direct client's](performance.svg)\n";
    results.extend(rows.chunk_by(|a, b| a.section == b.section).map(table));
    if !failed.is_empty() {
        results += &format!("\nThese rows failed: {}.\n", failed.join("; "));
    }
    let page = fs::read_to_string(PAGE).unwrap_or_default();
    let (before, rest) = page.split_once(OPENING).unwrap_or((page.as_str(), "\n"));
    let after = rest.split_once(CLOSING).map_or(rest, |(_, after)| after);
    fs::write(PAGE, format!("{before}{OPENING}\n{results}{CLOSING}{after}")).unwrap();

    let targets: Vec<_> = rows.iter().filter(|row| row.section == TARGETS).collect();
    fs::write(CHART, chart::draw(&targets)).unwrap();
}

fn table(rows: &[Row]) -> String {
    let leading = if rows[0].latency.is_some() { LATENCY_HEADINGS } else { RATE_HEADINGS };
    let headings = [leading, COST_HEADINGS].concat();
    let mut table =
        format!("\n### {}\n\n| Workload | {} |\n", rows[0].section, headings.join(" | "));
    table += &format!("|---|{}\n", "--:|".repeat(headings.len()));
    for row in rows {
        let cells = [latencies(row).unwrap_or_else(|| rates(row)), costs(row)].concat();
        table += &format!("| `{}` | {} |\n", row.label, cells.join(" | "));
    }
    table
}

fn hardware() -> String {
    let model =
        proc_value("cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
    let cores = thread::available_parallelism().unwrap();
    let memory = proc_mebibytes("meminfo", "MemTotal") / 1024.0;
    format!("Clients, gateway and broker share {cores} cores ({model}) and {memory:.0} GiB; Linux")
}
