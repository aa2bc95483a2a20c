//! Logs, metrics and traces.

mod log_limit;
mod logs;
mod metrics;
mod traces;

pub use log_limit::{LogLimit, LogLine};
pub use logs::Logs;
pub use metrics::{BrokerMetrics, Counted, METRICS};
pub use traces::{TraceContext, Traces};
