//! The command line: the server itself, and a client of its API.

mod binding;
mod certs;
mod connection;
mod consume;
mod error;
mod exchange;
mod flags;
mod health;
mod mover;
mod outbox;
mod properties;
mod publish;
mod queue;
mod record;
mod safe_text;
mod server;
mod signals;
mod table;
mod terminal;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use error::{Exit, Result};

/// A gRPC gateway in front of RabbitMQ, and a client for it
#[derive(Parser)]
#[command(
    name = "rabbitgate",
    version,
    after_help = "\
Examples:
  rabbitgate serve --config rabbitgate.toml
  rabbitgate queue declare orders
  rabbitgate publish --queue orders hello
  rabbitgate consume --queue orders --count 1"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Only one is ever made, so its size does not matter.
#[allow(clippy::large_enum_variant)]
#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(server::Serve),
    /// Publish one message, or JSON Lines in bulk
    Publish(publish::Publish),
    /// Write messages to standard output, and acknowledge what was written
    Consume(consume::Consume),
    /// Move a queue's messages elsewhere, and acknowledge each only after its copy is confirmed
    Move(mover::Move),
    /// Declare, inspect, purge and delete queues
    Queue(queue::Queue),
    /// Declare, list and delete exchanges
    Exchange(exchange::Exchange),
    /// Route from an exchange to a queue or to another exchange
    #[command(after_help = "\
Examples:
  rabbitgate bind --exchange events --queue orders --routing-key 'order.*'
  rabbitgate bind --exchange reports --queue pdfs --header format=pdf")]
    Bind(binding::Binding),
    /// Remove a binding, given as it was to bind
    #[command(
        after_help = "Example:\n  rabbitgate unbind --exchange events --queue orders --routing-key 'order.*'"
    )]
    Unbind(binding::Binding),
    /// Inspect bindings
    Bindings(binding::Bindings),
    /// Manage the stored or delayed messages that the broker would not take
    Outbox(outbox::Outbox),
    /// Ask a gateway's admin port whether it is serving
    Health(health::Health),
    /// Make a development CA and issue certificates from it
    Certs(certs::Certs),
    /// Inspect the gateway's settings
    Config(server::Config),
    /// Write a completion script for a shell
    #[command(after_help = "Example:\n  source <(rabbitgate completions bash)")]
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
}

/// Runs the command in the process's arguments.
pub fn run() -> ExitCode {
    match Cli::try_parse() {
        Ok(cli) => cli.command.run().map_or_else(terminal::report, |()| ExitCode::SUCCESS),
        Err(usage) => {
            // A closed stream leaves nowhere to complain.
            let _ = usage.print();
            if usage.use_stderr() { ExitCode::from(Exit::Usage as u8) } else { ExitCode::SUCCESS }
        }
    }
}

impl Command {
    fn run(self) -> Result<()> {
        match self {
            Self::Serve(command) => command.run(),
            Self::Publish(command) => block_on(command.run()),
            Self::Consume(command) => block_on(command.run()),
            Self::Move(command) => block_on(command.run()),
            Self::Queue(command) => block_on(command.run()),
            Self::Exchange(command) => block_on(command.run()),
            Self::Bind(binding) => block_on(binding.bind()),
            Self::Unbind(binding) => block_on(binding.unbind()),
            Self::Bindings(command) => block_on(command.run()),
            Self::Outbox(command) => block_on(command.run()),
            Self::Health(command) => block_on(command.run()),
            Self::Certs(command) => command.run(),
            Self::Config(command) => command.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "rabbitgate", &mut script);
                terminal::print(script)
            }
        }
    }
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    // The worker answers the gateway's keepalives while this thread waits on a slow terminal.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .map_err(|error| Exit::System.because(format!("cannot start a runtime: {error}")))?;
    let result = runtime.block_on(command);
    // A write to a pipe that nobody reads may never return.
    runtime.shutdown_background();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_help_has_an_example_of_its_own_command() {
        let mut pending = vec![("rabbitgate".to_owned(), Cli::command())];
        while let Some((path, command)) = pending.pop() {
            let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(
                examples.starts_with("Example") && examples.contains(&path),
                "{path}: {examples}"
            );
            pending.extend(
                command
                    .get_subcommands()
                    .map(|sub| (format!("{path} {}", sub.get_name()), sub.clone())),
            );
        }
    }
}
