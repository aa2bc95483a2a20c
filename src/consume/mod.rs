//! The one consumer, behind Consume, ConsumeStream and Pull.

mod channel;
mod commands;
mod context;
mod control;
mod copies;
mod delivery;
mod duplicates;
mod exchange_watch;
mod ids;
mod losses;
mod options;
mod output;
mod plan;
mod pull;
mod queue_facts;
mod registry;
mod retry_policy;
mod settle;
mod settlement;
mod source;
mod spill;
mod stream;
mod streams;
mod subscriptions;
mod temporary;

pub use commands::consume_stream;
pub use context::SourceContext;
pub use control::Control;
pub use output::Responses;
pub use pull::Pulls;
pub use settle::Settler;
pub use streams::Streams;
pub use subscriptions::NamedSubscriptions;
