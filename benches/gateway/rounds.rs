//! The method: warm up, size the runs, then let the two sides take turns.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::task::coop::unconstrained;

use crate::{
    call, consume, latency,
    messages::Messages,
    meter::Sample,
    program, publish,
    rig::Rig,
    row::Row,
    support::{Vhost, secs, within},
    topology,
    workload::{Job, MIB, Side, Workload},
};

const MOST_BYTES_IN_A_RUN: usize = 256 * MIB;
const LONGEST_RUN: Duration = secs(60);

pub async fn measure(workload: &Workload, vhost: &Vhost, broker_pid: u32) -> Row {
    let rig = Rig::new(workload, vhost, broker_pid).await;
    let count = warm_up(&rig).await;
    let (mut gateway, mut direct) = (Vec::new(), Vec::new());
    let mut order = [(Side::Gateway, &mut gateway), (Side::Direct, &mut direct)];
    for _ in 0..workload.rounds {
        for (side, samples) in &mut order {
            samples.push(run(&rig, *side, count).await.0);
        }
        order.reverse();
    }
    Row::new(&rig, count, &gateway, &direct)
}

/// Runs both sides for about a third of a round, and returns how many messages fill a whole one.
async fn warm_up(rig: &Rig) -> usize {
    let workload = &rig.workload;
    let least = 2 * workload.window * workload.clients;
    let most = (MOST_BYTES_IN_A_RUN / workload.size).max(least);
    let mut count = least;
    loop {
        let busy = run(rig, Side::Direct, count).await.1 + run(rig, Side::Gateway, count).await.1;
        if let Some(fixed) = workload.count {
            return fixed;
        }
        let room = workload.seconds / busy.as_secs_f64();
        let fitting = ((count as f64 * room) as usize).clamp(least, most);
        // A first run of a few messages measures little but the opening of channels.
        let cold = count == least && count < 1000;
        if (room <= 3.0 && !cold) || count == most {
            return fitting;
        }
        count = (fitting / 2).max(count * 2).min(most);
    }
}

/// Also returns how long the run took with its filling and checking.
async fn run(rig: &Rig, side: Side, count: usize) -> (Sample, Duration) {
    let messages = rig.prepare(count).await;
    let began = Instant::now();
    // All clients are futures of one task. Its budget would stall them, and their windows bound them.
    let driving = unconstrained(drive(rig, side, &messages));
    let what = match side {
        Side::Gateway => "a run through the gateway",
        Side::Direct => "a direct run",
    };
    let sample = within(LONGEST_RUN, what, driving).await;
    let busy = began.elapsed();
    rig.clean_up(&messages).await;
    (sample, busy)
}

fn drive<'a>(rig: &'a Rig, side: Side, messages: &'a Messages) -> LocalBoxFuture<'a, Sample> {
    match rig.workload.job {
        Job::Publish(door, _) => publish::run(rig, side, messages, door).boxed_local(),
        Job::Consume(intake) => consume::run(rig, side, messages, intake).boxed_local(),
        Job::Latency(intake) => latency::run(rig, side, messages, intake).boxed_local(),
        Job::Call => call::run(rig, side, messages).boxed_local(),
        Job::GetQueue => topology::get_queue(rig, side, messages).boxed_local(),
        Job::DeclareBindDelete => topology::declare_bind_delete(rig, side, messages).boxed_local(),
        Job::Program(which) => program::run(rig, side, messages, which).boxed_local(),
    }
}
