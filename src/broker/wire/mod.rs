//! AMQP's bytes: the stream under lapin, and messages in lapin's form.

pub mod frames;
mod gate;
mod message;
mod repair;
pub(super) mod transport;
pub(super) mod values;
pub(super) mod version;

pub(super) use gate::InboundGate;
pub use message::{Message, RawFields};
