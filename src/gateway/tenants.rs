//! What each identity has to itself, so that it cannot use up another's.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{consume::Duplicates, publish::Idempotency};
use crate::{
    config::schema::Limits,
    model::{Failure, Result},
};

/// An identity with no connection keeps its windows for at least this long.
const MEMORY: Duration = Duration::from_secs(3600);

pub struct Tenant {
    pub connections: Allowance,
    /// Bytes of large requests that are being received or served.
    pub requests: Allowance,
    pub(super) consumers: Allowance,
    pub(super) in_flight: Arc<Semaphore>,
    /// Apart from the rest in flight, which an alarm can freeze.
    pub(super) storing: Arc<Semaphore>,
    pub(super) buffer: Arc<Semaphore>,
    /// For unsettled deliveries.
    pub(super) prefetch_memory: Arc<Semaphore>,
    pub(super) spill: Allowance,
    /// When a publish last got room. While that goes on, waiting for room is worth it.
    pub(super) last_admitted: Mutex<Instant>,
    pub(super) rate: Option<Rate>,
    pub(super) idempotency: Idempotency,
    pub(super) duplicates: Duplicates,
}

/// A limit that refuses at once.
pub struct Allowance {
    left: Arc<Semaphore>,
    limit: usize,
    what: &'static str,
}

impl Allowance {
    pub fn new(limit: usize, what: &'static str) -> Self {
        Self { left: Arc::new(Semaphore::new(limit)), limit, what }
    }

    pub fn take(&self, amount: usize) -> Result<OwnedSemaphorePermit> {
        let taken = self.left.clone().try_acquire_many_owned(amount.try_into().unwrap_or(u32::MAX));
        taken.map_err(|_| Failure::limit(format!("the limit is {} {}", self.limit, self.what)))
    }
}

/// A steady rate, with bursts of up to one second's worth.
pub(super) struct Rate {
    pub per_second: u32,
    /// When everything taken so far would have been sent at exactly the rate.
    caught_up_at: Mutex<Instant>,
}

impl Rate {
    /// Takes one, or says when one will be free.
    pub fn take(&self) -> Result<(), Instant> {
        let (now, burst) = (Instant::now(), Duration::from_secs(1));
        let mut caught_up_at = self.caught_up_at.lock();
        let next = now.max(*caught_up_at) + burst / self.per_second;
        if next > now + burst {
            return Err(next - burst);
        }
        *caught_up_at = next;
        Ok(())
    }
}

/// Each with the time that it was last seen in use.
type Known = HashMap<Arc<str>, (Arc<Tenant>, Instant)>;

#[derive(Default)]
pub(super) struct Tenants(Mutex<Known>);

impl Tenants {
    pub fn get(&self, owner: &Arc<str>, limits: &Limits) -> Arc<Tenant> {
        let (mut known, now) = (self.0.lock(), Instant::now());
        // Only before the map would grow, which keeps the cost of each call constant.
        if known.len() == known.capacity() {
            known.retain(|_, (tenant, seen)| {
                *seen = if Arc::strong_count(tenant) > 1 { now } else { *seen };
                now < *seen + MEMORY
            });
        }
        let (tenant, seen) =
            known.entry(owner.clone()).or_insert_with(|| (Tenant::new(limits).into(), now));
        *seen = now;
        tenant.clone()
    }
}

impl Tenant {
    pub(super) fn new(limits: &Limits) -> Self {
        let now = Instant::now();
        let request_bytes = limits
            .in_flight_bytes
            .0
            .max(Limits::default().in_flight_bytes.0)
            .max(limits.request_bytes.0);
        Self {
            connections: Allowance::new(
                limits.connections_per_identity,
                "connections for each identity (limits.connections_per_identity)",
            ),
            requests: Allowance::new(
                request_bytes,
                "bytes of requests under way for each identity",
            ),
            consumers: Allowance::new(
                limits.consumers_per_identity,
                "consumers for each identity (limits.consumers_per_identity)",
            ),
            in_flight: Arc::new(Semaphore::new(limits.in_flight_bytes_per_identity.0)),
            storing: Arc::new(Semaphore::new(limits.in_flight_bytes_per_identity.0)),
            buffer: Arc::new(Semaphore::new(limits.buffer_bytes_per_identity.0)),
            prefetch_memory: Arc::new(Semaphore::new(limits.prefetch_bytes_per_identity.0)),
            spill: Allowance::new(
                limits.spill_bytes_per_identity.0,
                "bytes of unsettled deliveries on disk for each identity \
                 (limits.spill_bytes_per_identity)",
            ),
            last_admitted: now.into(),
            rate: limits
                .publish_rate_per_identity
                .map(|per_second| Rate { per_second, caught_up_at: now.into() }),
            idempotency: Idempotency::new(limits.idempotency_keys),
            duplicates: Duplicates::default(),
        }
    }
}
