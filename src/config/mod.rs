//! The only reader of settings, and of the files that they name.

mod binary_formats;
mod broker;
mod broker_tls;
mod credentials;
mod endpoint;
mod environment;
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

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

pub use broker::Profile;
pub use credentials::Credentials;
pub use endpoint::Endpoint;
pub use reload::watch_files;
pub use server_trust::ServerTrust;
pub use values::{List, Secret, duration};

use crate::model::fields::FieldLimits;

pub const DEFAULT_BROKER: &str = "default";

/// The settings in force, replaced whole when a file changes.
pub type LiveSettings = tokio::sync::watch::Receiver<Arc<Settings>>;

/// Settings that passed every check that needs no other module.
pub struct Settings {
    pub schema: schema::Schema,
    pub tls: schema::ServerTls,
    pub profiles: BTreeMap<String, Arc<Profile>>,
    /// What was ignored, for whoever loaded the settings to show.
    pub warnings: Vec<String>,
    file: Option<std::path::PathBuf>,
}

impl Settings {
    /// The effective settings as TOML, with secrets hidden.
    pub fn render(&self) -> String {
        toml::to_string(&self.schema).expect("settings that came from TOML can be written as TOML")
    }
}

impl schema::Limits {
    pub fn fields(&self) -> FieldLimits {
        FieldLimits { bytes: self.header_bytes.0, depth: self.header_depth }
    }
}

/// Names the setting or file and what is wrong with it, and never holds a secret.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

impl ConfigError {
    pub fn at(place: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self(format!("{place}: {cause}"))
    }
}

pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, ConfigError> {
    std::fs::read(path)
        .map_err(|error| ConfigError::at(format_args!("cannot read {}", path.display()), error))
}

pub fn read_text(path: &Path) -> Result<String, ConfigError> {
    decode_text(path, &read_bytes(path)?)
}

fn decode_text(path: &Path, bytes: &[u8]) -> Result<String, ConfigError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(ConfigError::at(path.display(), "is not UTF-8 text")),
    }
}
