//! The only reader of settings, and of the files that they name.

mod binary_formats;
mod broker;
mod broker_tls;
mod credentials;
mod endpoint;
mod environment;
mod error;
mod files;
mod limits;
mod load;
pub mod named;
pub mod pem;
pub mod profile;
mod reload;
pub mod schema;
mod server_trust;
pub mod tls_errors;
mod typed;
mod values;

pub use broker::Profile;
pub use credentials::Credentials;
pub use endpoint::Endpoint;
pub use error::ConfigError;
use files::{decode_text, read_bytes, read_text};
pub use limits::Limits;
pub use load::{LiveSettings, Settings};
pub use reload::watch_files;
pub use schema::DEFAULT_BROKER;
pub use server_trust::{ServerTrust, crypto};
pub use values::{List, Secret, duration};
