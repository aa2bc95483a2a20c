//! Values that several commands read from their arguments.

use std::time::Duration;

use serde_json::Value;

use crate::{model::json, pb};

/// A header or an x-argument.
pub type Field = (String, pb::FieldValue);

/// Far more than anyone means, and little enough to add to any clock.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub fn duration(text: &str) -> Result<Duration, String> {
    match crate::config::duration::parse(text)? {
        duration if duration <= LONGEST => Ok(duration),
        _ => Err("longer than 100 years".into()),
    }
}

/// `NAME=TEXT` is a string, and `NAME:=JSON` has the type of its JSON.
pub fn field(text: &str) -> Result<Field, String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=TEXT or NAME:=JSON")?;
    let (name, value) = match name.strip_suffix(':') {
        Some(name) => (
            name,
            serde_json::from_str(value).map_err(|error| format!("no JSON after := ({error})"))?,
        ),
        None => (name, Value::from(value)),
    };
    Ok((name.to_owned(), json::to_field(&value)))
}
