//! Sending STORED and BUFFERED messages on, until the broker has confirmed them.

mod order;
mod queue;
mod task;

pub use task::Backlogs;
