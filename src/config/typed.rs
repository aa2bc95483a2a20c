//! From TOML to the schema. A value is taken as typed, or refused by name.

use serde_path_to_error::Segment;
use toml::{Table, Value};

use super::{ConfigError, environment::Override, schema::Schema};

pub(super) fn to_schema(
    mut table: Table,
    overrides: &mut [Override],
) -> Result<Schema, ConfigError> {
    table.iter().try_for_each(|(key, value)| refuse_lossy_values(key, value))?;
    loop {
        let error = match serde_path_to_error::deserialize::<_, Schema>(Value::Table(table.clone()))
        {
            Ok(mut schema) => {
                let limits = table.get("limits");
                schema
                    .limits
                    .derive_from_memory(|name| limits.is_some_and(|set| set.get(name).is_some()));
                return Ok(schema);
            }
            Err(error) => error,
        };
        let keys = error.path().iter().map_while(|segment| match segment {
            Segment::Map { key } => Some(key.clone()),
            _ => None,
        });
        let keys: Vec<_> = keys.collect();
        let cause = reworded(error.inner().message(), keys.last().map_or("", String::as_str));
        let refusal = ConfigError::at(error.path(), cause);

        let Some(source) = overrides.iter_mut().find(|source| keys.starts_with(&source.path))
        else {
            return Err(refusal);
        };
        // An error inside a list or table shows that it was read as the right kind of value.
        let is_inside = error.path().iter().count() > source.path.len();
        if is_inside || !source.try_next_reading(&mut table) {
            return Err(ConfigError::at(&source.variable, refusal));
        }
    }
}

/// serde would turn these into other values without a word.
fn refuse_lossy_values(place: &str, value: &Value) -> Result<(), ConfigError> {
    match value {
        Value::Datetime(_) => Err(ConfigError::at(place, "is a date or time; put it in quotes")),
        Value::Float(number) if !number.is_finite() => {
            Err(ConfigError::at(place, "is not a finite number; put it in quotes if it is text"))
        }
        Value::Array(items) => items.iter().try_for_each(|item| refuse_lossy_values(place, item)),
        Value::Table(table) => table
            .iter()
            .try_for_each(|(key, value)| refuse_lossy_values(&format!("{place}.{key}"), value)),
        _ => Ok(()),
    }
}

/// Says what to write. serde's own message quotes the misplaced value, which may be a password.
fn reworded(message: &str, key: &str) -> String {
    let mismatch =
        message.strip_prefix("invalid type: ").or(message.strip_prefix("invalid value: "));
    let Some((found, expected)) = mismatch.and_then(|rest| rest.rsplit_once(", expected ")) else {
        return message.into();
    };
    let found = match found.split(' ').next() {
        Some("string") => "text",
        Some("integer" | "floating") => "a number",
        Some("boolean") => "true or false",
        Some("sequence") => "a list",
        _ => "a table",
    };
    let wanted = match expected {
        "a string" | "path string" => "text; put it in quotes",
        "a boolean" if key == "persistent" => {
            "true or false, without quotes; delivery mode 1 is false, and 2 is true"
        }
        "a boolean" => "true or false, without quotes",
        "u8" => "a whole number from 0 to 255, without quotes",
        "u16" => "a whole number from 0 to 65535, without quotes",
        "u32" | "usize" => "a whole number from 0 to 4294967295, without quotes",
        "a sequence" => "a list, in brackets",
        _ if expected == "a map" || expected.starts_with("struct ") => "a table",
        _ => expected,
    };
    format!("is {found}, but must be {wanted}")
}
