//! The settings as people write them, with their defaults.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    limits::Limits,
    named::{PublisherSettings, SubscriptionSettings},
    profile::BrokerSettings,
    values::{List, any_case, duration, listen_address},
};

pub const DEFAULT_BROKER: &str = "default";

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schema {
    pub server: Server,
    pub log: Log,
    pub tracing: Tracing,
    pub limits: Limits,
    pub brokers: BTreeMap<String, BrokerSettings>,
    pub publishers: BTreeMap<String, PublisherSettings>,
    pub subscriptions: BTreeMap<String, SubscriptionSettings>,
    pub clients: Vec<ClientRule>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    #[serde(deserialize_with = "listen_address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "listen_address")]
    pub admin_listen: SocketAddr,
    /// Turns the outbox on.
    pub data_dir: Option<PathBuf>,
    #[serde(with = "duration")]
    pub drain_time: Duration,
    /// A client that answers nothing for this long is disconnected.
    #[serde(with = "duration")]
    pub keepalive: Duration,
    /// A connection this old is told to make its next calls on a new one. Unset is never.
    #[serde(with = "duration")]
    pub max_connection_age: Option<Duration>,
    /// Between HEARTBEAT notices on an idle consumer.
    #[serde(with = "duration")]
    pub idle_notice_interval: Duration,
    /// Unset is half of the cores, at least one.
    pub threads: Option<usize>,
    pub tls: Option<ServerTls>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 50051).into(),
            admin_listen: ([127, 0, 0, 1], 9090).into(),
            data_dir: None,
            drain_time: Duration::from_secs(25),
            keepalive: Duration::from_secs(30),
            max_connection_age: None,
            idle_notice_interval: Duration::from_secs(15),
            threads: None,
            tls: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
    pub crl: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ca_limits: Vec<CaLimit>,
}

/// The CAs in the file `ca` vouch only for names that match `identities`.
#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CaLimit {
    pub ca: PathBuf,
    pub identities: List<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    #[serde(deserialize_with = "any_case")]
    pub level: LogLevel,
    #[serde(deserialize_with = "any_case")]
    pub format: LogFormat,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    #[serde(alias = "warning")]
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tracing {
    /// An OTLP/gRPC collector, such as `http://127.0.0.1:4317`. Unset exports nothing.
    pub otlp_endpoint: Option<String>,
    pub service_name: String,
}

impl Default for Tracing {
    fn default() -> Self {
        Self { otlp_endpoint: None, service_name: "rabbitgate".into() }
    }
}

/// What the identities that match `identity` may do. Every list holds globs.
#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ClientRule {
    #[serde(default)]
    pub identity: String,
    #[serde(default)]
    pub configure: List<String>,
    #[serde(default)]
    pub write: List<String>,
    #[serde(default)]
    pub read: List<String>,
    /// Unset allows every key.
    pub routing_keys: Option<List<String>>,
    #[serde(default = "default_broker")]
    pub brokers: List<String>,
    /// Unset allows only each profile's own virtual host.
    pub vhosts: Option<List<String>>,
    #[serde(default)]
    pub publishers: List<String>,
    #[serde(default)]
    pub subscriptions: List<String>,
    /// May manage every identity's parked messages.
    #[serde(default)]
    pub outbox: bool,
}

fn default_broker() -> List<String> {
    List(vec![DEFAULT_BROKER.into()])
}
