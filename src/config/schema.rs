//! The settings as people write them, with their defaults.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    named::{PublisherSettings, SubscriptionSettings},
    profile::BrokerSettings,
    values::{ByteSize, List, any_case, duration, listen_address},
};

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

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// One body.
    pub message_bytes: ByteSize,
    /// The headers of one message, or the arguments of one call, as AMQP encodes them.
    pub header_bytes: ByteSize,
    /// Nesting of tables and arrays; at most 16.
    pub header_depth: usize,
    /// Messages in one batch or stream request.
    pub batch_messages: usize,
    /// One gRPC request.
    pub request_bytes: ByteSize,
    /// Publishes accepted and not yet confirmed or stored.
    pub in_flight_bytes: ByteSize,
    pub in_flight_bytes_per_identity: ByteSize,
    /// Messages a second. Unset is unlimited.
    pub publish_rate_per_identity: Option<u32>,
    pub connections: usize,
    pub connections_per_identity: usize,
    /// TLS handshakes under way.
    pub handshakes: usize,
    #[serde(with = "duration")]
    pub handshake_timeout: Duration,
    /// Concurrent calls on one connection.
    pub calls_per_connection: u32,
    /// Sources being consumed, Pulls with unsettled deliveries included.
    pub consumers_per_identity: usize,
    pub default_prefetch: u16,
    /// Unsettled deliveries kept in memory; the rest wait in a temporary file.
    pub prefetch_bytes: ByteSize,
    pub prefetch_bytes_per_identity: ByteSize,
    pub prefetch_bytes_per_source: ByteSize,
    /// Those temporary files. A source that would pass it ends with LIMIT_REACHED.
    pub spill_bytes: ByteSize,
    pub spill_bytes_per_identity: ByteSize,
    /// The temporary queue of an exchange source.
    pub temporary_queue_messages: u32,
    pub temporary_queue_bytes: ByteSize,
    #[serde(with = "duration")]
    pub temporary_queue_expiry: Duration,
    /// BUFFERED messages.
    pub buffer_bytes: ByteSize,
    pub buffer_bytes_per_identity: ByteSize,
    /// STORED messages, parked ones included.
    pub outbox_bytes: ByteSize,
    pub outbox_bytes_per_identity: ByteSize,
    /// Idempotency keys remembered for each identity.
    pub idempotency_keys: usize,
}

impl Default for Limits {
    fn default() -> Self {
        const MIB: usize = 1 << 20;
        Self {
            message_bytes: ByteSize(16 * MIB),
            header_bytes: ByteSize(64 << 10),
            header_depth: 16,
            batch_messages: 10_000,
            request_bytes: ByteSize(32 * MIB),
            in_flight_bytes: ByteSize(256 * MIB),
            in_flight_bytes_per_identity: ByteSize(32 * MIB),
            publish_rate_per_identity: None,
            connections: 4096,
            connections_per_identity: 2048,
            handshakes: 1024,
            handshake_timeout: Duration::from_secs(10),
            calls_per_connection: 2048,
            consumers_per_identity: 4096,
            default_prefetch: 32,
            prefetch_bytes: ByteSize(256 * MIB),
            prefetch_bytes_per_identity: ByteSize(64 * MIB),
            prefetch_bytes_per_source: ByteSize(32 * MIB),
            spill_bytes: ByteSize(8192 * MIB),
            spill_bytes_per_identity: ByteSize(2048 * MIB),
            temporary_queue_messages: 100_000,
            temporary_queue_bytes: ByteSize(256 * MIB),
            temporary_queue_expiry: Duration::from_secs(300),
            buffer_bytes: ByteSize(256 * MIB),
            buffer_bytes_per_identity: ByteSize(64 * MIB),
            outbox_bytes: ByteSize(4096 * MIB),
            outbox_bytes_per_identity: ByteSize(1024 * MIB),
            idempotency_keys: 100_000,
        }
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
    List(vec![super::DEFAULT_BROKER.into()])
}
