//! The budgets that each identity has, so that it cannot use up another's.

use std::sync::Arc;

use super::{Budget, Limit, PerIdentity, Pool, rate::Rate};
use crate::config::Limits;

/// One identity's budgets.
pub struct Quota {
    pub connections: Budget,
    pub consumers: Budget,
    /// The memory of open connections and calls, and of requests that publish nothing.
    pub calls: Budget,
    /// Requests that publish, until their messages are admitted and their results are sent.
    pub requests: Budget,
    /// What clients may have sent on calls that the gateway is not reading.
    pub windows: Budget,
    /// Responses that the client has not taken.
    pub responses: Budget,
    pub in_flight: Budget,
    /// STORED publishes on their way to the disk. Apart from `in_flight`, which an alarm can freeze.
    pub storing: Budget,
    pub buffer: Budget,
    /// Unsettled deliveries in memory, and on disk.
    pub prefetch: Budget,
    pub spill: Budget,
    /// Idempotency keys and deduplication windows.
    pub remembered: Budget,
    pub rate: Option<Arc<Rate>>,
}

/// The replica's pools, which those budgets are parts of.
pub struct Quotas {
    connections: Pool,
    consumers: Pool,
    calls: Pool,
    requests: Pool,
    windows: Pool,
    responses: Pool,
    pub in_flight: Pool,
    pub buffer: Pool,
    /// What each backlog has read and the broker has not confirmed.
    pub backlog_windows: Pool,
    prefetch: Pool,
    spill: Pool,
    remembered: Pool,
    publish_rate: Option<u32>,
    rates: PerIdentity<Rate>,
}

/// The pool of a limit that has two settings, `NAME` and `NAME_per_identity`.
macro_rules! pool {
    ($unit:literal, $name:literal, $whole:expr, $share:expr) => {
        Pool::new(
            Limit::new($whole, concat!($unit, " (limits.", $name, ")")),
            Limit::new(
                $share,
                concat!($unit, " for each identity (limits.", $name, "_per_identity)"),
            ),
        )
    };
}

/// The pool of something that only `limits.memory` bounds.
macro_rules! memory_pool {
    ($what:literal, $whole:expr, $share:expr) => {
        Pool::new(
            Limit::new($whole, concat!("bytes of ", $what, " (limits.memory)")),
            Limit::new($share, concat!("bytes of ", $what, " for each identity (limits.memory)")),
        )
    };
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        let consumers = "consumers for each identity (limits.consumers_per_identity)";
        Self {
            connections: pool!(
                "connections",
                "connections",
                limits.connections,
                limits.connections_per_identity
            ),
            consumers: Pool::new(Limit::NONE, Limit::new(limits.consumers_per_identity, consumers)),
            calls: memory_pool!("open connections and calls", limits.parts(6), limits.parts(4)),
            requests: memory_pool!("requests under way", limits.parts(6), limits.parts_for_one(4)),
            windows: memory_pool!(
                "uploads that are held back",
                limits.parts(11),
                limits.parts_for_one(9)
            ),
            responses: memory_pool!("unread responses", limits.parts(5), limits.parts_for_one(4)),
            in_flight: pool!(
                "bytes",
                "in_flight_bytes",
                limits.in_flight_bytes.0,
                limits.in_flight_bytes_per_identity.0
            ),
            buffer: pool!(
                "bytes",
                "buffer_bytes",
                limits.buffer_bytes.0,
                limits.buffer_bytes_per_identity.0
            ),
            backlog_windows: memory_pool!(
                "backlog being sent",
                limits.parts(2),
                limits.parts(1).min(4 << 20)
            ),
            prefetch: pool!(
                "bytes",
                "prefetch_bytes",
                limits.prefetch_bytes.0,
                limits.prefetch_bytes_per_identity.0
            ),
            spill: pool!(
                "bytes of unsettled deliveries on disk",
                "spill_bytes",
                limits.spill_bytes.0,
                limits.spill_bytes_per_identity.0
            ),
            remembered: memory_pool!("remembered keys", limits.parts(3), limits.parts(2)),
            publish_rate: limits.publish_rate_per_identity,
            rates: PerIdentity::default(),
        }
    }

    pub fn of(&self, owner: &Arc<str>) -> Arc<Quota> {
        Arc::new(Quota {
            connections: self.connections.budget_of(owner),
            consumers: self.consumers.budget_of(owner),
            calls: self.calls.budget_of(owner),
            requests: self.requests.budget_of(owner),
            windows: self.windows.budget_of(owner),
            responses: self.responses.budget_of(owner),
            in_flight: self.in_flight.budget_of(owner),
            // No certificate's name has a space, so this is a second share of the same pool.
            storing: self.in_flight.budget_of(&format!("storing {owner}").into()),
            buffer: self.buffer.budget_of(owner),
            prefetch: self.prefetch.budget_of(owner),
            spill: self.spill.budget_of(owner),
            remembered: self.remembered.budget_of(owner),
            rate: self.publish_rate.map(|rate| self.rates.get(owner, || Rate::new(rate))),
        })
    }
}
