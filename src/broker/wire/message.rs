//! A message as AMQP carries it. Its properties stay in lapin's form, so that sending it again
//! changes no header's type.

use std::{collections::BTreeMap, hash::Hash, time::Duration};

use bytes::Bytes;
use lapin::{
    BasicProperties,
    protocol::basic::{gen_properties, parse_properties},
    types::{AMQPValue, ShortString, generation::gen_value},
};
use prost::Message as _;

use super::{
    repair::WRAPPED,
    values::{self, short},
};
use crate::{
    model::{
        Failure, Quoted, Result,
        fields::{self, Fields},
        names, time,
    },
    pb::{
        AmqpMessage, DeliveryMode, FieldValue, MessageProperties, amqp_message::Body,
        internal::Parcel,
    },
};

pub type RawFields = BTreeMap<String, Bytes>;

#[derive(Debug, Clone, Default)]
pub struct Message {
    pub exchange: String,
    pub routing_key: String,
    pub mandatory: bool,
    pub body: Bytes,
    /// The bytes of fields that the transport had to repair.
    pub raw_fields: RawFields,
    pub(in crate::broker) properties: BasicProperties,
    /// No less than the encoded size of the properties, on a message that is to be sent.
    pub(in crate::broker) header_bytes: usize,
}

/// Headers that differ from one delivery of a message to the next.
const COUNTED_BY_BROKER: [&str; 2] = ["x-delivery-count", "x-acquired-count"];
/// The most that the flags, the lengths, the numbers and the expiration take together.
const FIXED_PROPERTIES_BYTES: usize = 40;

/// Calls the builder of each property that has a value.
macro_rules! with {
    ($properties:expr, $($builder:ident: $value:expr),+ $(,)?) => {{
        let mut properties = $properties;
        $(if let Some(value) = $value {
            properties = properties.$builder(value);
        })+
        properties
    }};
}

impl Message {
    /// From checked parts. An unset delivery mode is persistent.
    pub fn new(
        given: MessageProperties,
        headers: Fields,
        header_bytes: usize,
        body: Bytes,
    ) -> Self {
        let mode = if given.delivery_mode() == DeliveryMode::Transient { 1 } else { 2 };
        let texts = [
            &given.content_type,
            &given.content_encoding,
            &given.correlation_id,
            &given.reply_to,
            &given.message_id,
            &given.r#type,
            &given.user_id,
            &given.app_id,
        ];
        let header_bytes = header_bytes
            + FIXED_PROPERTIES_BYTES
            + texts.into_iter().flatten().map(String::len).sum::<usize>();
        let expiration = given.expiration.and_then(|ttl| time::ttl_millis("expiration", &ttl).ok());
        let properties = with!(
            BasicProperties::default().with_delivery_mode(mode),
            with_content_type: given.content_type.map(short),
            with_content_encoding: given.content_encoding.map(short),
            with_headers: (!headers.is_empty()).then(|| values::to_table(headers)),
            with_priority: given.priority.map(|priority| priority as u8),
            with_correlation_id: given.correlation_id.map(short),
            with_reply_to: given.reply_to.map(short),
            with_expiration: expiration.map(|millis| short(millis.to_string())),
            with_message_id: given.message_id.map(short),
            with_timestamp: given.timestamp.map(|timestamp| timestamp.seconds as u64),
            with_type: given.r#type.map(short),
            with_user_id: given.user_id.map(short),
            with_app_id: given.app_id.map(short),
        );
        Self { body, properties, header_bytes, ..Self::default() }
    }

    pub fn to(
        self,
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        mandatory: bool,
    ) -> Self {
        Self { exchange: exchange.into(), routing_key: routing_key.into(), mandatory, ..self }
    }

