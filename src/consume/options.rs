//! A source as it was asked for, checked and with its defaults.

use std::time::Duration;

use encoding_rs::Encoding;

use super::{duplicates::MAX_WINDOW, retry_policy::RetryPolicy};
use crate::{
    auth::{Access, Grants, Scope, Verb},
    config::Limits,
    model::{
        Failure, Result, body,
        fields::{self, Fields},
        names, time,
        topology::{self, STREAM_OFFSET},
    },
    pb::{
        self, ConsumeOptions, StreamPosition, field_value::Kind, source, stream_offset::Position,
    },
};

/// gRPC's usual receive limit.
const DEFAULT_RESPONSE_BYTES: usize = 4 << 20;
/// Room for a delivery with no message.
const MIN_RESPONSE_BYTES: u32 = 1024;
const MAX_ROUTING_KEYS: usize = 1000;
pub(super) const DEFAULT_PULL_DEADLINE: Duration = Duration::from_secs(30);

pub enum Origin {
    Queue(String),
    Exchange { name: String, routing_keys: Vec<String>, arguments: Fields, has_default_key: bool },
}

pub struct Options {
    pub origin: Origin,
    pub prefetch: u16,
    pub auto_ack: bool,
    pub max_batch: usize,
    pub max_response_bytes: usize,
    pub charset: Option<&'static Encoding>,
    pub ack_deadline: Option<Duration>,
    pub retry: RetryPolicy,
    pub deduplication: Option<pb::Deduplication>,
    pub offset: Option<pb::FieldValue>,
    pub exclusive: bool,
    pub arguments: Fields,
    /// For Pull: everything that is delivered has to fit in one response.
    pub single_response: bool,
}

/// Gives each option that is unset its value in `defaults`.
pub(super) fn with_defaults(
    options: Option<ConsumeOptions>,
    defaults: &ConsumeOptions,
) -> ConsumeOptions {
    let (own, defaults) = (options.unwrap_or_default(), defaults.clone());
    let or = |own: u32, default: u32| if own == 0 { default } else { own };
    ConsumeOptions {
        prefetch: or(own.prefetch, defaults.prefetch),
        auto_ack: own.auto_ack.or(defaults.auto_ack),
        max_batch: or(own.max_batch, defaults.max_batch),
        max_response_bytes: or(own.max_response_bytes, defaults.max_response_bytes),
        charset: own.charset.or(defaults.charset),
        ack_deadline: own.ack_deadline.or(defaults.ack_deadline),
        retry: own.retry.or(defaults.retry),
        deduplication: own.deduplication.or(defaults.deduplication),
        offset: own.offset.or(defaults.offset),
        exclusive: own.exclusive.or(defaults.exclusive),
        arguments: defaults.arguments.into_iter().chain(own.arguments).collect(),
    }
}

