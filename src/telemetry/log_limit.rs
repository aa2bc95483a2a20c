//! Keeps one source of events from flooding the log.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

const LINES_PER_PERIOD: u32 = 20;
const PERIOD: Duration = Duration::from_secs(1);

const SHARED_LIMITS: usize = 256;

#[derive(Default)]
pub struct LogLimit(Mutex<Period>);

#[derive(Default)]
struct Period {
    started_at: Option<Instant>,
    written: u32,
    skipped: u64,
}

/// The right to write one line.
pub struct LogLine {
    /// How many were left out just before it, for the line to say.
    pub skipped: Option<u64>,
}

impl LogLimit {
    /// The same limit for the same `source`, such as an identity's denials on all its connections.
    /// There is a fixed number of them, so two sources may share one.
    pub fn of(source: impl Hash) -> &'static Self {
        static SHARED: LazyLock<(RandomState, [LogLimit; SHARED_LIMITS])> =
            LazyLock::new(|| (RandomState::new(), std::array::from_fn(|_| LogLimit::default())));
        let (hasher, limits) = &*SHARED;
        &limits[hasher.hash_one(source) as usize % SHARED_LIMITS]
    }
    pub fn next_line(&self) -> Option<LogLine> {
        let period = &mut *self.0.lock();
        if period.started_at.is_none_or(|start| start.elapsed() >= PERIOD) {
            (period.started_at, period.written) = (Some(Instant::now()), 0);
        }
        if period.written == LINES_PER_PERIOD {
            period.skipped += 1;
            return None;
        }
        period.written += 1;
        Some(LogLine {
            skipped: Some(std::mem::take(&mut period.skipped)).filter(|count| *count > 0),
        })
    }
}
