//! When the broker or a client cannot keep up, memory follows the limits and not the backlog.

mod alarm;
mod consumers;
mod publishers;

use std::pin::pin;

use tokio::time::{sleep, timeout};

use crate::support::{Gateway, eventually, millis, secs};

/// Each test offers the gateway several times this much.
const ALLOWED_GROWTH: u64 = 48 << 20;

/// Runs `work`, and asserts that the gateway's resident memory stays near where it began.
async fn with_flat_memory<T>(gateway: &Gateway, work: impl Future<Output = T>) -> T {
    let before = gateway.process.rss();
    let mut work = pin!(work);
    loop {
        let finished = timeout(millis(50), &mut work).await;
        let growth = gateway.process.rss().saturating_sub(before);
        assert!(growth < ALLOWED_GROWTH, "memory grew by {} MiB", growth >> 20);
        if let Ok(output) = finished {
            return output;
        }
    }
}

/// Waits until a count has stood still for a second, which is all that back-pressure shows.
async fn until_steady(count: impl AsyncFn() -> usize) {
    eventually("the flow to stop", async || {
        let before = count().await;
        sleep(secs(1)).await;
        count().await == before
    })
    .await;
}
