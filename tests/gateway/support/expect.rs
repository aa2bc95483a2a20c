//! Waiting and asserting.

use std::{fmt::Debug, time::Duration};

use rabbitgate::pb::Reason;
use tokio::time::{sleep, timeout};
use tonic::Status;

/// How long anything may take on a busy machine before a test gives up on it.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Panics, naming `what`, unless the future finishes within the limit.
pub async fn within<T>(limit: Duration, what: &str, future: impl Future<Output = T>) -> T {
    timeout(limit, future).await.unwrap_or_else(|_| panic!("waited {limit:?} for: {what}"))
}

/// Polls until it holds: `eventually("a log line", async || gateway.logs().contains("x")).await`.
/// Wrap it in [`within`] for a tighter limit than [`PATIENCE`].
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(millis(20)).await;
        }
    };
    within(PATIENCE, what, poll).await;
}

/// The `rabbitgate-reason` trailer; unspecified if the status has none.
pub fn reason(status: &Status) -> Reason {
    let name = status.metadata().get("rabbitgate-reason").and_then(|name| name.to_str().ok());
    name.and_then(|name| Reason::from_str_name(&format!("REASON_{name}"))).unwrap_or_default()
}

/// Asserts a failure for that reason whose message contains `mentions`, and returns it.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, Status>, why: Reason, mentions: &str) -> Status {
    let status = match result {
        Ok(value) => panic!("expected {why:?} mentioning {mentions:?}, got {value:?}"),
        Err(status) => status,
    };
    assert_eq!(reason(&status), why, "expected a mention of {mentions:?} in {status:?}");
    assert!(status.message().contains(mentions), "no mention of {mentions:?} in {status:?}");
    status
}
