//! From the file and the environment to checked settings.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use toml::Table;

use super::{
    ConfigError, DEFAULT_BROKER, Profile,
    environment::Environment,
    limits::LEAST_MEMORY,
    read_text,
    schema::{Schema, ServerTls},
    typed,
};
use crate::model::{Failure, Quoted, fields::MAX_DEPTH};

/// Leaves room in AMQP's 128 KiB frame for the properties, and for headers that the broker adds.
const MAX_HEADER_BYTES: usize = 112 << 10;
/// The most that RabbitMQ can be set to take.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

const NO_TLS: &str = r#"no TLS files are set, and every client needs a certificate. Add:

[server.tls]
cert = "server.pem"
key = "server.key"
client_ca = "ca.pem"

`rabbitgate certs init --dir .` makes a set for development."#;

const NO_CLIENTS: &str = r#"no client rule is set, so every call would be denied. Add:

[[clients]]
identity = "spiffe://rabbitgate.dev/*"
configure = ["orders*"]
write = ["orders*"]
read = ["orders*"]

That identity matches what `rabbitgate certs issue NAME` makes."#;

const NO_BROKER: &str = r#"no default broker is set. Add:

[brokers.default]
urls = ["amqp://guest:guest@127.0.0.1:5672"]"#;

/// The settings in force, replaced whole when a file changes.
pub type LiveSettings = tokio::sync::watch::Receiver<Arc<Settings>>;

/// Settings that passed every check that needs no other module.
pub struct Settings {
    pub schema: Schema,
    pub tls: ServerTls,
    pub profiles: BTreeMap<String, Arc<Profile>>,
    /// What was ignored, for whoever loaded the settings to show.
    pub warnings: Vec<String>,
    pub(super) file: Option<PathBuf>,
}

impl Settings {
    /// The effective settings as TOML, with secrets hidden.
    pub fn render(&self) -> String {
        toml::to_string(&self.schema).expect("settings that came from TOML can be written as TOML")
    }

    /// An empty name is the default profile.
    pub fn profile(&self, name: &str) -> Result<&Arc<Profile>, Failure> {
        let name = if name.is_empty() { DEFAULT_BROKER } else { name };
        let profile = self.profiles.get(name);
        profile.ok_or_else(|| Failure::not_found(format!("there is no broker {}", Quoted(name))))
    }
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let mut table = file.map(parse_file).transpose()?.unwrap_or_default();
        let mut environment = Environment::apply(&mut table)?;
        let mut schema = typed::to_schema(table, &mut environment.overrides)?;
        let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
        let data_dir = schema.server.data_dir.as_mut();
        data_dir.into_iter().for_each(|path| *path = folder.join(&path));
        schema.files().for_each(|path| *path = folder.join(&path));

        let missing = [
            (schema.server.tls.is_none(), NO_TLS),
            (schema.clients.is_empty(), NO_CLIENTS),
            (!schema.brokers.contains_key(DEFAULT_BROKER), NO_BROKER),
        ];
        let advice: Vec<_> =
            missing.into_iter().filter_map(|(missing, advice)| missing.then_some(advice)).collect();
        let Some(tls) = schema.server.tls.clone().filter(|_| advice.is_empty()) else {
            return Err(ConfigError(advice.join("\n\n")));
        };
        check_ranges(&schema)?;

        let profiles = schema.brokers.iter().map(|(name, settings)| {
            let profile = Profile::new(name, settings)
                .map_err(|error| ConfigError::at(format_args!("brokers.{name}"), error))?;
            Ok((name.clone(), Arc::new(profile)))
        });
        let profiles = profiles.collect::<Result<_, ConfigError>>()?;
        let (mut warnings, file) = (environment.warnings, file.map(Path::to_owned));
        warnings.extend(schema.limits.overdraft());
        Ok(Self { schema, tls, profiles, warnings, file })
    }
}

