//! A broker's user and password, from the settings, the URL or a file of `key = value` lines.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::{
    ConfigError, Endpoint, Secret,
    profile::{Auth, BrokerSettings},
    read_text,
};

/// RabbitMQ's own default user, and that user's password.
const GUEST: &str = "guest";

#[derive(Debug, Clone, PartialEq)]
pub struct Credentials {
    /// Empty where a certificate is the login and the profile names no user.
    pub user: String,
    pub password: Secret,
}

impl Credentials {
    /// Reads the credentials file afresh, if there is one.
    pub(super) fn read(
        settings: &BrokerSettings,
        endpoint: &Endpoint,
    ) -> Result<Self, ConfigError> {
        let mut user = settings.user.clone().or(endpoint.user.clone());
        let mut password = settings.password.clone().or(endpoint.password.clone());
        let needs_password = settings.auth == Auth::Plain;

        if let Some(path) = &settings.credentials_file {
            let mut lines = read_lines(path)?;
            let (user_key, password_key) =
                (&settings.credentials_user_key, &settings.credentials_password_key);
            let (user_line, password_line) = (lines.remove(user_key), lines.remove(password_key));
            let missing = |key: &str, setting: &str| {
                let cause = format!("has no line `{key} = ...`; add it, or set {setting}");
                Err(ConfigError::at(path.display(), cause))
            };
            match password_line {
                Some(line) => password = Some(Secret::new(line.value(path, password_key)?)),
                None if needs_password => return missing(password_key, "credentials_password_key"),
                None => {}
            }
            match user_line {
                Some(line) => user = Some(line.value(path, user_key)?),
                // Any other line may be the user under another key, which must not go unnoticed.
                None if user.is_some() && lines.is_empty() => {}
                None => return missing(user_key, "credentials_user_key"),
            }
        }

        let user = user.unwrap_or_else(|| if needs_password { GUEST } else { "" }.into());
        let password = match password {
            _ if !needs_password => Secret::new(""),
            _ if user.is_empty() => return Err(ConfigError("user is empty".into())),
            Some(password) if password.expose().is_empty() => {
                return Err(ConfigError("password is empty".into()));
            }
            Some(password) => password,
            None if user == GUEST => Secret::new(GUEST),
            None => return Err(ConfigError("has a user and no password; set password".into())),
        };
        Ok(Self { user, password })
    }

    /// When the password expires, if it is an OAuth 2 token: a JWT with an `exp` claim.
    pub fn token_expiry(&self) -> Option<SystemTime> {
        let claims =
            BASE64_URL_SAFE_NO_PAD.decode(self.password.expose().split('.').nth(1)?).ok()?;
        let seconds =
            serde_json::from_slice::<serde_json::Value>(&claims).ok()?.get("exp")?.as_u64()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
    }
}

struct Line {
    number: usize,
    after_equals: String,
}

fn at_line(path: &Path, number: usize, cause: impl std::fmt::Display) -> ConfigError {
    ConfigError::at(format_args!("{} line {number}", path.display()), cause)
}

fn read_lines(path: &Path) -> Result<BTreeMap<String, Line>, ConfigError> {
    let (text, mut lines) = (read_text(path)?, BTreeMap::new());
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        // A byte order mark can start any line of files that were joined.
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (key, value) =
            line.split_once('=').ok_or_else(|| at_line(path, number, "expected `key = value`"))?;
        let line = Line { number, after_equals: value.into() };
        if let Some(Line { number: first, .. }) = lines.insert(key.trim().to_owned(), line) {
            return Err(at_line(
                path,
                number,
                format_args!("sets line {first}'s key a second time"),
            ));
        }
    }
    Ok(lines)
}

impl Line {
    /// Quotes around the value are not part of it, and a comment may follow them.
    fn value(&self, path: &Path, key: &str) -> Result<String, ConfigError> {
        let text = self.after_equals.trim();
        let quoted =
            text.chars().next().filter(|first| matches!(first, '"' | '\'')).and_then(|quote| {
                let mut ends = text[1..].match_indices(quote).map(|(at, _)| at + 1);
                let end =
                    ends.find(|end| text[end + 1..].is_empty() || is_comment(&text[end + 1..]))?;
                Some(&text[1..end])
            });
        let has_comment =
            || self.after_equals.char_indices().any(|(at, _)| is_comment(&self.after_equals[at..]));
        let cause = match quoted {
            None if has_comment() => {
                "is followed by what looks like a comment. Move the comment to a line of its own, \
                 or put the value in quotes"
            }
            None if text.starts_with(['\u{201c}', '\u{2018}']) => {
                "is in typographic quotes; write straight ones"
            }
            _ if quoted.unwrap_or(text).is_empty() => "is empty",
            _ => return Ok(quoted.unwrap_or(text).into()),
        };
        Err(at_line(path, self.number, format_args!("the value of `{key}` {cause}")))
    }
}

fn is_comment(text: &str) -> bool {
    text.starts_with(char::is_whitespace)
        && ["#", ";", "//"].iter().any(|mark| text.trim_start().starts_with(mark))
}
