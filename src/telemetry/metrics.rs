//! Prometheus metrics. Every label comes from the settings or from an enum, never from a call.

use std::sync::LazyLock;

use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use crate::{model::reason_name, pb::Reason};

type Labelled<M> = Family<[(&'static str, String); 1], M>;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    registry: Registry,
    broker_connected: Labelled<Gauge>,
    broker_blocked: Labelled<Gauge>,
    reconnect_attempts: Labelled<Counter>,
    latest_reconnect_attempts: Labelled<Gauge>,
    /// Indexed by reason; the unspecified one counts successes.
    publishes: Vec<Counter>,

    certificate_start: Labelled<Gauge>,
    certificate_expiry: Labelled<Gauge>,
    crl_next_update: Family<[(&'static str, String); 0], Gauge>,
    pub confirm_seconds: Histogram,
    pub deliveries: Counter,
    pub acked: Counter,
    pub requeued: Counter,
    pub rejected: Counter,
    pub retried: Counter,
    pub expired: Counter,
    pub unsettled: Gauge,
    pub consumers: Gauge,
    pub spilled_bytes: Gauge,
    pub forwarded_calls: Counter,
    pub outbox_messages: Gauge,
    pub outbox_bytes: Gauge,
    pub outbox_oldest_seconds: Gauge,
    pub outbox_parked: Gauge,
    pub buffered_messages: Gauge,
    pub buffered_dropped: Counter,
    pub delayed_parked: Counter,
    pub set_aside: Counter,
    pub set_aside_failures: Counter,
    pub outbox_damage: Counter,
    pub stalled_publish_channels: Gauge,
    pub broker_connections: Gauge,
    pub log_lines_dropped: Counter,
    pub denials: Counter,
    pub reload_failures: Counter,
    pub client_connections: Gauge,
    pub broker_channels: Gauge,
    tasks: Gauge,
}

/// One broker profile's share of the metrics.
pub struct BrokerMetrics {
    pub connected: Gauge,
    pub blocked: Gauge,
    pub reconnect_attempts: Counter,
    pub latest_reconnect_attempts: Gauge,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn labelled<M: Clone + Default>(family: &Labelled<M>, label: &'static str, value: &str) -> M {
    family.get_or_create(&[(label, value.to_owned())]).clone()
}

impl Metrics {
    fn new() -> Self {
        let mut registry = Registry::with_prefix("rabbitgate");
        let r = &mut registry;
        let confirm_seconds = Histogram::new(exponential_buckets(0.000_25, 2.0, 17));
        r.register(
            "confirm_seconds",
            "From sending a publish to its confirm",
            confirm_seconds.clone(),
        );
        let outcomes: Labelled<Counter> =
            add(r, "publishes", "Publishes, by ok or the reason for failing");
        let settlements: Labelled<Counter> =
            add(r, "settlements", "Settled deliveries, by ack, requeue, reject, retry or expire");
        let publishes = (0..)
            .map_while(|number| Reason::try_from(number).ok())
            .map(|reason| match reason {
                Reason::Unspecified => labelled(&outcomes, "outcome", "ok"),
                _ => labelled(&outcomes, "outcome", &reason_name(reason).to_lowercase()),
            })
            .collect();
        Self {
            broker_connected: add(
                r,
                "broker_connected",
                "1 while the profile has an open connection",
            ),
            broker_blocked: add(
                r,
                "broker_blocked",
                "1 while the broker has a memory or disk alarm",
            ),
            reconnect_attempts: add(
                r,
                "broker_reconnect_attempts",
                "Attempts to connect after a loss or failure",
            ),
            latest_reconnect_attempts: add(
                r,
                "broker_latest_reconnect_attempts",
                "Attempts in the latest reconnect",
            ),
            publishes,
            acked: labelled(&settlements, "action", "ack"),
            requeued: labelled(&settlements, "action", "requeue"),
            rejected: labelled(&settlements, "action", "reject"),
            retried: labelled(&settlements, "action", "retry"),
            expired: labelled(&settlements, "action", "expire"),

            certificate_start: add(
                r,
                "certificate_start_timestamp_seconds",
                "When the server or client_ca certificate became valid",
            ),
            crl_next_update: add(
                r,
                "crl_next_update_timestamp_seconds",
                "When the first revocation list is due to be replaced",
            ),
            certificate_expiry: add(
                r,
                "certificate_expiry_timestamp_seconds",
                "When the server or client_ca certificate expires",
            ),
            confirm_seconds,
            deliveries: add(r, "deliveries", "Deliveries sent to clients"),
            unsettled: add(
                r,
                "unsettled_deliveries",
                "Deliveries taken from the broker and not yet settled",
            ),
            consumers: add(r, "consumers", "Sources being consumed"),
            spilled_bytes: add(
                r,
                "spilled_bytes",
                "Temporary files that hold unsettled deliveries",
            ),
            forwarded_calls: add(r, "forwarded_calls", "Calls passed on to another replica"),
            outbox_messages: add(r, "outbox_messages", "STORED messages that await the broker"),
            outbox_bytes: add(
                r,
                "outbox_bytes",
                "Size of the STORED messages, parked ones included",
            ),
            outbox_oldest_seconds: add(
                r,
                "outbox_oldest_age_seconds",
                "Age of the oldest STORED message that awaits the broker",
            ),
            outbox_parked: add(
                r,
                "outbox_parked_messages",
                "STORED messages that the broker would not take",
            ),
            buffered_messages: add(
                r,
                "buffered_messages",
                "BUFFERED messages that await the broker",
            ),
            buffered_dropped: add(r, "buffered_dropped", "BUFFERED messages given up"),
            delayed_parked: add(
                r,
                "delayed_parked",
                "Delayed or retried messages moved to rabbitgate.parked",
            ),
            set_aside: add(r, "jobs_set_aside", "Jobs moved to a dead-letter queue"),
            set_aside_failures: add(
                r,
                "set_aside_failures",
                "Times that a job could not be moved to its dead-letter queue",
            ),
            outbox_damage: add(r, "outbox_damage", "Damaged stretches found in the outbox's files"),
            stalled_publish_channels: add(
                r,
                "stalled_publish_channels",
                "Publish channels whose oldest confirm is overdue",
            ),
            broker_connections: add(r, "broker_connections", "Open AMQP connections"),
            log_lines_dropped: add(
                r,
                "log_lines_dropped",
                "Log lines that standard error was too slow to take",
            ),
            denials: add(r, "denials", "Requests that the rules refused"),
            reload_failures: add(r, "reload_failures", "Changed files that could not be used"),
            client_connections: add(r, "client_connections", "Open client connections"),
            broker_channels: add(r, "broker_channels", "Open AMQP channels"),
            tasks: add(r, "tasks", "Live tasks in the runtime"),
            registry,
        }
    }

    pub fn broker(&self, profile: &str) -> BrokerMetrics {
        BrokerMetrics {
            connected: labelled(&self.broker_connected, "broker", profile),
            blocked: labelled(&self.broker_blocked, "broker", profile),
            reconnect_attempts: labelled(&self.reconnect_attempts, "broker", profile),
            latest_reconnect_attempts: labelled(&self.latest_reconnect_attempts, "broker", profile),
        }
    }

    pub fn count_publish(&self, failure: Option<Reason>) {
        self.publishes[failure.unwrap_or_default() as usize].inc();
    }

    pub fn set_certificate_validity(&self, certificate: &str, start: i64, expiry: i64) {
        labelled(&self.certificate_start, "certificate", certificate).set(start);
        labelled(&self.certificate_expiry, "certificate", certificate).set(expiry);
    }

    /// Without a list the series is absent, since zero would read as long overdue.
    pub fn set_crl_next_update(&self, time: Option<i64>) {
        match time {
            Some(time) => _ = self.crl_next_update.get_or_create(&[]).set(time),
            None => self.crl_next_update.clear(),
        }
    }

    /// The OpenMetrics text of every metric.
    pub fn render(&self) -> String {
        self.tasks.set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as i64);
        let mut page = String::new();
        text::encode(&mut page, &self.registry).expect("writing to a String cannot fail");
        page
    }
}

/// Adds to a gauge for as long as it lives.
pub struct Counted {
    gauge: &'static Gauge,
    amount: i64,
}

impl Counted {
    pub fn new(gauge: &'static Gauge, amount: usize) -> Self {
        gauge.inc_by(amount as i64);
        Self { gauge, amount: amount as i64 }
    }
}

impl Counted {
    pub fn add(&mut self, amount: usize) {
        self.gauge.inc_by(amount as i64);
        self.amount += amount as i64;
    }

    /// Moves up to `amount` of it to a value of its own.
    pub fn split(&mut self, amount: usize) -> Self {
        let amount = self.amount.min(amount.try_into().unwrap_or(i64::MAX));
        self.amount -= amount;
        Self { gauge: self.gauge, amount }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.gauge.dec_by(self.amount);
    }
}
