//! The named publishers and subscriptions, checked and compiled.

use std::{collections::BTreeMap, sync::Arc};

use super::{consume::NamedSubscription, publish::Publisher};
use crate::{
    config::{ConfigError, Settings},
    model::Quoted,
};

pub struct Catalog {
    pub(super) publishers: BTreeMap<String, Arc<Publisher>>,
    pub(super) subscriptions: BTreeMap<String, NamedSubscription>,
}

impl Catalog {
    pub fn new(settings: &Settings) -> Result<Self, ConfigError> {
        let mut catalog = Self { publishers: BTreeMap::new(), subscriptions: BTreeMap::new() };
        let publishers = &settings.schema.publishers;
        for (name, publisher) in publishers {
            let wrong = |cause: &dyn std::fmt::Display| {
                ConfigError::at(format_args!("publishers.{name}"), cause)
            };
            let mut failovers = std::iter::successors(publisher.failover.as_ref(), |next| {
                publishers.get(*next)?.failover.as_ref()
            });
            if let Some(missing) =
                publisher.failover.as_ref().filter(|failover| !publishers.contains_key(*failover))
            {
                return Err(wrong(&format_args!(
                    "failover {} is not a publisher",
                    Quoted(missing)
                )));
            }
            if failovers.nth(publishers.len()).is_some() {
                return Err(wrong(&"its failovers go round in a circle"));
            }
            let publisher =
                Publisher::new(name, publisher, settings).map_err(|failure| wrong(&failure))?;
            catalog.publishers.insert(name.clone(), publisher.into());
        }
        for (name, subscription) in &settings.schema.subscriptions {
            let compiled = NamedSubscription::new(subscription, settings);
            let compiled = compiled.map_err(|failure| {
                ConfigError::at(format_args!("subscriptions.{name}"), failure)
            })?;
            catalog.subscriptions.insert(name.clone(), compiled);
        }
        Ok(catalog)
    }
}
