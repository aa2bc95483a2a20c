//! Opening connections, keeping them apart by identity, and lending their channels.

mod channel_limit;
mod connector;
mod lease;
mod pool;
mod socket;
mod state;

pub use connector::{Connector, UNSENT_WAIT, VhostKey, detached};
pub(super) use lease::Lease;
pub use pool::{Owner, Pool, Seat};
pub(super) use socket::{BROKER, Connection};
pub(super) use state::Role;
pub use state::{FirstContact, VhostState};
