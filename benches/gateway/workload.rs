//! What one row of the benchmark does, as data.

use rabbitgate::pb::QueueType;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Gateway,
    Direct,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Publish(Door, Feature),
    Consume(Intake),
    /// Publishes at a fixed rate while consuming.
    Latency(Intake),
    Call,
    GetQueue,
    DeclareBindDelete,
    Program(Program),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Unary,
    Batch,
    Stream,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Feature {
    Plain,
    Stored,
    Buffered,
    Idempotent,
    Delayed,
    /// A named publisher that takes the routing key from a field of the body.
    FieldKey,
    /// A named publisher that computes it.
    CelKey,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Intake {
    /// Consume, with one Ack call for each response.
    Acked,
    /// The same, with the Ack calls sent to another replica.
    Forwarded,
    /// The same, after each message has been retried once.
    Retried,
    AutoAck,
    ConsumeStream,
    Pull,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    CommandLine,
    Publisher(&'static str),
    Worker(&'static str),
}

/// What the direct side is.
#[derive(Clone, Copy, PartialEq)]
pub enum Baseline {
    /// lapin, which acknowledges each delivery.
    Lapin,
    /// The same, but waiting for each ack to be written, as lapin's own examples do.
    AwaitedAcks,
    /// lapin, with one cumulative ack for each batch.
    CumulativeAcks,
    /// The management plugin's publish API.
    Http,
}

#[derive(Clone)]
pub struct Workload {
    pub name: &'static str,
    /// The dimension that this row varies, such as `rules=10`.
    pub variant: String,
    /// The table that the report puts it in.
    pub section: &'static str,
    /// The ratio to reach.
    pub target: Option<f64>,
    pub job: Job,
    pub baseline: Baseline,
    pub queue_type: QueueType,
    pub size: usize,
    pub headers: usize,
    pub clients: usize,
    /// Messages that each client has unconfirmed or unacknowledged.
    pub window: usize,
    /// Zero publishes to the default exchange.
    pub exchanges: usize,
    pub queues: usize,
    pub rules: usize,
    /// Messages in a run. Unset is as many as make a round last `seconds`.
    pub count: Option<usize>,
    /// For a run of each side together, with the filling of their queues.
    pub seconds: f64,
    pub rounds: usize,
}

impl Workload {
    pub fn new(name: &'static str, job: Job) -> Self {
        Self {
            name,
            variant: String::new(),
            section: "",
            target: None,
            job,
            baseline: Baseline::Lapin,
            queue_type: QueueType::Classic,
            size: KIB,
            headers: 0,
            clients: 1,
            window: 1000,
            exchanges: 0,
            queues: 1,
            rules: 1,
            count: None,
            seconds: if matches!(job, Job::Consume(_)) { 1.2 } else { 0.7 },
            rounds: 3,
        }
    }

    pub fn label(&self) -> String {
        let size = match self.size {
            size if size.is_multiple_of(MIB) => format!("{}MiB", size / MIB),
            size if size.is_multiple_of(KIB) => format!("{}KiB", size / KIB),
            size => format!("{size}B"),
        };
        format!("{} {} {size} {}", self.name, self.queue_type_name(), self.variant).trim().into()
    }

    pub fn queue_type_name(&self) -> String {
        self.queue_type.as_str_name().trim_start_matches("QUEUE_TYPE_").to_lowercase()
    }

    /// Messages in a batch, so that about ten batches fill the window.
    pub fn batch(&self) -> usize {
        (self.window / 10).max(1)
    }

    pub fn feature(&self) -> Feature {
        if let Job::Publish(_, feature) = self.job { feature } else { Feature::Plain }
    }

    /// Whether the direct side needs a queue in which messages wait out a delay.
    pub fn delays(&self) -> bool {
        self.feature() == Feature::Delayed || self.job == Job::Consume(Intake::Retried)
    }
}
