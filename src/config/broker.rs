//! A broker profile, checked and ready to connect with.

use std::{sync::Arc, time::Duration};

use rustls::ClientConfig;
use url::Url;

use super::{
    ConfigError, Credentials, Endpoint, Secret, broker_tls, endpoint,
    profile::{Auth, BrokerSettings},
};
use crate::model::{Failure, Quoted, names};

pub struct Profile {
    pub name: String,
    pub settings: BrokerSettings,
    pub endpoints: Vec<Endpoint>,
    /// Its own virtual host, before the prefix.
    pub vhost: String,
    /// For the endpoints and the management API that use TLS.
    pub tls: Arc<ClientConfig>,

    pub management: Option<ManagementApi>,
    /// The user that the settings named when they were loaded. It may be empty.
    pub user: Arc<str>,
}

pub struct ManagementApi {
    pub url: Url,
    /// Unset where it is the profile's own.
    pub login: Option<Credentials>,
}

impl Profile {
    pub(super) fn new(name: &str, settings: &BrokerSettings) -> Result<Self, ConfigError> {
        let endpoints = endpoints(settings)?;
        let in_url = |endpoint: &Endpoint| endpoint.vhost.clone().unwrap_or_else(|| "/".into());
        let vhost = settings.vhost.clone().unwrap_or_else(|| in_url(&endpoints[0]));
        if settings.vhost.is_none() && endpoints.iter().any(|endpoint| in_url(endpoint) != vhost) {
            return Err(ConfigError(
                "the urls name different virtual hosts; a profile has one".into(),
            ));
        }
        if settings.tls.is_some() && endpoints.iter().any(|endpoint| !endpoint.tls) {
            return Err(ConfigError(
                "has tls settings, but a URL starts with amqp://; write amqps://".into(),
            ));
        }
        let has_identity =
            settings.tls.as_ref().is_some_and(|tls| tls.cert.is_some() || tls.key_store.is_some());
        if settings.auth == Auth::External && !has_identity {
            return Err(ConfigError(
                "auth = \"external\" needs tls.cert and tls.key, or tls.key_store".into(),
            ));
        }
        check_durations(settings)?;

        let management =
            settings.management_url.as_ref().map(|url| management(url.0.expose())).transpose();
        let management =
            management.map_err(|error| ConfigError(format!("management_url {error}")))?;
        let uses_tls = endpoints.iter().any(|endpoint| endpoint.tls)
            || management.as_ref().is_some_and(|api| api.url.scheme() == "https");
        let tls = broker_tls::client_config(&settings.tls.clone().unwrap_or_default(), uses_tls)?;

        let profile = Self {
            user: Credentials::read(settings, &endpoints[0])?.user.into(),
            name: name.into(),
            settings: settings.clone(),
            endpoints,
            vhost,
            tls,
            management,
        };
        for vhost in profile.vhosts() {
            names::check_short("vhost", &profile.prefixed(vhost))
                .map_err(|failure| ConfigError(failure.message))?;
        }
        for endpoint in &profile.endpoints {
            Credentials::read(settings, endpoint)?;
        }
        Ok(profile)
    }

    /// Its own virtual host, then the others that calls may choose.
    pub fn vhosts(&self) -> impl Iterator<Item = &str> {
        [&self.vhost].into_iter().chain(self.settings.vhosts.iter()).map(String::as_str)
    }

    /// The virtual host that a call gets, before the prefix.
    pub fn choose_vhost<'a>(&'a self, asked: Option<&'a str>) -> Result<&'a str, Failure> {
        match asked {
            Some(vhost) if !self.vhosts().any(|listed| listed == vhost) => {
                Err(Failure::not_found(format!(
                    "broker {} does not list the virtual host {}",
                    Quoted(&self.name),
                    Quoted(vhost)
                )))
            }
            _ => Ok(asked.unwrap_or(&self.vhost)),
        }
    }

    /// A virtual host as the broker knows it.
    pub fn prefixed(&self, vhost: &str) -> String {
        if vhost == "/" { vhost.into() } else { format!("{}{vhost}", self.settings.vhost_prefix) }
    }

    /// Reads the credentials file afresh, if there is one.
    pub async fn credentials(&self, endpoint: &Endpoint) -> Result<Credentials, Failure> {
        let (settings, endpoint) = (self.settings.clone(), endpoint.clone());
        let read = match settings.credentials_file {
            None => Ok(Credentials::read(&settings, &endpoint)),
            Some(_) => {
                tokio::task::spawn_blocking(move || Credentials::read(&settings, &endpoint)).await
            }
        };
        read.map_err(|_| Failure::shutting_down())?.map_err(|error| Failure::unavailable(error.0))
    }
}

fn endpoints(settings: &BrokerSettings) -> Result<Vec<Endpoint>, ConfigError> {
    if settings.urls.is_empty() == settings.hosts.is_empty() {
        return Err(ConfigError("needs either urls or hosts".into()));
    }
    let urls = settings.urls.iter().enumerate().map(|(at, url)| {
        Endpoint::from_url(url.0.expose(), settings.port)
            .map_err(|error| ConfigError(format!("urls[{at}] {error}")))
    });
    let hosts = settings.hosts.iter().enumerate().map(|(at, host)| {
        Endpoint::from_host(host, settings.port, settings.tls.is_some())
            .map_err(|error| ConfigError(format!("hosts[{at}] {error}")))
    });
    urls.chain(hosts).collect()
}

fn check_durations(settings: &BrokerSettings) -> Result<(), ConfigError> {
    if settings.heartbeat.subsec_nanos() != 0 {
        return Err(ConfigError("heartbeat must be whole seconds, at least 1s".into()));
    }
    let (moment, year) = (Duration::from_millis(10), Duration::from_hours(365 * 24));
    for (name, value, least, most) in [
        (
            "heartbeat",
            settings.heartbeat,
            Duration::from_secs(1),
            Duration::from_secs(u16::MAX.into()),
        ),
        ("connection_timeout", settings.connection_timeout, moment, year),
        ("reconnect_interval", settings.reconnect_interval, moment, year),
        ("confirm_timeout", settings.confirm_timeout, moment, year),
        ("consumer_timeout", settings.consumer_timeout, moment, year),
    ] {
        if !(least..=most).contains(&value) {
            return Err(ConfigError(format!(
                "{name} is {value:?}; it must be from {least:?} to {most:?}"
            )));
        }
    }
    Ok(())
}

fn management(text: &str) -> Result<ManagementApi, ConfigError> {
    let mut url = endpoint::parse_url(text)?;
    let password =
        Secret::new(endpoint::decoded(url.password().unwrap_or_default())?.unwrap_or_default());
    let login = endpoint::decoded(url.username())?.map(|user| Credentials { user, password });
    match (matches!(url.scheme(), "http" | "https"), url.set_password(None), url.set_username("")) {
        (true, Ok(()), Ok(())) => Ok(ManagementApi { url, login }),
        _ => Err(ConfigError("must start with http:// or https://".into())),
    }
}