    /// As lapin hands it over, unwrapping what the transport wrapped.
    pub fn received(
        exchange: ShortString,
        routing_key: ShortString,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Self {
        // lapin grows the vector as frames come, and what it has to spare would go uncounted.
        let mut body = Bytes::from(body.into_boxed_slice());
        let wrapped = text(properties.cluster_id()) == Some(WRAPPED);
        let parcel = wrapped.then(|| Parcel::decode_length_delimited(&mut body).ok()).flatten();
        let unwrapped = parcel.and_then(|parcel| Self::from_parcel(parcel, body.clone()));
        unwrapped.unwrap_or(Self { body, properties, ..Self::default() }).to(
            exchange,
            routing_key,
            false,
        )
    }

    /// Everything but the body.
    pub fn to_parcel(&self) -> Parcel {
        Parcel {
            exchange: self.exchange.clone(),
            routing_key: self.routing_key.clone(),
            mandatory: self.mandatory,
            properties: encoded(&self.properties).into(),
            raw_fields: self.raw_fields.clone(),
            ..Parcel::default()
        }
    }

    pub fn from_parcel(parcel: Parcel, body: Bytes) -> Option<Self> {
        let (_, properties) = parse_properties(&parcel.properties[..]).ok()?;
        let Parcel { exchange, routing_key, mandatory, raw_fields, .. } = parcel;
        Some(Self {
            exchange,
            routing_key,
            mandatory,
            body,
            raw_fields,
            properties,
            header_bytes: parcel.properties.len(),
        })
    }

    /// As a client sees it, and the bytes of what the contract cannot carry.
    pub fn to_proto(&self) -> (AmqpMessage, RawFields) {
        let (properties, mut raw) = (&self.properties, self.raw_fields.clone());
        let mut keep_raw = |field: String, bytes: &[u8]| {
            _ = raw.entry(field).or_insert(Bytes::copy_from_slice(bytes))
        };
        let owned = |value| text(value).map(String::from);

        let mut headers = Fields::new();
        for (name, value) in self.headers().filter(|(name, _)| !names::is_internal_header(name)) {
            let carried = values::from_amqp(value).unwrap_or_else(|| {
                let bytes = gen_value(value)(Vec::new().into()).map(|written| written.write);
                keep_raw(format!("headers[{name}].value"), &bytes.unwrap_or_default());
                fields::null()
            });
            headers.insert(name.into(), carried);
        }
        let expiration = text(properties.expiration()).and_then(|millis| {
            let ttl =
                millis.parse().ok().map(Duration::from_millis).filter(|ttl| *ttl <= time::MAX_TTL);
            ttl.map(time::to_proto).or_else(|| {
                keep_raw("properties.expiration".into(), millis.as_bytes());
                None
            })
        });
        let timestamp = properties.timestamp().and_then(|seconds| {
            time::timestamp(seconds).or_else(|| {
                keep_raw("properties.timestamp".into(), &seconds.to_be_bytes());
                None
            })
        });
        let delivery_mode = match properties.delivery_mode() {
            None => DeliveryMode::Unspecified,
            Some(2) => DeliveryMode::Persistent,
            Some(_) => DeliveryMode::Transient,
        };
        let properties = MessageProperties {
            content_type: owned(properties.content_type()),
            content_encoding: owned(properties.content_encoding()),
            delivery_mode: delivery_mode.into(),
            priority: properties.priority().map(u32::from),
            correlation_id: owned(properties.correlation_id()),
            reply_to: owned(properties.reply_to()),
            expiration,
            message_id: owned(properties.message_id()),
            timestamp,
            r#type: owned(properties.kind()),
            user_id: owned(properties.user_id()),
            app_id: owned(properties.app_id()),
        };
        (
            AmqpMessage {
                body: Some(Body::Data(self.body.clone())),
                properties: Some(properties),
                headers,
            },
            raw,
        )
    }

    pub fn message_id(&self) -> Option<&str> {
        text(self.properties.message_id())
    }

    pub fn correlation_id(&self) -> Option<&str> {
        text(self.properties.correlation_id())
    }

    pub fn reply_to(&self) -> Option<&str> {
        text(self.properties.reply_to())
    }

    pub fn user_id(&self) -> Option<&str> {
        text(self.properties.user_id())
    }

    /// The broker closes the channel of a message that claims to be from another user.
    pub fn check_user(&self, user: &str) -> Result<()> {
        match self.user_id() {
            Some(claimed) if claimed != user => Err(Failure::denied(format!(
                "message.properties.user_id {} is not the user that the gateway logs in as",
                Quoted(claimed)
            ))),
            _ => Ok(()),
        }
    }

    pub(in crate::broker) fn headers(&self) -> impl Iterator<Item = (&str, &AMQPValue)> {
        self.properties.headers().iter().flatten().map(|(name, value)| (name.as_str(), value))
    }

    pub fn header(&self, name: &str) -> Option<FieldValue> {
        values::from_amqp(self.properties.headers().as_ref()?.inner().get(name)?)
    }

    /// A header of bytes, if the broker vouches that `user`, the gateway's own, sent the message.
    pub fn trusted_header(&self, name: &str, user: &str) -> Option<Bytes> {
        match self.properties.headers().as_ref()?.inner().get(name)? {
            AMQPValue::ByteArray(bytes) if self.user_id() == Some(user) && !user.is_empty() => {
                Some(Bytes::copy_from_slice(bytes.as_slice()))
            }
            _ => None,
        }
    }

    /// Makes it the gateway's own: sent as `user`, without the headers `removed`, and with `added`.
    /// Internal headers that it came with go too, or this would vouch for a forgery.
    pub fn signed(mut self, user: &str, removed: &[&str], added: Fields) -> Self {
        let kept = self
            .headers()
            .filter(|(name, _)| !removed.contains(name) && !names::is_internal_header(name));
        let kept = kept.map(|(name, value)| (short(name), value.clone()));
        let added = added.into_iter().map(|(name, value)| (short(name), values::to_amqp(value)));
        let headers = kept.chain(added).collect::<BTreeMap<_, _>>();
        self.properties = self.properties.with_headers(headers.into()).with_user_id(short(user));
        self.header_bytes = encoded(&self.properties).len();
        self
    }

    /// A received message, unchanged if `user` sent it. Any other cannot keep its user id, nor the
    /// internal headers that this would then vouch for.
    pub fn to_send_again(self, user: &str) -> Self {
        if self.user_id() == Some(user) { self } else { self.signed(user, &[], Fields::new()) }
    }

    /// Its own time to live in a queue.
    pub fn expiration(&self) -> Option<Duration> {
        text(self.properties.expiration())?.parse().ok().map(Duration::from_millis)
    }

    pub fn with_expiration(mut self, expiration: Duration) -> Self {
        self.properties =
            self.properties.with_expiration(short(expiration.as_millis().to_string()));
        self
    }

    /// Tells messages apart well enough to count their returns, and costs far less than a digest.
    pub fn fingerprint(&self) -> impl Hash {
        let mut headers = Vec::new();
        for (name, value) in self.headers().filter(|(name, _)| !COUNTED_BY_BROKER.contains(name)) {
            headers.extend_from_slice(name.as_bytes());
            headers =
                gen_value(value)(headers.into()).map(|written| written.write).unwrap_or_default();
        }
        let own = &self.properties;
        let texts =
            [own.message_id(), own.correlation_id(), own.kind(), own.reply_to(), own.app_id()]
                .map(text);
        (
            texts,
            own.timestamp(),
            &self.routing_key,
            headers,
            self.body.len(),
            crc32fast::hash(&self.body),
        )
    }

    /// For a queue where it must stay until someone looks at it.
    pub fn kept_for_good(mut self) -> Self {
        let old = &self.properties;
        self.properties = with!(
            BasicProperties::default().with_delivery_mode(2),
            with_content_type: old.content_type().clone(),
            with_content_encoding: old.content_encoding().clone(),
            with_headers: old.headers().clone(),
            with_priority: *old.priority(),
            with_correlation_id: old.correlation_id().clone(),
            with_reply_to: old.reply_to().clone(),
            with_message_id: old.message_id().clone(),
            with_timestamp: *old.timestamp(),
            with_type: old.kind().clone(),
            with_user_id: old.user_id().clone(),
            with_app_id: old.app_id().clone(),
        );
        self
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let raw: usize = self.raw_fields.values().map(Bytes::len).sum();
        let headers: usize =
            self.headers().map(|(name, value)| name.len() + value_size(value)).sum();
        size_of::<Self>() + self.body.len() + raw + headers
    }
}

impl From<lapin::message::Delivery> for Message {
    fn from(delivery: lapin::message::Delivery) -> Self {
        Self::received(delivery.exchange, delivery.routing_key, delivery.properties, delivery.data)
    }
}

fn value_size(value: &AMQPValue) -> usize {
    size_of::<AMQPValue>()
        + match value {
            AMQPValue::LongString(text) => text.len(),
            AMQPValue::ByteArray(bytes) => bytes.len(),
            AMQPValue::FieldArray(array) => array.into_iter().map(value_size).sum(),
            AMQPValue::FieldTable(table) => {
                table.into_iter().map(|(name, value)| name.len() + value_size(value)).sum()
            }
            _ => 0,
        }
}

fn text(value: &Option<ShortString>) -> Option<&str> {
    value.as_ref().map(ShortString::as_str)
}

fn encoded(properties: &BasicProperties) -> Vec<u8> {
    // Checks on the way in, and the transport's repairs, leave nothing that lapin cannot write.
    gen_properties(properties)(Vec::new().into()).map(|written| written.write).unwrap_or_default()
}
