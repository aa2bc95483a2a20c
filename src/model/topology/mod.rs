//! Queues, exchanges and bindings, checked and in the form that AMQP declares them.

mod listed;

use super::{
    Failure, Quoted, Result,
    fields::{self, FieldLimits, Fields},
    names, time,
};
use crate::pb::{self, Overflow, QueueType, binding::Destination, field_value::Kind};

pub const QUEUE_TYPE: &str = "x-queue-type";
pub const MESSAGE_TTL: &str = "x-message-ttl";
pub const EXPIRES: &str = "x-expires";
pub const MAX_LENGTH: &str = "x-max-length";
pub const MAX_LENGTH_BYTES: &str = "x-max-length-bytes";
pub const OVERFLOW: &str = "x-overflow";
pub const MAX_PRIORITY: &str = "x-max-priority";
pub const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub const DEAD_LETTER_KEY: &str = "x-dead-letter-routing-key";
pub const DELIVERY_LIMIT: &str = "x-delivery-limit";
pub const SINGLE_ACTIVE_CONSUMER: &str = "x-single-active-consumer";
pub const ALTERNATE_EXCHANGE: &str = "alternate-exchange";
pub const STREAM_OFFSET: &str = "x-stream-offset";
pub const CONSUMER_TIMEOUT: &str = "x-consumer-timeout";
pub const MATCH: &str = "x-match";

pub const QUEUE_TYPES: [(QueueType, &str); 3] =
    [(QueueType::Classic, "classic"), (QueueType::Quorum, "quorum"), (QueueType::Stream, "stream")];
pub const OVERFLOWS: [(Overflow, &str); 3] = [
    (Overflow::RejectPublish, "reject-publish"),
    (Overflow::DropHead, "drop-head"),
    (Overflow::RejectPublishDlx, "reject-publish-dlx"),
];
const EXCHANGE_TYPES: [&str; 4] = ["direct", "fanout", "topic", "headers"];

/// The delivery limit that means "none" on every version: 3.10 takes -1 to mean "drop at once".
pub const NO_DELIVERY_LIMIT: i64 = i32::MAX as i64;

#[derive(Debug, Clone)]
pub struct Queue {
    pub name: String,
    pub durable: bool,
    pub auto_delete: bool,
    pub arguments: Fields,
    /// An existing queue also matches if it has [`NO_DELIVERY_LIMIT`], which the first release added.
    pub may_have_no_delivery_limit: bool,
}

#[derive(Debug, Clone)]
pub struct Exchange {
    pub name: String,
    pub kind: String,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Fields,
}

#[derive(Debug, Clone)]
pub struct Binding {
    pub exchange: String,
    pub destination: Destination,
    pub routing_key: String,
    pub arguments: Fields,
}

impl Queue {
    pub fn durable(name: impl Into<String>, arguments: Fields) -> Self {
        Self {
            name: name.into(),
            durable: true,
            auto_delete: false,
            arguments,
            may_have_no_delivery_limit: false,
        }
    }

    /// A replicated queue that drops nothing, however often it redelivers.
    pub fn quorum(name: impl Into<String>, mut arguments: Fields) -> Self {
        arguments.insert(QUEUE_TYPE.into(), fields::text("quorum"));
        arguments.insert(DELIVERY_LIMIT.into(), fields::integer(NO_DELIVERY_LIMIT));
        Self::durable(name, arguments)
    }

