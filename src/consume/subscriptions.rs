//! A configured subscription, in the form that a request would have.

use std::collections::BTreeMap;

use super::options::{Options, with_defaults};
use crate::{
    config::{
        ConfigError, Settings,
        named::{SourceSettings, SubscriptionSettings},
    },
    model::{Failure, Result, time},
    pb::{self, ConsumeOptions, source::Origin},
};

pub struct NamedSubscriptions(pub(super) BTreeMap<String, NamedSubscription>);

impl NamedSubscriptions {
    pub fn new(settings: &Settings) -> Result<Self, ConfigError> {
        let compiled = settings.schema.subscriptions.iter().map(|(name, subscription)| {
            let wrong = |failure| ConfigError::at(format_args!("subscriptions.{name}"), failure);
            Ok((name.clone(), NamedSubscription::new(subscription, settings).map_err(wrong)?))
        });
        compiled.collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Default)]
pub struct NamedSubscription {
    pub(super) options: ConsumeOptions,
    pub(super) broker: Option<pb::Broker>,
    /// Each with its broker settled, so that no request can point it elsewhere.
    pub(super) sources: Vec<pb::Source>,
}

impl NamedSubscription {
    pub fn new(subscription: &SubscriptionSettings, all: &Settings) -> Result<Self> {
        let defaults = &subscription.defaults;
        if defaults.queue.is_some()
            || defaults.exchange.is_some()
            || !defaults.routing_keys.is_empty()
        {
            return Err(Failure::invalid(
                "defaults cannot have a queue, an exchange or routing_keys",
            ));
        }
        let check = |source: &pb::Source| {
            let broker = source.broker.clone().unwrap_or_default();
            all.profile(&broker.name)?.choose_vhost(broker.vhost.as_deref())?;
            let options = Some(with_defaults(source.options.clone(), &options(defaults)));
            Options::new(pb::Source { options, ..source.clone() }, &all.schema.limits).map(drop)
        };
        let any_source = pb::Source {
            origin: Some(Origin::Queue("any".into())),
            broker: Some(broker(defaults, defaults)),
            ..Default::default()
        };
        check(&any_source).map_err(|failure| failure.during("defaults"))?;

        let sources = subscription.sources.iter().map(|(key, settings)| {
            let source = origin(settings).map(|origin| pb::Source {
                key: key.clone(),
                origin: Some(origin),
                options: Some(options(settings)),
                broker: Some(broker(settings, defaults)),
            });
            source
                .and_then(|source| check(&source).map(|()| source))
                .map_err(|failure| failure.during(format_args!("sources.{key}")))
        });
        Ok(Self {
            options: options(defaults),
            broker: any_source.broker,
            sources: sources.collect::<Result<_>>()?,
        })
    }
}

fn origin(settings: &SourceSettings) -> Result<Origin> {
    match (&settings.queue, &settings.exchange) {
        (Some(queue), None) if settings.routing_keys.is_empty() => Ok(Origin::Queue(queue.clone())),
        (None, Some(exchange)) => Ok(Origin::Exchange(pb::ExchangeSource {
            name: exchange.clone(),
            routing_keys: settings.routing_keys.to_vec(),
            header_match: None,
        })),
        _ => Err(Failure::invalid("needs either a queue, or an exchange with its routing_keys")),
    }
}

/// A default virtual host belongs to the default broker, so it does not follow a source to another.
fn broker(settings: &SourceSettings, defaults: &SourceSettings) -> pb::Broker {
    let name = settings.broker.as_ref().or(defaults.broker.as_ref());
    let vhost = settings
        .vhost
        .clone()
        .or(defaults.vhost.clone().filter(|_| name == defaults.broker.as_ref()));
    pb::Broker { name: name.cloned().unwrap_or_default(), vhost }
}

fn options(settings: &SourceSettings) -> ConsumeOptions {
    ConsumeOptions {
        prefetch: settings.prefetch.unwrap_or(0).into(),
        auto_ack: settings.auto_ack,
        charset: settings.charset.clone(),
        ack_deadline: settings.ack_deadline.map(time::to_proto),
        ..ConsumeOptions::default()
    }
}
