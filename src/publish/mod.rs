//! The one publish path: admission, routing keys, guarantees, idempotency and the backlogs' senders.

mod admission;
mod backlog;
mod catalog;
mod idempotency;
mod named;
mod parked;
mod prepare;
mod routing_key;
mod rpc;
mod session;
mod target;
mod vhost_publisher;
pub mod wait_queues;

pub use backlog::Backlogs;
pub use catalog::NamedPublishers;
pub use parked::{ParkedStored, check_may_retry, visible_owner};
pub use rpc::{PublishService, Received};
pub use session::PublishPath;
pub use target::Targets;
pub use vhost_publisher::VhostPublisher;
pub use wait_queues::WaitQueues;
