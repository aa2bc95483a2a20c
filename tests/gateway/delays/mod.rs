//! Delays under an operator's hand, across an upgrade, and after their target has refused them.

mod deletions;
mod parked;
mod policies;
mod prefetch;
mod released_layout;
mod worker;

use std::time::Duration;

/// How late a message may be on a machine that is busy with other tests. None may be early.
const LATENESS: Duration = Duration::from_secs(4);
