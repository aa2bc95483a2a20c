//! `[brokers.NAME]`: where a broker is, and how to log in.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::values::{List, Secret, SecretUrl, any_case, duration};

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct BrokerSettings {
    /// Either these or `hosts`.
    pub urls: List<SecretUrl>,
    /// `host` or `host:port`. They use TLS if the profile has a `tls` table.
    pub hosts: List<String>,
    pub port: Option<u16>,
    /// These three replace what the URLs say.
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub vhost: Option<String>,
    /// Other virtual hosts that a call may choose.
    pub vhosts: List<String>,
    /// Put before every virtual host but `/`.
    pub vhost_prefix: String,
    /// `key = value` lines that replace the user and password; read at every attempt.
    pub credentials_file: Option<PathBuf>,
    pub credentials_user_key: String,
    pub credentials_password_key: String,
    #[serde(deserialize_with = "any_case")]
    pub auth: Auth,
    #[serde(with = "duration")]
    pub heartbeat: Duration,
    #[serde(with = "duration")]
    pub connection_timeout: Duration,
    /// The longest pause between attempts.
    #[serde(with = "duration")]
    pub reconnect_interval: Duration,
    /// Off, a lost connection ends its consumers, and no call waits for a new one.
    pub recovery: bool,
    /// A publish unconfirmed for this long is OUTCOME_UNKNOWN.
    #[serde(with = "duration")]
    pub confirm_timeout: Duration,
    /// The broker's own setting of that name, which AMQP does not announce.
    #[serde(with = "duration")]
    pub consumer_timeout: Duration,
    /// Off, delays and retries are UNSUPPORTED and their queues are not looked for.
    pub delays: bool,
    /// Exchange types that the broker's plugins add.
    pub exchange_types: List<String>,
    /// The management API, such as `http://127.0.0.1:15672`, for the List calls.
    pub management_url: Option<SecretUrl>,
    pub tls: Option<BrokerTls>,
}

impl Default for BrokerSettings {
    fn default() -> Self {
        Self {
            urls: List::default(),
            hosts: List::default(),
            port: None,
            user: None,
            password: None,
            vhost: None,
            vhosts: List::default(),
            vhost_prefix: String::new(),
            credentials_file: None,
            credentials_user_key: "username".into(),
            credentials_password_key: "password".into(),
            auth: Auth::Plain,
            heartbeat: Duration::from_secs(10),
            connection_timeout: Duration::from_secs(5),
            reconnect_interval: Duration::from_secs(2),
            recovery: true,
            confirm_timeout: Duration::from_secs(30),
            consumer_timeout: Duration::from_secs(30 * 60),
            delays: true,
            exchange_types: List::default(),
            management_url: None,
            tls: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Auth {
    Plain,
    /// SASL EXTERNAL: the client certificate is the login.
    External,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct BrokerTls {
    /// PEM. With this or `trust_store`, the system's roots are not trusted.
    pub ca: Option<PathBuf>,
    /// PKCS#12.
    pub trust_store: Option<PathBuf>,
    pub trust_store_password: Option<Secret>,
    /// PEM.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// PKCS#12, in place of `cert` and `key`.
    pub key_store: Option<PathBuf>,
    pub key_store_password: Option<Secret>,
    pub min_version: TlsVersion,
    /// The name that the broker's certificate must have. Unset is the host.
    pub server_name: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "toml::Value")]
pub enum TlsVersion {
    #[default]
    #[serde(rename = "1.2")]
    V1_2,
    #[serde(rename = "1.3")]
    V1_3,
}

/// An unquoted `1.3` works too.
impl TryFrom<toml::Value> for TlsVersion {
    type Error = &'static str;

    fn try_from(version: toml::Value) -> Result<Self, Self::Error> {
        match version.as_str().unwrap_or(&version.to_string()) {
            "1.2" => Ok(Self::V1_2),
            "1.3" => Ok(Self::V1_3),
            _ => Err("expected \"1.2\" or \"1.3\""),
        }
    }
}