impl Options {
    pub fn new(source: pb::Source, limits: &Limits) -> Result<Self> {
        let asked = source.options.unwrap_or_default();
        let out_of_range = |field: &str, value: u32, range: &str| {
            Failure::invalid(format!("{field} is {value}; it must be {range}"))
        };
        limits.fields().check("options.arguments", &asked.arguments)?;
        if asked.arguments.contains_key(STREAM_OFFSET) {
            return Err(Failure::invalid(
                "options.arguments[\"x-stream-offset\"] has a field of its own; set options.offset",
            ));
        }
        if let Some(pb::Deduplication { window, .. }) =
            asked.deduplication.filter(|settings| settings.window > MAX_WINDOW)
        {
            return Err(out_of_range(
                "options.deduplication.window",
                window,
                &format!("at most {MAX_WINDOW}"),
            ));
        }
        let ack_deadline =
            time::optional_duration("ack_deadline", asked.ack_deadline, time::MAX_TTL)?;
        if ack_deadline == Some(Duration::ZERO) {
            return Err(Failure::invalid(
                "ack_deadline is 0, so every delivery would be taken back at once",
            ));
        }
        Ok(Self {
            origin: Origin::new(source.origin, limits)?,
            prefetch: match asked.prefetch {
                0 => limits.default_prefetch,
                prefetch => prefetch
                    .try_into()
                    .map_err(|_| out_of_range("options.prefetch", prefetch, "at most 65535"))?,
            },
            auto_ack: asked.auto_ack(),
            max_batch: if asked.max_batch == 0 { usize::MAX } else { asked.max_batch as usize },
            max_response_bytes: match asked.max_response_bytes {
                0 => DEFAULT_RESPONSE_BYTES,
                bytes @ ..MIN_RESPONSE_BYTES => {
                    return Err(out_of_range(
                        "max_response_bytes",
                        bytes,
                        &format!("at least {MIN_RESPONSE_BYTES}"),
                    ));
                }
                bytes => bytes as usize,
            },
            charset: asked
                .charset
                .as_deref()
                .filter(|label| !label.is_empty())
                .map(body::charset)
                .transpose()?,
            ack_deadline,
            exclusive: asked.exclusive(),
            retry: RetryPolicy::new(asked.retry.unwrap_or_default())?,
            deduplication: asked.deduplication,
            offset: asked.offset.map(offset_argument).transpose()?,
            arguments: asked.arguments,
            single_response: false,
        })
    }
}

fn offset_argument(offset: pb::StreamOffset) -> Result<pb::FieldValue> {
    Ok(match offset.position.unwrap_or(Position::Named(0)) {
        Position::Named(name) => match StreamPosition::try_from(name) {
            Ok(StreamPosition::First) => fields::text("first"),
            Ok(StreamPosition::Last) => fields::text("last"),
            Ok(StreamPosition::Next | StreamPosition::Unspecified) => fields::text("next"),
            Err(_) => return Err(Failure::invalid("options.offset.named is not a known value")),
        },
        Position::Offset(offset) => fields::integer(
            offset
                .try_into()
                .map_err(|_| Failure::invalid("options.offset.offset must be below 2^63"))?,
        ),
        Position::Time(at) => {
            time::seconds("options.offset.time", &at).map(|_| Kind::TimestampValue(at).into())?
        }
    })
}

impl Origin {
    fn new(origin: Option<source::Origin>, limits: &Limits) -> Result<Self> {
        match origin.ok_or_else(|| Failure::invalid("a source needs a queue or an exchange"))? {
            source::Origin::Queue(name) => {
                names::check_name("queue", &name).map(|()| Self::Queue(name))
            }
            source::Origin::Exchange(pb::ExchangeSource {
                name,
                mut routing_keys,
                header_match,
            }) => {
                names::check_name("exchange.name", &name)?;
                if routing_keys.len() > MAX_ROUTING_KEYS {
                    return Err(Failure::invalid(format!(
                        "exchange.routing_keys has {} keys; the limit is {MAX_ROUTING_KEYS}",
                        routing_keys.len()
                    )));
                }
                routing_keys
                    .iter()
                    .try_for_each(|key| names::check_short("exchange.routing_keys", key))?;
                let has_default_key = routing_keys.is_empty();
                if has_default_key {
                    routing_keys.push("#".into());
                }
                let arguments = topology::match_arguments(header_match)?;
                limits.fields().check("exchange.header_match", &arguments)?;
                Ok(Self::Exchange { name, routing_keys, arguments, has_default_key })
            }
        }
    }

    pub fn name(&self) -> &str {
        let (Self::Queue(name) | Self::Exchange { name, .. }) = self;
        name
    }

    pub fn check_readable(&self, grants: &Grants, scope: Scope<'_>) -> Result<()> {
        match self {
            Self::Queue(name) => grants.check(scope, Access::queue(Verb::Read, name)),
            Self::Exchange { name, routing_keys, .. } => routing_keys.iter().try_for_each(|key| {
                grants.check(scope, Access::exchange(Verb::Read, name).with_key(key))
            }),
        }
    }
}