impl Schema {
    /// Every file that the settings name.
    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let server = self.server.tls.iter_mut().flat_map(|tls| {
            let limited = tls.ca_limits.iter_mut().map(|limit| &mut limit.ca);
            [&mut tls.cert, &mut tls.key, &mut tls.client_ca]
                .into_iter()
                .chain(&mut tls.crl)
                .chain(limited)
        });
        let brokers = self.brokers.values_mut().flat_map(|broker| {
            let tls = broker.tls.iter_mut().flat_map(|tls| {
                [&mut tls.ca, &mut tls.trust_store, &mut tls.cert, &mut tls.key, &mut tls.key_store]
            });
            tls.chain([&mut broker.credentials_file]).flatten()
        });
        server.chain(brokers)
    }
}

fn parse_file(file: &Path) -> Result<Table, ConfigError> {
    let text = read_text(file)?;
    // The library's own message quotes the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = before.split(|byte| *byte == b'\n').count();
        ConfigError::at(format_args!("{} line {line}", file.display()), error.message())
    })
}

fn check_ranges(Schema { server, limits, .. }: &Schema) -> Result<(), ConfigError> {
    const ANY: usize = u32::MAX as usize;
    let millis = |duration: std::time::Duration| duration.as_millis() as usize;
    let ranges = [
        ("server.threads", server.threads.unwrap_or(1), 1..=1024),
        ("server.drain_time, in milliseconds,", millis(server.drain_time), 0..=ANY),
        ("server.keepalive, in milliseconds,", millis(server.keepalive), 100..=ANY),
        (
            "server.idle_notice_interval, in milliseconds,",
            millis(server.idle_notice_interval),
            10..=ANY,
        ),
        (
            "server.max_connection_age, in milliseconds,",
            server.max_connection_age.map_or(ANY, millis),
            100..=ANY,
        ),
        ("limits.memory", limits.memory.0, LEAST_MEMORY..=1 << 40),
        ("limits.stream_window_bytes", limits.stream_window_bytes.0, 64 << 10..=16 << 20),
        ("limits.message_bytes", limits.message_bytes.0, 1..=MAX_MESSAGE_BYTES),
        ("limits.header_bytes", limits.header_bytes.0, 1..=MAX_HEADER_BYTES),
        ("limits.header_depth", limits.header_depth, 1..=MAX_DEPTH),
        ("limits.batch_messages", limits.batch_messages, 1..=1 << 16),
        ("limits.buffer_bytes", limits.buffer_bytes.0, 1..=1 << 40),
        ("limits.buffer_bytes_per_identity", limits.buffer_bytes_per_identity.0, 1..=ANY),
        ("limits.request_bytes", limits.request_bytes.0, 1..=ANY),
        ("limits.in_flight_bytes", limits.in_flight_bytes.0, 1..=1 << 40),
        ("limits.in_flight_bytes_per_identity", limits.in_flight_bytes_per_identity.0, 1..=ANY),
        (
            "limits.publish_rate_per_identity",
            limits.publish_rate_per_identity.unwrap_or(1) as usize,
            1..=ANY,
        ),
        ("limits.connections", limits.connections, 1..=ANY),
        ("limits.connections_per_identity", limits.connections_per_identity, 1..=ANY),
        ("limits.handshakes", limits.handshakes, 1..=ANY),
        ("limits.handshake_timeout, in milliseconds,", millis(limits.handshake_timeout), 1..=ANY),
        ("limits.calls_per_connection", limits.calls_per_connection as usize, 1..=ANY),
        ("limits.consumers_per_identity", limits.consumers_per_identity, 1..=ANY),
        ("limits.default_prefetch", limits.default_prefetch.into(), 1..=ANY),
        ("limits.temporary_queue_messages", limits.temporary_queue_messages as usize, 1..=ANY),
        (
            "limits.temporary_queue_expiry, in milliseconds,",
            millis(limits.temporary_queue_expiry),
            1..=ANY,
        ),
        ("limits.idempotency_keys", limits.idempotency_keys, 1..=ANY),
    ];
    match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
        Some((name, value, range)) => Err(ConfigError(format!(
            "{name} is {value}; it must be from {} to {}",
            range.start(),
            range.end()
        ))),
        None => Ok(()),
    }
}
