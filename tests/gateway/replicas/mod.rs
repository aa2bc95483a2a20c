//! Gateways that share nothing but the broker.

mod forwarding;
mod haproxy;
mod rolling_restart;

pub use self::{forwarding::an_alarm_makes_forwarding_fail_fast, haproxy::Haproxy};
use crate::support::*;

/// Another gateway that accepts the same certificates.
async fn replica_of(gateway: &Gateway, broker_url: &str) -> Gateway {
    Gateway::on(broker_url).trusting(&gateway.pki).start().await
}
