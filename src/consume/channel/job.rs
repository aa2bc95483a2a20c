//! One unsettled delivery. `M` is however its message is held.

use tokio::time::Instant;

use crate::{
    consume::{
        copies::Purpose,
        losses::{JobKey, Record},
    },
    model::Digest,
    telemetry::{Counted, METRICS},
};

/// RabbitMQ 4's default delivery limit. A quorum queue drops a message that comes back once more.
const DELIVERY_LIMIT: i64 = 20;
/// A job that nears the limit is replaced this early, in case the first copy fails.
const REFRESH_MARGIN: i64 = 3;

pub struct Job<M> {
    pub message: M,
    pub facts: JobFacts,
    pub received_at: Instant,
    pub handed_at: Instant,
    pub deadline: Option<Instant>,
    pub duplicate_key: Option<Digest>,
    /// Set while a copy of it is being published.
    pub copying: Option<Purpose>,
    /// The client had not answered for an earlier job, so it may never have started on this one.
    pub client_was_behind: bool,
    _counted: Counted,
}

#[derive(Default, Clone, Copy)]
pub struct JobFacts {
    pub key: JobKey,
    pub record: Record,
    /// Counts retries, and the losses that were its own.
    pub attempt: u32,
    pub redelivered: bool,
    /// How often a quorum queue has had it back.
    pub delivery_count: i64,
    pub stream_offset: Option<u64>,
}

impl<M> Job<M> {
    pub fn new(message: M, facts: JobFacts, now: Instant) -> Self {
        Self {
            message,
            facts,
            received_at: now,
            handed_at: now,
            deadline: None,
            duplicate_key: None,
            copying: None,
            client_was_behind: false,
            _counted: Counted::new(&METRICS.unsettled, 1),
        }
    }
}

impl JobFacts {
    pub fn is_at_delivery_limit(&self) -> bool {
        self.delivery_count == DELIVERY_LIMIT
    }

    /// What has to happen to it before any worker sees it again.
    pub fn needs_copy(&self, max_attempts: u32) -> Option<Purpose> {
        let nears_limit =
            (DELIVERY_LIMIT - REFRESH_MARGIN..=DELIVERY_LIMIT).contains(&self.delivery_count);
        if self.record.failed_attempts > 0 && self.attempt > max_attempts {
            Some(Purpose::SetAside)
        } else {
            // A worker that requeues it on purpose may be counting on the broker's limit.
            (nears_limit && !self.record.was_requeued).then_some(Purpose::Refresh)
        }
    }
}
