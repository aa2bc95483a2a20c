//! What is built from the settings, and built again when they change.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    auth::{Rules, ServerTls},
    config::{ConfigError, Settings, schema},
    consume::NamedSubscriptions,
    publish::NamedPublishers,
    telemetry::{METRICS, Traces},
};

pub struct Reloadable {
    pub tls: watch::Sender<Arc<ServerTls>>,
    /// Where the certificates in use came from.
    tls_files: schema::ServerTls,
    pub rules: watch::Sender<Arc<Rules>>,
    pub publishers: watch::Sender<Arc<NamedPublishers>>,
    pub subscriptions: watch::Sender<Arc<NamedSubscriptions>>,
}

/// Makes every check that serving would, without binding a port.
pub fn check(settings: &Settings) -> Result<(), ConfigError> {
    Reloadable::new(settings).map(drop)
}

impl Reloadable {
    pub fn new(settings: &Settings) -> Result<Self, ConfigError> {
        Traces::check(&settings.schema.tracing)?;
        Ok(Self {
            rules: watch::Sender::new(Rules::new(&settings.schema.clients)?.into()),
            publishers: watch::Sender::new(NamedPublishers::new(settings)?.into()),
            subscriptions: watch::Sender::new(NamedSubscriptions::new(settings)?.into()),
            tls: watch::Sender::new(ServerTls::load(&settings.tls)?.into()),
            tls_files: settings.tls.clone(),
        })
    }

    /// Bad certificates do not hold back good rules, nor the other way round. It reads files.
    pub fn reload(
        &mut self,
        loaded: Result<Settings, ConfigError>,
        at_start: &Settings,
    ) -> Option<Settings> {
        let refused = |what: &str, error: ConfigError| {
            METRICS.reload_failures.inc();
            tracing::error!(cause = error.0, "kept the old {what}, because the new cannot be used");
        };
        let files = loaded.as_ref().map_or(&self.tls_files, |settings| &settings.tls).clone();
        match ServerTls::load(&files) {
            Ok(tls) => {
                self.tls.send_replace(tls.into());
                self.tls_files = files;
            }
            Err(error) => refused("certificates", error),
        }

        let settings =
            loaded.and_then(|settings| self.replace_rules_and_names(&settings).map(|()| settings));
        let settings = settings.map_err(|error| refused("settings", error)).ok()?;
        let fixed = |Settings { schema, .. }: &Settings| {
            let server = schema::Server { tls: None, ..schema.server.clone() };
            (server, schema.limits.clone(), schema.log.clone(), schema.tracing.clone())
        };
        if fixed(&settings) != fixed(at_start) {
            tracing::warn!(
                "changes to [server], [limits], [log] and [tracing] take effect at the next start"
            );
        }
        tracing::info!("reloaded the settings");
        Some(settings)
    }

    /// All or none.
    fn replace_rules_and_names(&self, settings: &Settings) -> Result<(), ConfigError> {
        let rules = Rules::new(&settings.schema.clients)?;
        let (publishers, subscriptions) =
            (NamedPublishers::new(settings)?, NamedSubscriptions::new(settings)?);
        self.rules.send_replace(rules.into());
        self.publishers.send_replace(publishers.into());
        self.subscriptions.send_replace(subscriptions.into());
        Ok(())
    }
}
