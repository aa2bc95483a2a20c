//! The only user of lapin: connections, publishing, consuming and topology.

mod connection;
mod consume;
mod error;
mod mailbox;
mod publish;
mod reply_address;
mod topology;
mod vhost;
pub mod wire;

pub use connection::{Connector, FirstContact, Owner, UNSENT_WAIT, VhostKey, VhostState, detached};
pub use consume::{Arrival, Incoming, PRIORITY, Settlement, Subscription, SubscriptionSpec};
pub use mailbox::Mailbox;
pub use publish::{Fence, Outgoing, Publisher, Sending, Verdict};
pub use topology::Declarer;
pub use vhost::{Brokers, Vhost, VhostTarget};
pub use wire::{Message, RawFields};