    pub fn new(spec: pb::QueueSpec, exact: bool, limits: FieldLimits) -> Result<Self> {
        names::check_name("queue.name", &spec.name)?;
        let arguments = queue_arguments(&spec)?;
        limits.check("queue.arguments", &arguments)?;
        let kind = spec.r#type();
        let classic_only = spec.transient || spec.auto_delete;
        if matches!(kind, QueueType::Quorum | QueueType::Stream) && classic_only {
            return Err(Failure::invalid(
                "queue.transient and queue.auto_delete are only for classic queues",
            ));
        }
        let bounded =
            arguments.contains_key(MAX_LENGTH) || arguments.contains_key(MAX_LENGTH_BYTES);
        if bounded && !exact && kind != QueueType::Stream && !arguments.contains_key(OVERFLOW) {
            return Err(Failure::invalid(
                "queue.overflow must be set with a maximum length: the broker's default silently \
                 drops the oldest message",
            ));
        }
        if !exact && kind == QueueType::Quorum && spec.overflow() == Overflow::RejectPublishDlx {
            return Err(Failure::unsupported(
                "queue.overflow: a quorum queue ignores REJECT_PUBLISH_DLX and drops the oldest",
            ));
        }
        let may_be_quorum =
            matches!(kind, QueueType::Quorum | QueueType::Unspecified) && !classic_only;
        let has_own_policy =
            arguments.contains_key(DELIVERY_LIMIT) || arguments.contains_key(DEAD_LETTER_EXCHANGE);
        let may_have_no_delivery_limit = may_be_quorum && !exact && !has_own_policy;
        Ok(Self {
            name: spec.name,
            durable: !spec.transient,
            auto_delete: spec.auto_delete,
            arguments,
            may_have_no_delivery_limit,
        })
    }
}

fn spelled<T: Into<i32> + Copy>(
    field: &str,
    value: i32,
    names: &[(T, &str)],
) -> Result<Option<pb::FieldValue>> {
    match names.iter().find(|(known, _)| (*known).into() == value) {
        None if value != 0 => Err(Failure::invalid(format!("{field} is not a known value"))),
        found => Ok(found.map(|(_, name)| fields::text(*name))),
    }
}

