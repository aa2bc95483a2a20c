//! Keeps one source of events from flooding the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LINES_PER_PERIOD: u32 = 20;
const PERIOD: Duration = Duration::from_secs(1);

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
