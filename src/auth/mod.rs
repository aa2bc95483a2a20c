//! Who is calling, and what they may do.

mod caller;
mod identity;
mod rules;
mod tls;

pub use caller::{Caller, LiveRules};
pub use identity::Identity;
pub use rules::{Access, Grants, Kind, Rules, Scope, Verb};
pub use tls::{Peer, ServerTls};
