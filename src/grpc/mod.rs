//! Thin tonic services, the listeners that serve them, and the one mapping from errors to statuses.

mod admin;
pub mod codec;
mod entries;
mod health;
mod limited_body;
mod listener;
mod services;
mod status;

pub use admin::serve_admin;
pub use health::Health;
pub use listener::Listener;
