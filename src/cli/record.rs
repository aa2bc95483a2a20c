//! A whole message as one line of JSON: what `consume` writes and `publish --records` reads.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    error::{Exit, Result},
    properties::Properties,
};
use crate::{
    model::json,
    pb::{self, amqp_message::Body},
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Record {
    pub exchange: String,
    pub routing_key: String,
    pub properties: Properties,
    pub headers: Map<String, Value>,
    body: Option<String>,
    body_base64: Option<String>,
    // The rest describe a delivery, and mean nothing to a publish.
    queue: Option<String>,
    redelivered: Option<bool>,
    attempt: Option<u32>,
    stream_offset: Option<u64>,
    raw_fields: Option<BTreeMap<String, String>>,
}

impl Record {
    pub fn of_message(
        exchange: String,
        routing_key: String,
        message: pb::AmqpMessage,
        base64: bool,
    ) -> Result<Self> {
        let bytes = body_bytes(message.body);
        let (body, body_base64) = if base64 {
            (None, Some(BASE64_STANDARD.encode(&bytes)))
        } else {
            let text = String::from_utf8(bytes.into()).map_err(|error| {
                Exit::Data.because(format!("a body is not text ({error}); use --base64"))
            })?;
            (Some(text), None)
        };
        let properties = message.properties.unwrap_or_default().into();
        let headers = message
            .headers
            .into_iter()
            .map(|(name, value)| (name, json::from_field(&value)))
            .collect();
        Ok(Self {
            exchange,
            routing_key,
            properties,
            headers,
            body,
            body_base64,
            ..Self::default()
        })
    }

    pub fn of_delivery(delivery: pb::Delivery, base64: bool) -> Result<Self> {
        let raw_fields: BTreeMap<_, _> = delivery
            .raw_fields
            .into_iter()
            .map(|(path, bytes)| (path, BASE64_STANDARD.encode(bytes)))
            .collect();
        Ok(Self {
            queue: Some(delivery.queue),
            redelivered: Some(delivery.redelivered),
            attempt: Some(delivery.attempt),
            stream_offset: delivery.stream_offset,
            raw_fields: (!raw_fields.is_empty()).then_some(raw_fields),
            ..Self::of_message(
                delivery.exchange,
                delivery.routing_key,
                delivery.message.unwrap_or_default(),
                base64,
            )?
        })
    }

    pub fn parse(line: &str, names: &FieldNames) -> serde_json::Result<Self> {
        let fields: Map<String, Value> = serde_json::from_str(line)?;
        serde_json::from_value(Value::Object(renamed(fields, &names.read)))
    }

    pub fn take_body(&mut self) -> Result<Bytes> {
        match (self.body.take(), self.body_base64.take()) {
            (Some(text), None) => Ok(text.into()),
            (None, Some(encoded)) => match BASE64_STANDARD.decode(encoded) {
                Ok(bytes) => Ok(bytes.into()),
                Err(error) => {
                    Err(Exit::Data.because(format!("body_base64 is not base64: {error}")))
                }
            },
            _ => Err(Exit::Data.because("a record needs exactly one of body and body_base64")),
        }
    }

    /// Leaves out what is unset, and ends with a newline.
    pub fn line(&self, names: &FieldNames) -> Vec<u8> {
        let mut fields = self.fields();
        fields.retain(|_, value| !value.is_null());
        if let Some(Value::Object(properties)) = fields.get_mut("properties") {
            properties.retain(|_, value| !value.is_null());
        }
        let mut line =
            serde_json::to_vec(&renamed(fields, &names.written)).expect("JSON values are JSON");
        line.push(b'\n');
        line
    }

    fn fields(&self) -> Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(fields)) => fields,
            _ => unreachable!("a record is a struct of JSON values"),
        }
    }
}

pub fn body_bytes(body: Option<Body>) -> Bytes {
    match body {
        Some(Body::Data(bytes)) => bytes,
        Some(Body::Text(text) | Body::Json(text)) => text.into(),
        // Only a publisher sends a Struct; it is JSON by the time that it is delivered or stored.
        Some(Body::Record(_)) | None => Bytes::new(),
    }
}

/// What `--rename` makes of a record's top-level names.
#[derive(Default)]
pub struct FieldNames {
    written: BTreeMap<String, String>,
    read: BTreeMap<String, String>,
}

impl FieldNames {
    pub fn new(renames: &[String]) -> Result<Self> {
        let known = Record::default().fields();
        let mut written = BTreeMap::new();
        for rename in renames {
            let Some((field, name)) =
                rename.split_once('=').filter(|(field, _)| known.contains_key(*field))
            else {
                let fields = known.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                return Err(Exit::Usage.because(format!(
                    "--rename {rename}: expected FIELD=NAME, for one of {fields}"
                )));
            };
            written.insert(field.to_owned(), name.to_owned());
        }
        let distinct: BTreeSet<_> =
            known.keys().map(|field| written.get(field).unwrap_or(field)).collect();
        if distinct.len() < known.len() {
            return Err(Exit::Usage.because("--rename gives two fields the same name"));
        }
        let read = written.iter().map(|(field, name)| (name.clone(), field.clone())).collect();
        Ok(Self { written, read })
    }
}

fn renamed(fields: Map<String, Value>, names: &BTreeMap<String, String>) -> Map<String, Value> {
    fields
        .into_iter()
        .map(|(name, value)| (names.get(&name).cloned().unwrap_or(name), value))
        .collect()
}
