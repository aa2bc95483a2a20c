//! JSON as header values, and paths into JSON text.

use std::{collections::HashMap, fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, value::RawValue};

use super::{Failure, Quoted, Result, fields};
use crate::pb::{FieldArray, FieldTable, FieldValue, field_value::Kind};

pub fn to_field(value: &Value) -> FieldValue {
    match value {
        Value::Null => fields::null(),
        Value::Bool(flag) => Kind::BoolValue(*flag).into(),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(whole), _) => fields::integer(whole),
            (None, Some(fraction)) if number.is_f64() => Kind::DoubleValue(fraction).into(),
            // AMQP has no unsigned 64-bit integer, and a double would change it.
            _ => fields::text(number.to_string()),
        },
        Value::String(text) => fields::text(text),
        Value::Array(values) => {
            Kind::ArrayValue(FieldArray { values: values.iter().map(to_field).collect() }).into()
        }
        Value::Object(entries) => {
            Kind::TableValue(FieldTable { fields: to_fields(entries) }).into()
        }
    }
}

pub fn to_fields<'a>(entries: impl IntoIterator<Item = (&'a String, &'a Value)>) -> fields::Fields {
    entries.into_iter().map(|(name, value)| (name.clone(), to_field(value))).collect()
}

/// Bytes become base64, and timestamps seconds.
pub fn from_field(value: &FieldValue) -> Value {
    match &value.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::StringValue(text)) => text.as_str().into(),
        Some(Kind::BytesValue(bytes)) => BASE64_STANDARD.encode(bytes).into(),
        Some(Kind::BoolValue(flag)) => (*flag).into(),
        Some(Kind::Int32Value(number)) => (*number).into(),
        Some(Kind::Int64Value(number)) => (*number).into(),
        Some(Kind::FloatValue(number)) => (*number).into(),
        Some(Kind::DoubleValue(number)) => (*number).into(),
        Some(Kind::DecimalValue(decimal)) => {
            (f64::from(decimal.unscaled) / 10f64.powf(decimal.scale.into())).into()
        }
        Some(Kind::TimestampValue(timestamp)) => timestamp.seconds.into(),
        Some(Kind::ArrayValue(array)) => array.values.iter().map(from_field).collect(),
        Some(Kind::TableValue(table)) => from_fields(&table.fields),
    }
}

pub fn from_fields(fields: &fields::Fields) -> Value {
    Value::Object(fields.iter().map(|(name, value)| (name.clone(), from_field(value))).collect())
}

/// A path such as `order.lines[0].sku`.
#[derive(Debug, Clone)]
pub struct Path {
    written: String,
    steps: Vec<String>,
}

impl FromStr for Path {
    type Err = Failure;

    fn from_str(written: &str) -> Result<Self> {
        let dotted = written.replace('[', ".").replace(']', "");
        let steps: Vec<_> =
            dotted.strip_prefix('.').unwrap_or(&dotted).split('.').map(String::from).collect();
        if steps.iter().any(String::is_empty) {
            return Err(Failure::invalid(format!(
                "{} is not a path such as order.lines[0].sku",
                Quoted(written)
            )));
        }
        Ok(Self { written: written.into(), steps })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Quoted(&self.written).fmt(f)
    }
}

impl Path {
    /// The value's own text, so that no number is rounded and no key reordered.
    pub fn find<'a>(&self, document: &'a RawValue) -> Result<&'a RawValue> {
        self.steps
            .iter()
            .try_fold(document, |value, step| match value.get().as_bytes().first()? {
                b'{' => serde_json::from_str::<HashMap<String, &RawValue>>(value.get())
                    .ok()?
                    .remove(step),
                b'[' => {
                    let items = serde_json::from_str::<Vec<&RawValue>>(value.get()).ok()?;
                    items.get(step.parse::<usize>().ok()?).copied()
                }
                _ => None,
            })
            .ok_or_else(|| Failure::invalid(format!("the body has no field {self}")))
    }
}
