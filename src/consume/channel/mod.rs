//! One channel of a source: its unsettled deliveries, and the task that alone touches them.

mod batching;
mod dispatch;
mod job;
mod progress;
mod state;
mod stopping;
mod task;
mod unsettled;

pub use progress::Progress;
pub use task::{Detached, run};
