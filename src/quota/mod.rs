//! Every budget of an identity, and of the whole replica.

mod budget;
mod identity;
mod in_use;
mod per_identity;
mod rate;
mod recent_keys;

pub use budget::{Budget, Limit, Permit, Pool};
pub use identity::{Quota, Quotas};
pub use in_use::InUse;
pub use per_identity::PerIdentity;
pub use recent_keys::RecentKeys;
