//! Validated names, messages, patterns and errors. No I/O.

pub mod body;
mod digest;
mod escape;
mod failure;
pub mod fields;

pub mod json;
pub mod names;
mod pattern;
mod phash2;
pub mod properties;
pub mod time;
pub mod topology;

pub use digest::{Digest, digest};
pub use escape::escape;
pub use failure::{Failure, Fault, Quoted, Result, reason_name};

pub use pattern::Patterns;
pub use phash2::phash2;
