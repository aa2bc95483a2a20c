//! Where a named publisher gets its routing key.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use serde_json::{Value, value::RawValue};

use crate::{
    config::named::PublisherSettings,
    model::{
        Failure, Result,
        fields::Fields,
        json::{self, Path},
    },
};

static CEL: LazyLock<Arc<cel::Env>> = LazyLock::new(|| {
    let mut env = cel::Env::stdlib();
    env.add_extension(cel::extensions::strings).expect("the extension fits the standard library");
    env.into()
});

/// What an expression may name besides functions: its two inputs, and CEL's types and namespaces.
const VARIABLES: [&str; 14] = [
    "body",
    "headers",
    "bool",
    "bytes",
    "double",
    "int",
    "list",
    "map",
    "null_type",
    "string",
    "type",
    "uint",
    "optional",
    "strings",
];

pub(super) enum Key {
    Unset,
    Constant(String),
    Field { path: Path, is_optional: bool },
    Expression { program: Box<cel::Program>, reads_body: bool, reads_headers: bool },
}

pub(super) fn document(body: &[u8]) -> Result<&RawValue> {
    serde_json::from_slice(body).map_err(not_json)
}

fn not_json(error: serde_json::Error) -> Failure {
    Failure::invalid(format!("the publisher reads fields of the body, which is not JSON: {error}"))
}

impl Key {
    pub fn new(settings: &PublisherSettings) -> Result<Self> {
        match (&settings.routing_key, &settings.routing_key_field, &settings.routing_key_expression)
        {
            (None, None, None) => Ok(Self::Unset),
            (Some(key), None, None) => Ok(Self::Constant(key.clone())),
            (None, Some(path), None) => {
                let path =
                    path.parse().map_err(|failure: Failure| failure.during("routing_key_field"))?;
                // With a body field the request is a wrapper, of which only the body is required.
                Ok(Self::Field { path, is_optional: settings.body_field.is_some() })
            }
            (None, None, Some(source)) => {
                let program = CEL.compile(source).map_err(|errors| {
                    Failure::invalid(format!("routing_key_expression: {errors}"))
                })?;
                check_names(&program)?;
                let reads = |variable| program.references().has_variable(variable);
                Ok(Self::Expression {
                    reads_body: reads("body"),
                    reads_headers: reads("headers"),
                    program: program.into(),
                })
            }
            _ => Err(Failure::invalid(
                "set only one of routing_key, routing_key_field and routing_key_expression",
            )),
        }
    }

    pub fn of(&self, body: &[u8], headers: &Fields) -> Result<String> {
        match self {
            Self::Unset => Ok(String::new()),
            Self::Constant(key) => Ok(key.clone()),
            Self::Field { path, is_optional } => {
                let text = match path.find(document(body)?) {
                    Err(_) if *is_optional => "null",
                    found => found?.get(),
                };
                match text.as_bytes()[0] {
                    b'n' if *is_optional => Ok(String::new()),
                    b'"' => serde_json::from_str(text).map_err(not_json),
                    b'{' | b'[' | b'n' => Err(Failure::invalid(format!(
                        "the body's field {path} is not a string, number or boolean"
                    ))),
                    _ => Ok(text.into()),
                }
            }
            Self::Expression { program, reads_body, reads_headers } => {
                let mut context = cel::Context::with_env(CEL.clone());
                if *reads_body {
                    context.add_variable_from_value(
                        "body",
                        to_cel(serde_json::from_slice(body).map_err(not_json)?),
                    );
                }
                if *reads_headers {
                    context.add_variable_from_value("headers", to_cel(json::from_fields(headers)));
                }
                match program.execute(&context) {
                    Ok(cel::Value::String(key)) => Ok(Arc::unwrap_or_clone(key)),
                    Ok(cel::Value::Int(number)) => Ok(number.to_string()),
                    Ok(_) => Err(Failure::invalid(
                        "routing_key_expression gave neither a string nor an integer",
                    )),
                    Err(error) => Err(Failure::invalid(format!(
                        "routing_key_expression: {:.300}",
                        error.to_string().escape_debug().to_string()
                    ))),
                }
            }
        }
    }
}

/// The library looks names up only when it runs, which would fail every publish.
fn check_names(program: &cel::Program) -> Result<()> {
    let references = program.references();
    let is_function = |name: &&str| {
        // Operators are spelled with symbols, such as `_+_` and `@in`.
        !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            || ["", "strings.", "optional."]
                .iter()
                .any(|space| CEL.function(&format!("{space}{name}")).is_some())
    };
    let cause = if let Some(name) =
        references.functions().into_iter().find(|name| !is_function(name))
    {
        format!("there is no function `{name}`")
    } else if let Some(name) =
        references.variables().into_iter().find(|name| !VARIABLES.contains(name))
    {
        format!("there is no variable `{name}`; use `body` or `headers`, and put text in quotes")
    } else {
        return Ok(());
    };
    Err(Failure::invalid(format!("routing_key_expression: {cause}")))
}

/// The library's own conversion makes whole numbers unsigned, and `body.n + 1` an error.
fn to_cel(value: Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(flag) => flag.into(),
        Value::Number(number) => number
            .as_i64()
            .map_or_else(|| number.as_f64().unwrap_or_default().into(), cel::Value::Int),
        Value::String(text) => text.into(),
        Value::Array(values) => {
            cel::Value::List(Arc::new(values.into_iter().map(to_cel).collect()))
        }
        Value::Object(entries) => entries
            .into_iter()
            .map(|(name, value)| (name, to_cel(value)))
            .collect::<HashMap<_, _>>()
            .into(),
    }
}
