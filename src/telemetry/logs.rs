//! Structured logs on standard error.

use std::io::{self, Write};

use tracing::Level;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::{
    config::schema::{Log, LogFormat, LogLevel},
    model::escape,
};

/// Lines that may wait for standard error. Later ones are dropped, so that nothing waits for it.
const WAITING_LINES: usize = 4096;

/// Dropping it writes what is still waiting, for up to a second.
pub struct Logs {
    dropped: ErrorCounter,
    _writer: WorkerGuard,
}

/// Gets one whole event at each write, so that nothing in it can start a line or drive a terminal.
struct EscapedLine;

impl Write for EscapedLine {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = escape(String::from_utf8_lossy(event).trim_end(), &[]) + "\n";
        io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Logs {
    pub fn dropped_lines(&self) -> impl Fn() -> usize + use<> {
        let dropped = self.dropped.clone();
        move || dropped.dropped_lines()
    }

    pub fn start(settings: &Log) -> Self {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(WAITING_LINES)
            .thread_name("log")
            .finish(EscapedLine);
        let logs = Self { dropped: writer.error_counter(), _writer: guard };
        let level = match settings.level {
            LogLevel::Error => Level::ERROR,
            LogLevel::Warn => Level::WARN,
            LogLevel::Info => Level::INFO,
            LogLevel::Debug => Level::DEBUG,
            LogLevel::Trace => Level::TRACE,
        };
        // Libraries stay silent: theirs can hold frames, and so passwords and bodies.
        let ours = tracing_subscriber::registry()
            .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
        let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
        match settings.format {
            LogFormat::Text => ours.with(lines).init(),
            LogFormat::Json => ours.with(lines.json().flatten_event(true)).init(),
        }
        logs
    }
}
