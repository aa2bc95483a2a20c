//! When a few waiting deliveries should wait for more.
//!
//! A client that acks one response at a time makes room for one response of the same size. Left
//! alone, its responses split and never merge, until each call settles a single delivery.

use std::time::Duration;

use tokio::time::Instant;

/// The part of the client's turnaround that a delivery may wait, and so the most that it can lose.
const TURNAROUND_SHARE: u32 = 8;
const LONGEST_WAIT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Batching {
    /// From a delivery's arrival to its settlement. Unset until the client settles several at once,
    /// since only such a client gains from larger responses.
    turnaround: Option<Duration>,
    since: Option<Instant>,
}

impl Batching {
    pub fn note_settlement(&mut self, count: usize, received_at: Instant, now: Instant) {
        if count > 1 || self.turnaround.is_some() {
            self.turnaround = Some(now - received_at);
        }
    }

    /// The end of the wait, which starts at the first call after a reset. `None` once it is over.
    pub fn deadline(&mut self, now: Instant) -> Option<Instant> {
        let wait = LONGEST_WAIT.min(self.turnaround? / TURNAROUND_SHARE);
        Some(*self.since.get_or_insert(now) + wait).filter(|deadline| now < *deadline)
    }

    pub fn reset(&mut self) {
        self.since = None;
    }
}