fn queue_arguments(spec: &pb::QueueSpec) -> Result<Fields> {
    let number = |field: &str, value: Option<u64>, max: i64| match value {
        Some(value) if value > max as u64 => {
            Err(Failure::invalid(format!("{field} is {value}; the limit is {max}")))
        }
        _ => Ok(value.map(|value| fields::integer(value as i64))),
    };
    let millis = |field: &str, value: Option<prost_types::Duration>| {
        number(field, value.map(|value| time::ttl_millis(field, &value)).transpose()?, i64::MAX)
    };
    if let Some(key) = &spec.dead_letter_routing_key {
        names::check_short("queue.dead_letter_routing_key", key)?;
    }
    with_fields(
        "queue",
        spec.arguments.clone(),
        [
            (QUEUE_TYPE, spelled("queue.type", spec.r#type, &QUEUE_TYPES)?),
            (MESSAGE_TTL, millis("queue.message_ttl", spec.message_ttl)?),
            (EXPIRES, millis("queue.expires", spec.expires)?),
            (MAX_LENGTH, number("queue.max_length", spec.max_length, i64::MAX)?),
            (MAX_LENGTH_BYTES, number("queue.max_length_bytes", spec.max_length_bytes, i64::MAX)?),
            (OVERFLOW, spelled("queue.overflow", spec.overflow, &OVERFLOWS)?),
            (MAX_PRIORITY, number("queue.max_priority", spec.max_priority.map(u64::from), 255)?),
            (DEAD_LETTER_EXCHANGE, spec.dead_letter_exchange.as_ref().map(fields::text)),
            (DEAD_LETTER_KEY, spec.dead_letter_routing_key.as_ref().map(fields::text)),
            (
                DELIVERY_LIMIT,
                number(
                    "queue.delivery_limit",
                    spec.delivery_limit.map(u64::from),
                    NO_DELIVERY_LIMIT,
                )?,
            ),
            (
                SINGLE_ACTIVE_CONSUMER,
                spec.single_active_consumer.then(|| Kind::BoolValue(true).into()),
            ),
        ],
    )
}

/// Adds the arguments that have fields of their own, which are the only way to set them.
fn with_fields<const N: usize>(
    owner: &str,
    mut arguments: Fields,
    named: [(&str, Option<pb::FieldValue>); N],
) -> Result<Fields> {
    for (name, value) in named {
        if arguments.contains_key(name) {
            return Err(Failure::invalid(format!(
                "{owner}.arguments[\"{name}\"] has a field of its own; set that"
            )));
        }
        arguments.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(arguments)
}

impl Exchange {
    pub fn durable(name: &str, kind: &str) -> Self {
        Self {
            name: name.into(),
            kind: kind.into(),
            durable: true,
            auto_delete: false,
            internal: false,
            arguments: Fields::new(),
        }
    }

    pub fn new(
        spec: pb::ExchangeSpec,
        plugin_types: &[String],
        limits: FieldLimits,
    ) -> Result<Self> {
        names::check_name("exchange.name", &spec.name)?;
        let asked = if spec.r#type.is_empty() { "direct" } else { &spec.r#type };
        let mut known = EXCHANGE_TYPES.into_iter().chain(plugin_types.iter().map(String::as_str));
        let kind = known.find(|kind| kind.eq_ignore_ascii_case(asked)).ok_or_else(|| {
            Failure::invalid(format!(
                "exchange.type {} is not direct, fanout, topic, headers or one of the profile's \
                 exchange_types",
                Quoted(asked)
            ))
        })?;
        let alternate = spec.alternate_exchange.map(fields::text);
        let arguments = with_fields("exchange", spec.arguments, [(ALTERNATE_EXCHANGE, alternate)])?;
        limits.check("exchange.arguments", &arguments)?;
        Ok(Self {
            name: spec.name,
            kind: kind.into(),
            durable: !spec.transient,
            auto_delete: spec.auto_delete,
            internal: spec.internal,
            arguments,
        })
    }
}

impl Binding {
    pub fn new(spec: pb::Binding, limits: FieldLimits) -> Result<Self> {
        names::check_name("binding.exchange", &spec.exchange)?;
        names::check_short("binding.routing_key", &spec.routing_key)?;
        let destination = spec
            .destination
            .ok_or_else(|| Failure::invalid("binding needs a queue or a destination_exchange"))?;
        match &destination {
            Destination::Queue(name) => names::check_name("binding.queue", name)?,
            Destination::DestinationExchange(name) => {
                names::check_name("binding.destination_exchange", name)?
            }
        }
        let mut arguments = spec.arguments;
        for (name, value) in match_arguments(spec.header_match)? {
            if arguments.contains_key(&name) {
                return Err(Failure::invalid(format!(
                    "binding.arguments and header_match both set {}",
                    Quoted(&name)
                )));
            }
            arguments.insert(name, value);
        }
        limits.check("binding.arguments", &arguments)?;
        Ok(Self { exchange: spec.exchange, destination, routing_key: spec.routing_key, arguments })
    }

    pub fn to_queue(exchange: &str, queue: &str, routing_key: &str, arguments: Fields) -> Self {
        let destination = Destination::Queue(queue.into());
        Self { exchange: exchange.into(), destination, routing_key: routing_key.into(), arguments }
    }
}

impl std::fmt::Display for Binding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Destination::Queue(to) | Destination::DestinationExchange(to)) = &self.destination;
        write!(f, "{} -> {to} ({})", self.exchange, self.routing_key)
    }
}

/// The binding arguments that make a headers exchange match as asked.
pub fn match_arguments(header_match: Option<pb::HeaderMatch>) -> Result<Fields> {
    let Some(pb::HeaderMatch { any, mut headers }) = header_match else { return Ok(Fields::new()) };
    if headers.contains_key(MATCH) {
        return Err(Failure::invalid(
            "header_match.headers cannot hold x-match; set header_match.any",
        ));
    }
    // Without the suffix the broker would skip the x- headers, and match more than was asked.
    let suffix = if headers.keys().any(|name| name.starts_with("x-")) { "-with-x" } else { "" };
    headers
        .insert(MATCH.into(), fields::text(format!("{}{suffix}", if any { "any" } else { "all" })));
    Ok(headers)
}
