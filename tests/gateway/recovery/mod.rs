//! Brokers, links and clients that fail, loudly or in silence.

mod credentials;
mod links;
mod nodes;
mod stalls;

use std::time::Duration;

/// Added to each promised time, because other tests and booting brokers share the machine.
const SLACK: Duration = Duration::from_secs(2);
