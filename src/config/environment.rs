//! `RABBITGATE_*` variables as settings: `RABBITGATE_SERVER__LISTEN` sets `server.listen`.

use toml::{Table, Value};

use super::ConfigError;

const PREFIX: &str = "rabbitgate_";
const TABLES: [&str; 7] =
    ["server", "log", "tracing", "limits", "brokers", "publishers", "subscriptions"];
/// These belong to the command line, and a developer's shell has them too.
const COMMAND_LINE: [&str; 5] = ["config", "address", "ca", "cert", "key"];

#[derive(Default)]
pub(super) struct Environment {
    pub overrides: Vec<Override>,
    /// About variables that have the prefix and mean nothing.
    pub warnings: Vec<String>,
}

/// One variable. Its text has no type, so it is tried as each kind of value that it could be.
pub(super) struct Override {
    pub variable: String,
    /// With the names as the file spells them.
    pub path: Vec<String>,
    /// The readings that have not been tried, the next one last.
    readings: Vec<Value>,
}

impl Environment {
    /// Puts each variable's first reading into `settings`.
    pub fn apply(settings: &mut Table) -> Result<Self, ConfigError> {
        let mut environment = Self::default();
        let mut variables: Vec<_> = std::env::vars_os().collect();
        variables.sort();
        for (variable, text) in variables {
            let variable = variable.to_string_lossy().into_owned();
            let Some(name) = variable.to_lowercase().strip_prefix(PREFIX).map(String::from) else {
                continue;
            };
            let text =
                text.into_string().map_err(|_| ConfigError::at(&variable, "is not UTF-8 text"))?;

            if COMMAND_LINE.contains(&name.as_str()) || is_kubernetes_link(&name, &text) {
                continue;
            } else if name.contains("__") || name == "clients" {
                let mut found = Override::new(variable, &name, text, settings)?;
                found.try_next_reading(settings);
                environment.overrides.push(found);
            } else if let Some((table, key)) =
                name.split_once('_').filter(|(table, _)| TABLES.contains(table))
            {
                let key = match table {
                    "brokers" | "publishers" => key.replacen('_', "__", 1),
                    _ => key.into(),
                };
                let meant =
                    format!("{PREFIX}{table}__{key}").replace("__tls_", "__tls__").to_uppercase();
                let cause =
                    format!("is not a setting; write two underscores for each dot: {meant}");
                return Err(ConfigError::at(variable, cause));
            } else {
                environment.warnings.push(format!(
                    "{variable} is not a setting, and is ignored; settings are named like \
                     RABBITGATE_SERVER__LISTEN"
                ));
            }
        }
        Ok(environment)
    }
}

/// Kubernetes describes each Service in variables named after it, such as `RABBITGATE_PORT`.
fn is_kubernetes_link(name: &str, text: &str) -> bool {
    let is_port = name.ends_with("port") && text.starts_with("tcp://");
    let is_port_detail = name.contains("port_") && name.split('_').any(|word| word == "tcp");
    !name.contains("__")
        && (is_port
            || is_port_detail
            || name.ends_with("service_host")
            || name.contains("service_port"))
}

impl Override {
    fn new(
        variable: String,
        name: &str,
        text: String,
        settings: &mut Table,
    ) -> Result<Self, ConfigError> {
        let wrong = |cause: String| ConfigError::at(&variable, cause);
        let (parents, last) = name.rsplit_once("__").unwrap_or(("", name));
        let (mut table, mut path) = (settings, Vec::new());
        for part in parents.split_terminator("__") {
            let key = key_in(table, part).map_err(wrong)?;
            path.push(key.clone());
            let entry = table.entry(key).or_insert_with(|| Table::new().into());
            table = entry
                .as_table_mut()
                .ok_or_else(|| wrong("names a key inside a setting that is not a table".into()))?;
        }
        path.push(key_in(table, last).map_err(wrong)?);

        // Text comes first, so that a password of `007` stays as it is. A lone string passes for a
        // list of one, though, so a list comes before it.
        let readings = match text.trim().parse().or_else(|_| text.to_lowercase().parse()) {
            Ok(list @ Value::Array(_)) => vec![text.into(), list],
            Ok(typed) => vec![typed, text.into()],
            Err(_) => vec![text.into()],
        };
        Ok(Self { variable, path, readings })
    }

    /// Returns whether there was one left.
    pub fn try_next_reading(&mut self, settings: &mut Table) -> bool {
        let Some((last, parents)) = self.path.split_last() else { return false };
        let table =
            parents.iter().try_fold(settings, |table, key| table.get_mut(key)?.as_table_mut());
        table
            .zip(self.readings.pop())
            .map(|(table, value)| table.insert(last.clone(), value))
            .is_some()
    }
}

/// A variable's name has no case and no dashes, so `EU_WEST` stands for the file's `eu-west`.
fn key_in(table: &Table, part: &str) -> Result<String, String> {
    let plain = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_");
    match table.keys().filter(|key| plain(key) == plain(part)).collect::<Vec<_>>()[..] {
        [] => Ok(part.into()),
        [key] => Ok(key.clone()),
        [first, second, ..] => Err(format!("could mean {first:?} or {second:?}; rename one")),
    }
}
