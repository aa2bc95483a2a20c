//! The listeners, thin services, and the one mapping from failures to statuses.

mod admin;
mod entries;
mod health;
mod listener;
mod parked;
mod requests;
mod responses;
mod routes;
mod status;

pub use admin::serve_admin;
pub use health::Health;
pub use listener::{Listener, ListenerSettings};
pub use parked::ParkedService;
pub use routes::{Routes, Services};
