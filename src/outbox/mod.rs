//! STORED messages on disk: a log of checksummed records for each backlog, and one for parked ones.

mod backlog;
mod backlog_log;
mod folder;
mod migration;
mod parked_log;
mod segment;
mod store;

pub use backlog::{BacklogKey, BacklogReader};
pub use backlog_log::{Location, Stored};
pub use parked_log::Refused;
pub use store::Outbox;
