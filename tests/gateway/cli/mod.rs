//! The command line, typed into a shell.

mod certs;
mod connection;
mod consume;
mod documents;
mod failed_lines;
mod moving;
mod outbox;
mod publish;
mod server;
mod shell;
mod system_package;
mod topology;
mod wording;

use rabbitgate::pb::QueueType;

use self::shell::Shell;
use crate::support::Fixture;

/// A gateway with an empty queue `jobs`, and a shell that is set up to use it.
async fn with_jobs() -> (Fixture, Shell) {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let shell = Shell::for_gateway(&t.gateway);
    (t, shell)
}
