//! Validated names, messages, patterns and errors. No I/O.

pub mod body;
mod digest;
mod escape;
mod failure;
pub mod fields;
mod in_use;
pub mod json;
pub mod names;
mod pattern;
mod phash2;
pub mod properties;
pub mod time;
pub mod topology;
mod window;

pub use digest::{Digest, digest};
pub use escape::escape;
pub use failure::{Failure, Fault, Quoted, Result, reason_name};
pub use in_use::InUse;
pub use pattern::Patterns;
pub use phash2::phash2;
pub use window::Window;
