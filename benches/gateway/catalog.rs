//! Every row: first those with a target, then one dimension varied at a time.

use rabbitgate::pb::QueueType;

use crate::workload::{Baseline, Door, Feature, Intake, Job, KIB, MIB, Program, Workload};

pub const TARGETS: &str = "Targets";

pub fn quick() -> Vec<Workload> {
    section(TARGETS, targets(0.38, 3))
}

pub fn full() -> Vec<Workload> {
    [
        section(TARGETS, targets(1.2, 5)),
        section("Sizes and shapes", shapes()),
        section("Scale", scale()),
        section("Latency at 5,000 messages a second", latency()),
        section("Command line and example clients", programs()),
        // Last, because the queues behind delays and retries stay in the broker.
        section("Features", features()),
    ]
    .concat()
}

fn section(section: &'static str, rows: Vec<Workload>) -> Vec<Workload> {
    rows.into_iter().map(|row| Workload { section, ..row }).collect()
}

fn streamed(name: &'static str, feature: Feature) -> Workload {
    Workload::new(name, Job::Publish(Door::Stream, feature))
}

fn stream() -> Workload {
    streamed("publish_stream", Feature::Plain)
}

fn stored() -> Workload {
    streamed("stored", Feature::Stored)
}

fn unary(name: &'static str, window: usize) -> Workload {
    Workload { window, ..Workload::new(name, Job::Publish(Door::Unary, Feature::Plain)) }
}

fn consumed(name: &'static str, intake: Intake) -> Workload {
    Workload::new(name, Job::Consume(intake))
}

fn consume() -> Workload {
    consumed("consume", Intake::Acked)
}

fn targets(seconds: f64, rounds: usize) -> Vec<Workload> {
    let batch = Workload::new("publish_batch", Job::Publish(Door::Batch, Feature::Plain));
    let cumulative =
        Workload { name: "consume_cumulative", baseline: Baseline::CumulativeAcks, ..consume() };
    // Each with its targets on classic and quorum queues, and its share of the time.
    let table = [
        (stream(), [0.9, 0.9], 1.0),
        (batch, [0.9, 0.9], 1.0),
        (unary("publish_unary_64", 64), [0.55, 0.55], 1.0),
        (unary("publish_unary_1", 1), [0.75, 0.75], 0.5),
        (consume(), [1.3, 2.0], 2.0),
        (cumulative, [0.75, 0.75], 2.0),
        (stored(), [0.75, 0.75], 1.0),
    ];
    let mut rows = Vec::new();
    for (row, ratios, share) in table {
        for (queue_type, ratio) in [QueueType::Classic, QueueType::Quorum].into_iter().zip(ratios) {
            let (target, seconds) = (Some(ratio), seconds * share);
            rows.push(Workload { queue_type, target, seconds, rounds, ..row.clone() });
        }
    }
    rows
}

fn shapes() -> Vec<Workload> {
    let mut rows = Vec::new();
    for row in [stream(), consume()] {
        let sized = |size: usize| Workload {
            size,
            window: window_for(size),
            target: (size >= 256 * KIB).then_some(0.8),
            ..row.clone()
        };
        rows.extend([16, 777, 5_003, 65_537, 256 * KIB, 1_500_001, 8 * MIB].map(sized));
        rows.push(Workload { queue_type: QueueType::Quorum, ..sized(256 * KIB) });
        rows.push(Workload { queue_type: QueueType::Stream, ..row.clone() });
        rows.extend(vary("headers", [0, 20], |headers| Workload { headers, ..row.clone() }));
    }
    rows
}

/// At most 16 MiB in flight on either side, in a whole number of batches.
fn window_for(size: usize) -> usize {
    let fitting = (16 * MIB / size).min(1000);
    if fitting < 10 { fitting } else { fitting - fitting % 10 }
}

fn scale() -> Vec<Workload> {
    let (crowds, tenfold) = ([1, 64, 1000], [1, 10, 100]);
    let backlogs = |row: Workload| {
        vary("backlog", [1_000, 10_000, 100_000], |count| Workload {
            count: Some(count),
            rounds: (30_000 / count).clamp(1, 5),
            ..row.clone()
        })
    };
    [
        vary("clients", crowds, |clients| Workload { clients, ..unary("publish_unary", 1) }),
        vary("clients", crowds, |clients| Workload {
            clients,
            window: 4,
            ..consumed("consume_prefetch_4", Intake::Acked)
        }),
        vary("exchanges", [1, 500], |exchanges| Workload { exchanges, ..stream() }),
        vary("rules", tenfold, |rules| Workload { rules, ..stream() }),
        vary("queues", tenfold, |queues| Workload { queues, ..stream() }),
        backlogs(stored()),
        backlogs(consume()),
    ]
    .concat()
}

fn vary<const N: usize>(
    dimension: &str,
    values: [usize; N],
    row: impl Fn(usize) -> Workload,
) -> Vec<Workload> {
    values.map(|value| Workload { variant: format!("{dimension}={value}"), ..row(value) }).into()
}

fn latency() -> Vec<Workload> {
    let paced = |name, intake, queue_type| Workload {
        queue_type,
        count: Some(7_500),
        ..Workload::new(name, Job::Latency(intake))
    };
    vec![
        paced("latency", Intake::Acked, QueueType::Classic),
        paced("latency", Intake::Acked, QueueType::Quorum),
        paced("latency_consume_stream", Intake::ConsumeStream, QueueType::Classic),
    ]
}

fn programs() -> Vec<Workload> {
    let run = |name, program, window| Workload {
        window,
        count: Some(20_000),
        ..Workload::new(name, Job::Program(program))
    };
    // The windows are the programs' own: four requests of 500 lines, and a prefetch of 256.
    vec![
        run("command_line_publish", Program::CommandLine, 2000),
        run("go_publisher", Program::Publisher("go"), 1000),
        run("go_worker", Program::Worker("go"), 256),
        run("python_publisher", Program::Publisher("python"), 1000),
        run("python_worker", Program::Worker("python"), 256),
    ]
}

fn features() -> Vec<Workload> {
    let against_awaited = |queue_type| Workload {
        name: "consume_against_awaited_acks",
        baseline: Baseline::AwaitedAcks,
        queue_type,
        ..consume()
    };
    vec![
        // A full buffer refuses, so a run has to fit in it.
        Workload { count: Some(15_000), ..streamed("buffered", Feature::Buffered) },
        streamed("idempotency_keys", Feature::Idempotent),
        streamed("named_publisher_field", Feature::FieldKey),
        streamed("named_publisher_cel", Feature::CelKey),
        Workload { baseline: Baseline::Http, seconds: 1.5, ..unary("unary_64_against_http", 64) },
        against_awaited(QueueType::Classic),
        against_awaited(QueueType::Quorum),
        consumed("consume_stream", Intake::ConsumeStream),
        consumed("auto_ack", Intake::AutoAck),
        Workload { window: 100, ..consumed("pull_100", Intake::Pull) },
        consumed("forwarded_acks", Intake::Forwarded),
        Workload { window: 64, ..Workload::new("call_64", Job::Call) },
        Workload { window: 1, ..Workload::new("get_queue", Job::GetQueue) },
        Workload { window: 1, ..Workload::new("declare_bind_delete", Job::DeclareBindDelete) },
        streamed("delay", Feature::Delayed),
        consumed("retry", Intake::Retried),
    ]
}
