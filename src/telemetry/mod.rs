//! Logs, metrics and traces.

mod logs;
mod metrics;
mod traces;

pub use logs::start_logs;
pub use metrics::{BrokerMetrics, Counted, METRICS};
pub use traces::{TraceContext, Traces};
