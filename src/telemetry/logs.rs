//! Structured logs on standard error.

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::config::schema::{Log, LogFormat, LogLevel};

pub fn start_logs(settings: &Log) {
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
    let lines =
        fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    match settings.format {
        LogFormat::Text => ours.with(lines).init(),
        LogFormat::Json => ours.with(lines.json().flatten_event(true)).init(),
    }
}
