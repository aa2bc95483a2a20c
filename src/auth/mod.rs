//! Who is calling, and what they may do.

mod caller;
mod identity;
mod revocation;
mod rules;
mod tls;
mod trust;

pub use caller::{Caller, LiveRules};
pub use identity::Identity;
pub use rules::{Access, Grants, Kind, Rules, Scope, Verb};
pub use tls::{CLIENT, Peer, ServerTls};
