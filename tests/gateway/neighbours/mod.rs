//! Whatever one identity does, the others go on working.
//!
//! These tests assert that a victim is served while the offender is still at it. How fast it is
//! served is printed, and left for the benchmark to judge.

mod broker_limits;
mod crowds;
mod denials;
mod load;
mod names;
mod stuck_queue;
mod victim;

use rabbitgate::pb::*;
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

/// A gateway on a new virtual host of the node. It never gives up on a confirm, so what is stuck
/// stays stuck however slow the machine is.
pub async fn on_node(node: &Node, settings: &str) -> Fixture {
    let vhost = node.vhost().await;
    let launch = Gateway::on(&vhost.url()).settings("brokers.default.confirm_timeout = '10m'");
    Fixture::of(launch.settings(settings).start().await, vhost).await
}

/// Declares a fanout exchange, and a queue of the same name that is bound to it.
pub async fn declare_route(amqp: &Amqp, name: &str) {
    amqp.declare_exchange(name, "fanout").await;
    amqp.declare(name, QueueType::Classic).await;
    amqp.bind(name, "", name).await;
}

/// Makes the exchange `stuck`, whose queue confirms nothing.
pub async fn declare_stuck_route(node: &Node, t: &Fixture) {
    declare_route(&t.amqp, "stuck").await;
    node.freeze_queue(&t.vhost.name, "stuck").await;
}

/// Starts a batch, all of which must be accepted if it is ever answered.
pub fn start_batch(client: &Client, requests: Vec<PublishRequest>) -> AbortOnDropHandle<()> {
    let client = client.clone();
    AbortOnDropHandle::new(tokio::spawn(async move {
        for verdict in client.publish_batch(requests).await {
            verdict.unwrap();
        }
    }))
}
