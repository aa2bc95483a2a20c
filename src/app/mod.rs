//! Wiring, reloading and the order of shutdown.

mod reload;
mod serve;
mod wiring;

pub use reload::check;
pub use serve::{ServeError, serve};
