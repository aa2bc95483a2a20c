//! One row's figures, from the samples of its runs. Its fields are those of `--json`.

use std::time::Duration;

use serde::Serialize;

use crate::{
    meter::{Sample, peak_mebibytes},
    rig::Rig,
};

#[derive(Serialize)]
pub struct Row {
    #[serde(skip)]
    pub label: String,
    #[serde(skip)]
    pub section: &'static str,
    pub workload: &'static str,
    pub queue_type: String,
    pub size: usize,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub variant: String,
    /// These two are messages a second.
    pub gateway: f64,
    pub direct: f64,
    pub ratio: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<f64>,
    /// These three are for each message.
    pub gateway_cpu_us: f64,
    pub broker_cpu_us: f64,
    pub broker_cpu_direct_us: f64,
    pub gateway_idle_rss_mib: f64,
    pub gateway_rss_mib: f64,
    #[serde(flatten)]
    pub latency: Option<Latency>,
    /// In each run.
    pub messages: usize,
    pub rounds: usize,
}

#[derive(Serialize)]
pub struct Latency {
    pub gateway_p50_us: f64,
    pub gateway_p99_us: f64,
    pub direct_p50_us: f64,
    pub direct_p99_us: f64,
    pub p99_ratio: f64,
}

impl Row {
    pub fn new(rig: &Rig, messages: usize, gateway: &[Sample], direct: &[Sample]) -> Self {
        let workload = &rig.workload;
        let rate = |samples: &[Sample]| {
            median(samples, |sample| messages as f64 / sample.elapsed.as_secs_f64())
        };
        let cpu_us = |samples: &[Sample], cpu: fn(&Sample) -> Duration| {
            round(median(samples, |sample| cpu(sample).as_secs_f64() * 1e6 / messages as f64), 1)
        };
        Self {
            label: workload.label(),
            section: workload.section,
            workload: workload.name,
            queue_type: workload.queue_type_name(),
            size: workload.size,
            variant: workload.variant.clone(),
            gateway: round(rate(gateway), 1),
            direct: round(rate(direct), 1),
            ratio: round(rate(gateway) / rate(direct), 3),
            target: workload.target,
            gateway_cpu_us: cpu_us(gateway, |sample| sample.gateway_cpu),
            broker_cpu_us: cpu_us(gateway, |sample| sample.broker_cpu),
            broker_cpu_direct_us: cpu_us(direct, |sample| sample.broker_cpu),
            gateway_idle_rss_mib: round(rig.idle_mebibytes, 1),
            gateway_rss_mib: round(peak_mebibytes(rig.meter.gateways[0]), 1),
            latency: gateway[0].latency_us.is_some().then(|| Latency::new(gateway, direct)),
            messages,
            rounds: workload.rounds,
        }
    }
}

impl Latency {
    fn new(gateway: &[Sample], direct: &[Sample]) -> Self {
        let percentiles = |samples: &[Sample]| {
            [0_usize, 1].map(|which| median(samples, |sample| sample.latency_us.unwrap()[which]))
        };
        let [gateway_p50_us, gateway_p99_us] = percentiles(gateway);
        let [direct_p50_us, direct_p99_us] = percentiles(direct);
        let p99_ratio = round(gateway_p99_us / direct_p99_us, 3);
        Self { gateway_p50_us, gateway_p99_us, direct_p50_us, direct_p99_us, p99_ratio }
    }
}

fn median(samples: &[Sample], figure: impl Fn(&Sample) -> f64) -> f64 {
    let mut figures: Vec<f64> = samples.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

fn round(figure: f64, places: i32) -> f64 {
    (figure * 10_f64.powi(places)).round() / 10_f64.powi(places)
}
