//! The named publishers, checked and compiled.

use std::{collections::BTreeMap, fmt::Display, sync::Arc};

use super::named::NamedPublisher;
use crate::{
    config::{ConfigError, Settings},
    model::Quoted,
};

pub struct NamedPublishers(BTreeMap<String, Arc<NamedPublisher>>);

impl NamedPublishers {
    pub fn new(settings: &Settings) -> Result<Self, ConfigError> {
        let (publishers, mut compiled) = (&settings.schema.publishers, BTreeMap::new());
        for (name, publisher) in publishers {
            let wrong =
                |cause: &dyn Display| ConfigError::at(format_args!("publishers.{name}"), cause);
            if let Some(missing) =
                publisher.failover.as_ref().filter(|name| !publishers.contains_key(*name))
            {
                return Err(wrong(&format_args!(
                    "failover {} is not a publisher",
                    Quoted(missing)
                )));
            }
            let mut failovers = std::iter::successors(publisher.failover.as_ref(), |next| {
                publishers.get(*next)?.failover.as_ref()
            });
            if failovers.nth(publishers.len()).is_some() {
                return Err(wrong(&"its failovers go round in a circle"));
            }
            let publisher = NamedPublisher::new(name, publisher, settings)
                .map_err(|failure| wrong(&failure))?;
            compiled.insert(name.clone(), publisher.into());
        }
        Ok(Self(compiled))
    }

    pub(super) fn get(&self, name: &str) -> Option<&Arc<NamedPublisher>> {
        self.0.get(name)
    }
}
