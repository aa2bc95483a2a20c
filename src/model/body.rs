//! The forms of a body, and the bytes that each stands for.

use bytes::Bytes;
use encoding_rs::Encoding;
use prost_types::{Struct, value::Kind};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Failure, Quoted, Result};
use crate::pb::{Reason, amqp_message::Body};

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain";
/// Past this a double no longer tells neighbouring integers apart.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

/// The bytes to send, and the content type that the form implies.
pub fn encode(body: Option<Body>) -> Result<(Bytes, Option<&'static str>)> {
    Ok(match body {
        None => (Bytes::new(), None),
        Some(Body::Data(data)) => (data, None),
        Some(Body::Text(text)) => (text.into(), Some(TEXT)),
        Some(Body::Json(json)) => {
            serde_json::from_str::<IgnoredAny>(&json)
                .map_err(|error| Failure::invalid(format!("message.json is not JSON: {error}")))?;
            (json.into(), Some(JSON))
        }
        Some(Body::Record(record)) => {
            let json = object(record).map_err(|failure| failure.during("message.record"))?;
            (json.to_string().into(), Some(JSON))
        }
    })
}

fn object(record: Struct) -> Result<Value> {
    let fields = record.fields.into_iter().map(|(name, field)| {
        let field = value(field).map_err(|failure| failure.during(Quoted(&name)))?;
        Ok((name, field))
    });
    Ok(Value::Object(fields.collect::<Result<_>>()?))
}

fn value(field: prost_types::Value) -> Result<Value> {
    Ok(match field.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::NumberValue(number)) if number.is_nan() || number.abs() > MAX_EXACT => {
            return Err(Failure::invalid(format!(
                "{number:e} is not a number within 2^53, so it may have lost digits; use a string \
                 or message.json"
            )));
        }
        Some(Kind::NumberValue(number)) if number.fract() == 0.0 => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::ListValue(list)) => {
            Value::Array(list.values.into_iter().map(value).collect::<Result<_>>()?)
        }
        Some(Kind::StructValue(record)) => object(record)?,
    })
}

/// A WHATWG label, also with its separators as Python and Java place them: `utf_8`, `utf-16-le`.
pub fn charset(label: &str) -> Result<&'static Encoding> {
    let dashed = label.to_lowercase().replace(['_', ' '], "-");
    let dashed = dashed.trim_end_matches("-sig");
    let ending_joined = dashed.rsplit_once('-').map(|(start, end)| format!("{start}{end}"));
    let spellings = [label, dashed, &ending_joined.unwrap_or_default(), &dashed.replace('-', "")];
    let known = |spelling: &str| Encoding::for_label_no_replacement(spelling.as_bytes());
    spellings.into_iter().find_map(known).ok_or_else(|| {
        Failure::invalid(format!(
            "charset {} is not known; use a label such as utf-8 or latin1",
            Quoted(label)
        ))
    })
}

/// A byte order mark says more surely than the consumer what one body is in, so it wins.
pub fn decode(body: &[u8], charset: &'static Encoding) -> Result<String> {
    // The library has no UTF-32, and would take its marks for text in another encoding.
    let is_utf32 = body.starts_with(b"\xff\xfe\0\0") || body.starts_with(b"\0\0\xfe\xff");
    match charset.decode(body) {
        (text, _, false) if !is_utf32 => Ok(text.into_owned()),
        _ => Err(Failure::new(
            Reason::Undecodable,
            format!("the body is not text in {}, so it is given as data", charset.name()),
        )),
    }
}
