//! Headers and arguments: checking them, and building them.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::{Failure, Quoted, Result, names, time};
use crate::pb::{FieldValue, field_value::Kind};

pub type Fields = BTreeMap<String, FieldValue>;

/// How deep the contract lets tables and arrays nest.
pub const MAX_DEPTH: usize = 16;
/// The headers whose entries RabbitMQ takes as further routing keys.
pub const COPY_HEADERS: [&str; 2] = ["CC", "BCC"];

#[derive(Debug, Clone, Copy)]
pub struct FieldLimits {
    pub bytes: usize,
    pub depth: usize,
}

impl FieldLimits {
    /// Refuses what would close a channel or connection, and returns the size on the wire.
    pub fn check(&self, field: &str, fields: &Fields) -> Result<usize> {
        let mut size = 0;
        for (name, value) in fields {
            let place = || format!("{field}[{}]", Quoted(name));
            if names::is_internal_header(name) {
                let prefix = names::INTERNAL_HEADER_PREFIX;
                return Err(Failure::invalid(format!(
                    "{}: names that start with {prefix} are the gateway's own",
                    place()
                )));
            }
            size += self.entry_size(name, value, 0).map_err(|failure| failure.during(place()))?;
        }
        if size > self.bytes {
            return Err(Failure::too_large(field, size, self.bytes, "limits.header_bytes"));
        }
        Ok(size)
    }

    fn entry_size(&self, name: &str, value: &FieldValue, depth: usize) -> Result<usize> {
        names::check_short("the name", name)?;
        Ok(1 + name.len() + self.value_size(value, depth)?)
    }

    fn value_size(&self, value: &FieldValue, depth: usize) -> Result<usize> {
        let not_finite = || Err(Failure::invalid("RabbitMQ cannot carry NaN or infinity"));
        let Some(kind) = &value.kind else {
            return Err(Failure::invalid("the value has no kind; use null_value for none"));
        };
        let payload = match kind {
            Kind::StringValue(text) => 4 + text.len(),
            Kind::BytesValue(bytes) => 4 + bytes.len(),
            Kind::BoolValue(_) => 1,
            Kind::NullValue(_) => 0,
            Kind::FloatValue(number) if !number.is_finite() => return not_finite(),
            Kind::DoubleValue(number) if !number.is_finite() => return not_finite(),
            Kind::Int32Value(_) | Kind::FloatValue(_) => 4,
            Kind::Int64Value(_) | Kind::DoubleValue(_) => 8,
            Kind::DecimalValue(decimal) if decimal.scale > 255 => {
                return Err(Failure::invalid(format!(
                    "scale is {}; the limit is 255",
                    decimal.scale
                )));
            }
            Kind::DecimalValue(_) => 5,
            Kind::TimestampValue(timestamp) => {
                time::seconds("the timestamp", timestamp).map(|_| 8)?
            }
            Kind::ArrayValue(_) | Kind::TableValue(_) if depth == self.depth => {
                return Err(Failure::invalid(format!(
                    "nested more than {depth} deep (limits.header_depth)"
                )));
            }
            Kind::ArrayValue(array) => {
                4 + array
                    .values
                    .iter()
                    .map(|value| self.value_size(value, depth + 1))
                    .sum::<Result<usize>>()?
            }
            Kind::TableValue(table) => {
                let entries = table
                    .fields
                    .iter()
                    .map(|(name, value)| self.entry_size(name, value, depth + 1));
                4 + entries.sum::<Result<usize>>()?
            }
        };
        Ok(1 + payload)
    }
}

/// RabbitMQ reads some headers itself when a message enters or leaves a stream. With a value that
/// it does not expect, it drops the connection of the publisher, or of every reader.
pub fn check_broker_headers(headers: &Fields) -> Result<()> {
    for (name, value) in headers.iter().filter(|(name, _)| name.starts_with("x-")) {
        let is_text = |value: &FieldValue| value.as_text().is_some_and(|text| text.len() <= 255);
        let needed = match (name.as_str(), &value.kind) {
            ("x-cc", Some(Kind::ArrayValue(keys))) if keys.values.iter().all(is_text) => continue,
            ("x-cc", _) => "must be an array of strings of up to 255 bytes",
            ("x-stream-filter-value", _) if value.as_text().is_none() => "must be a string",
            ("x-exchange" | "x-routing-key" | "x-basic-type", _) if !is_text(value) => {
                "must be a string of up to 255 bytes"
            }
            (
                "x-amqp-1.0-properties"
                | "x-amqp-1.0-app-properties"
                | "x-amqp-1.0-message-annotations",
                _,
            ) => "cannot be set",
            _ => continue,
        };
        return Err(Failure::invalid(format!(
            "message.headers[{name:?}] {needed}: RabbitMQ itself reads it"
        )));
    }
    Ok(())
}

/// The routing keys in the CC and BCC headers.
pub fn copied_keys(headers: &Fields) -> Result<Vec<&str>> {
    let mut keys = Vec::new();
    for name in COPY_HEADERS {
        let Some(value) = headers.get(name) else { continue };
        let malformed =
            || Failure::invalid(format!("message.headers[\"{name}\"] must be an array of strings"));
        let Some(Kind::ArrayValue(array)) = &value.kind else { return Err(malformed()) };
        for entry in &array.values {
            let key = entry.as_text().ok_or_else(malformed)?;
            names::check_short(name, key)?;
            keys.push(key);
        }
    }
    Ok(keys)
}

impl FieldValue {
    pub fn as_text(&self) -> Option<&str> {
        match &self.kind {
            Some(Kind::StringValue(text)) => Some(text),
            _ => None,
        }
    }

    pub fn as_integer(&self) -> Option<i64> {
        match self.kind {
            Some(Kind::Int32Value(number)) => Some(number.into()),
            Some(Kind::Int64Value(number)) => Some(number),
            _ => None,
        }
    }
}

impl From<Kind> for FieldValue {
    fn from(kind: Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

pub fn text(value: impl Into<String>) -> FieldValue {
    Kind::StringValue(value.into()).into()
}

pub fn integer(value: i64) -> FieldValue {
    Kind::Int64Value(value).into()
}

pub fn bytes(value: impl Into<Bytes>) -> FieldValue {
    Kind::BytesValue(value.into()).into()
}

pub fn null() -> FieldValue {
    Kind::NullValue(0).into()
}

pub fn table<const N: usize>(entries: [(&str, FieldValue); N]) -> Fields {
    entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
