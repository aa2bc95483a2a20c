//! The stages of shutdown, which every service watches.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Clone, Default)]
pub struct Shutdown {
    /// No new consumers; the open ones finish what they hold.
    pub draining: CancellationToken,
    /// Nothing new at all.
    pub stopping: CancellationToken,
    /// Work that shutdown waits for.
    pub unfinished: TaskTracker,
}
