//! Publishing. Each identity has a confirm channel for each exchange that it uses, so a channel
//! error reaches only that identity's publishes to that exchange.

mod channel_task;
mod confirm;
mod in_flight;
mod pipeline;
mod publisher;
mod request;

pub use publisher::{Publisher, Publishers};
pub use request::{Fence, Outgoing, Sending, Verdict};
