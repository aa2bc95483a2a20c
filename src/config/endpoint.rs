//! Broker addresses as people write them. No message here repeats any part of a URL.

use std::{fmt, net::Ipv6Addr, time::Duration};

use percent_encoding::percent_decode_str;
use url::Url;

use super::{ConfigError, Secret};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub tls: bool,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub vhost: Option<String>,
    pub heartbeat: Option<Duration>,
    pub connection_timeout: Option<Duration>,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

fn wrong<T>(cause: &str) -> Result<T, ConfigError> {
    Err(ConfigError(cause.into()))
}

pub(super) fn decoded(part: &str) -> Result<Option<String>, ConfigError> {
    let is_escape = |after: &str| {
        after.as_bytes().get(..2).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit))
    };
    match percent_decode_str(part).decode_utf8() {
        Ok(text) if part.split('%').skip(1).all(is_escape) => {
            Ok((!text.is_empty()).then(|| text.into_owned()))
        }
        _ => wrong(
            "has a % that does not start the percent-encoding of UTF-8 text; write a % itself as \
             %25",
        ),
    }
}

/// Refuses a URL whose password could be read as part of its host or path.
pub(super) fn parse_url(text: &str) -> Result<Url, ConfigError> {
    let Some((_, rest)) = text.trim().split_once("://") else {
        return wrong("has no scheme; write it as amqp://user:password@host:5672");
    };
    if rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(['/', '?', '#', '@'])) {
        return wrong(
            "is ambiguous: percent-encode each @ / ? # in the user, password or virtual host (%40 \
             %2F %3F %23), \
             or use the user and password settings",
        );
    }
    if rest.rsplit_once('@').is_some_and(|(login, _)| {
        login.is_empty()
            || login.starts_with(':')
            || login.split_once(':').is_some_and(|(_, password)| password.is_empty())
    }) {
        return wrong("has an empty user or password");
    }
    Url::parse(text.trim()).map_err(|error| ConfigError(format!("is not a URL: {error}")))
}

impl Endpoint {
    pub fn from_url(text: &str, port: Option<u16>) -> Result<Self, ConfigError> {
        let url = parse_url(text)?;
        let tls = match url.scheme() {
            "amqp" => false,
            "amqps" => true,
            _ => return wrong("has a scheme other than amqp or amqps"),
        };
        let Some(host) = url.host_str().filter(|host| !host.is_empty()) else {
            return wrong("has no host");
        };
        if host.contains([',', ';']) {
            return wrong("names several hosts; write a list, with each in quotes");
        }
        // A lone `/` is the empty virtual host by the letter, but nobody means that.
        let path = url.path().strip_prefix('/').unwrap_or_default();
        let vhost = path.strip_suffix('/').unwrap_or(path);
        if vhost.contains('/') || url.fragment().is_some() {
            return wrong("is ambiguous: write a / or # in the virtual host as %2F or %23");
        }
        let mut endpoint = Self {
            host: host.trim_matches(['[', ']']).into(),
            port: url.port().or(port).unwrap_or(if tls { 5671 } else { 5672 }),
            tls,
            user: decoded(url.username())?,
            password: decoded(url.password().unwrap_or_default())?.map(Secret::new),
            vhost: decoded(vhost)?,
            ..Self::default()
        };
        for (name, value) in url.query_pairs() {
            match (&*name, value.parse::<u32>()) {
                ("heartbeat", Ok(seconds @ 1..=0xffff)) => {
                    endpoint.heartbeat = Some(Duration::from_secs(seconds.into()))
                }
                ("connection_timeout", Ok(millis @ 1..)) => {
                    endpoint.connection_timeout = Some(Duration::from_millis(millis.into()))
                }
                ("heartbeat", _) => {
                    return wrong("has a heartbeat that is not a whole number from 1 to 65535");
                }
                ("connection_timeout", _) => {
                    return wrong("has a connection_timeout that is not a whole number above 0");
                }
                _ => {
                    let name = name.escape_debug();
                    return wrong(&format!(
                        "has the parameter {name}; only heartbeat and connection_timeout are known"
                    ));
                }
            }
        }
        Ok(endpoint)
    }

    pub fn from_host(text: &str, port: Option<u16>, tls: bool) -> Result<Self, ConfigError> {
        if text.contains(['/', '@', '?']) {
            return wrong("is not a host or host:port; a URL belongs in urls");
        }
        let scheme = if tls { "amqps" } else { "amqp" };
        match text.trim().parse::<Ipv6Addr>() {
            Ok(address) => Self::from_url(&format!("{scheme}://[{address}]"), port),
            Err(_) => Self::from_url(&format!("{scheme}://{}", text.trim()), port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_urls_as_people_write_them() {
        for (url, address, vhost) in [
            ("amqp://rabbit", "rabbit:5672", None),
            (" amqps://rabbit/ ", "rabbit:5671", None),
            ("AMQP://[::1]:5673/%2f", "[::1]:5673", Some("/")),
            ("amqp://u:p@rabbit/orders/", "rabbit:5672", Some("orders")),
        ] {
            let endpoint = Endpoint::from_url(url, None).unwrap();
            assert_eq!(
                (endpoint.to_string().as_str(), endpoint.vhost.as_deref()),
                (address, vhost),
                "{url}"
            );
        }
        let endpoint = Endpoint::from_url("amqp://a%40b:p%2F:%25@rabbit", None).unwrap();
        assert_eq!(
            (endpoint.user.unwrap().as_str(), endpoint.password.unwrap().expose()),
            ("a@b", "p/:%")
        );
    }

    #[test]
    fn refuses_ambiguous_urls_without_repeating_the_password() {
        for url in [
            "amqp://u:1/marker@h",
            "amqp://u:marker#@h",
            "amqp://u:a@marker@h",
            "amqp://u:marker%@h",
            "u:marker@h",
            "amqp://u:marker",
        ] {
            assert!(!Endpoint::from_url(url, None).unwrap_err().0.contains("marker"), "{url}");
        }
    }
}
