//! From the file and the environment to checked settings.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use toml::{Table, Value};

use super::{ConfigError, DEFAULT_BROKER, Profile, Settings, read_text, schema::Schema};
use crate::model::fields::MAX_DEPTH;

const ENV_PREFIX: &str = "RABBITGATE_";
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
identity = "spiffe://example.org/orders/*"
configure = ["orders*"]
write = ["orders*"]
read = ["orders*"]"#;

const NO_BROKER: &str = r#"no default broker is set. Add:

[brokers.default]
urls = ["amqp://guest:guest@127.0.0.1:5672"]"#;

impl Settings {
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let mut table = file.map(parse_file).transpose()?.unwrap_or_default();
        apply_environment(&mut table)?;
        let mut schema = deserialize(&table)?;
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
        Ok(Self { schema, tls, profiles, file: file.map(Path::to_owned) })
    }
}

impl Schema {
    /// Every file that the settings name.
    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let server = self.server.tls.iter_mut().flat_map(|tls| {
            [&mut tls.cert, &mut tls.key, &mut tls.client_ca].into_iter().chain(&mut tls.crl)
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

/// `RABBITGATE_SERVER__LISTEN` sets `server.listen`. A value in brackets is a TOML list.
fn apply_environment(table: &mut Table) -> Result<(), ConfigError> {
    for (variable, text) in std::env::vars_os() {
        let variable = variable.to_string_lossy();
        let Some(path) = variable.strip_prefix(ENV_PREFIX).map(str::to_lowercase) else { continue };
        // The others, such as RABBITGATE_CONFIG, belong to the command line.
        if !path.contains("__") && path != "clients" {
            continue;
        }
        let text =
            text.into_string().map_err(|_| ConfigError::at(&variable, "is not UTF-8 text"))?;
        let value = text.parse().ok().filter(Value::is_array).unwrap_or(Value::String(text));
        let (parents, last) = path.rsplit_once("__").unwrap_or(("", &path));
        let parent = parents
            .split_terminator("__")
            .try_fold(&mut *table, |table, key| {
                table.entry(key).or_insert_with(|| Table::new().into()).as_table_mut()
            })
            .ok_or_else(|| {
                ConfigError::at(&variable, "names a key inside a setting that is not a table")
            })?;
        parent.insert(last.into(), value);
    }
    Ok(())
}

/// The `config` crate converts the environment's text to numbers, and names the key in its errors.
fn deserialize(table: &Table) -> Result<Schema, ConfigError> {
    let merged = config::File::from_str(&table.to_string(), config::FileFormat::Toml);
    config::Config::builder()
        .add_source(merged)
        .build()
        .and_then(config::Config::try_deserialize)
        .map_err(|error| ConfigError(without_quoted_value(&error.to_string())))
}

/// A type error quotes the misplaced value, which may be a URL or a password.
fn without_quoted_value(message: &str) -> String {
    match (message.split_once("string \""), message.rsplit_once("\", expected")) {
        (Some((before, _)), Some((_, after))) => format!("{before}string, expected{after}"),
        _ => message.into(),
    }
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
        ("limits.message_bytes", limits.message_bytes.0, 1..=MAX_MESSAGE_BYTES),
        ("limits.header_bytes", limits.header_bytes.0, 1..=MAX_HEADER_BYTES),
        ("limits.header_depth", limits.header_depth, 1..=MAX_DEPTH),
        ("limits.batch_messages", limits.batch_messages, 1..=1 << 16),
        ("limits.buffer_bytes", limits.buffer_bytes.0, 1..=ANY),
        ("limits.buffer_bytes_per_identity", limits.buffer_bytes_per_identity.0, 1..=ANY),
        ("limits.request_bytes", limits.request_bytes.0, 1..=ANY),
        ("limits.in_flight_bytes", limits.in_flight_bytes.0, 1..=ANY),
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
