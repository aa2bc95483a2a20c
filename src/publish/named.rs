//! A configured publisher: its defaults, its routing key and its topology.

use std::time::Duration;

use super::routing_key::{Key, document};
use crate::{
    broker::Declarer,
    config::{
        Settings,
        named::{GuaranteeName, HeaderMatchName, PublisherSettings, QueueTypeName},
    },
    model::{
        Failure, Result, body,
        fields::{self, COPY_HEADERS, FieldLimits, Fields},
        json::{self, Path},
        names, phash2, properties, time,
        topology::{Binding, Exchange, Queue},
    },
    pb::{
        self, DeliveryMode, Guarantee, MessageProperties, QueueType, binding::Destination,
        internal::Publication,
    },
    quota::{Budget, Limit},
    topology::Declared,
};

const PHASH2: &str = "phash2";

/// Which routing keys came from the caller or its message, and so have to pass the rules.
#[derive(Clone, Copy)]
pub(super) struct Chosen {
    pub key: bool,
    /// Those in CC and BCC.
    pub copies: bool,
}

pub struct NamedPublisher {
    pub(super) name: String,
    pub(super) guarantee: Guarantee,
    pub(super) retries: u32,
    pub(super) retry_delay: Duration,
    pub(super) failover: Option<String>,
    /// Bounds its unconfirmed messages.
    pub(super) window: Option<Budget>,
    pub(super) topology: Option<Topology>,
    settings: PublisherSettings,
    key: Key,
    body_field: Option<Path>,
    headers_field: Option<Path>,
    properties: MessageProperties,
    headers: Fields,
}

pub(super) struct Topology {
    exchange: Option<Exchange>,
    queue: Option<Queue>,
    bindings: Vec<Binding>,
    pub declared: Declared,
}

impl NamedPublisher {
    pub fn new(name: &str, settings: &PublisherSettings, all: &Settings) -> Result<Self> {
        let profile = all.profile(settings.broker.as_deref().unwrap_or_default())?;
        profile.choose_vhost(settings.vhost.as_deref())?;
        let limits = all.schema.limits.fields();
        let (properties, headers) =
            (default_properties(settings), json::to_fields(&settings.headers));
        properties::check(&properties)?;
        limits.check("headers", &headers)?;
        fields::copied_keys(&headers)?;
        if !settings.exchange.is_empty() {
            names::check_name("exchange", &settings.exchange)?;
        }
        let guarantee = match settings.guarantee {
            None | Some(GuaranteeName::Confirmed) => Guarantee::Confirmed,
            Some(GuaranteeName::Buffered) => Guarantee::Buffered,
            Some(GuaranteeName::Stored) if all.schema.server.data_dir.is_some() => {
                Guarantee::Stored
            }
            Some(GuaranteeName::Stored) => {
                return Err(Failure::invalid("guarantee = \"stored\" needs server.data_dir"));
            }
        };
        let key = match (Key::new(settings)?, &settings.declare_queue) {
            (Key::Unset, Some(queue)) if settings.exchange.is_empty() => {
                Key::Constant(queue.name.clone())
            }
            (key, _) => key,
        };
        if let Key::Constant(key) = &key {
            names::check_short("routing_key", key)?;
        }
        if settings.batch_size == Some(0) {
            return Err(Failure::invalid("batch_size is 0; it must be at least 1"));
        }
        let path = |field: &str, path: &Option<String>| {
            path.as_deref()
                .map(str::parse::<Path>)
                .transpose()
                .map_err(|failure| failure.during(field))
        };
        Ok(Self {
            name: name.into(),
            guarantee,
            retries: settings.retries,
            retry_delay: settings.retry_delay.unwrap_or(Duration::from_secs(1)),
            failover: settings.failover.clone(),
            window: settings.batch_size.map(|size| {
                Budget::alone(Limit::new(size as usize, "messages (the publisher's batch_size)"))
            }),
            topology: Topology::new(settings, &profile.settings.exchange_types, limits)?,
            body_field: path("body_field", &settings.body_field)?,
            headers_field: path("headers_field", &settings.headers_field)?,
            settings: settings.clone(),
            key,
            properties,
            headers,
        })
    }

    pub(super) fn has_key(&self) -> bool {
        !matches!(self.key, Key::Unset)
    }

    /// Supplies whatever the draft leaves unset. `implied_type` follows the body's form.
    pub(super) fn shape(
        &self,
        mut draft: Publication,
        implied_type: &mut Option<&'static str>,
    ) -> Result<(Publication, Chosen)> {
        let (settings, record) = (&self.settings, draft.body.clone());
        if let Some(path) = &self.headers_field
            && let Ok(found) = path.find(document(&record)?)
        {
            let found = serde_json::from_str::<Option<serde_json::Map<_, _>>>(found.get());
            let found = found.map_err(|_| {
                Failure::invalid(format!("the body's field {path} is not an object of headers"))
            })?;
            draft.headers =
                json::to_fields(found.iter().flatten()).into_iter().chain(draft.headers).collect();
        }
        let chosen = Chosen {
            key: !draft.routing_key.is_empty() || !matches!(self.key, Key::Constant(_)),
            copies: COPY_HEADERS.iter().any(|name| draft.headers.contains_key(*name)),
        };
        for (name, value) in &self.headers {
            draft.headers.entry(name.clone()).or_insert_with(|| value.clone());
        }
        if draft.routing_key.is_empty() {
            draft.routing_key = self.key.of(&record, &draft.headers)?;
        }
        if settings.mqtt_keys {
            draft.routing_key = names::from_mqtt(&draft.routing_key);
        }
        if let Some(path) = &self.body_field {
            let found = path.find(document(&record)?)?.get();
            (draft.body, *implied_type) = match serde_json::from_str::<String>(found) {
                Ok(text) => (text.into(), Some(body::TEXT)),
                Err(_) => (found.to_owned().into(), Some(body::JSON)),
            };
        }

        let properties = draft.properties.get_or_insert_default();
        properties::fill(properties, &self.properties);
        if settings.correlation_id.as_deref() == Some(PHASH2) {
            properties.correlation_id.get_or_insert_with(|| {
                phash2(draft.routing_key.as_bytes(), &draft.body).to_string()
            });
        }
        if settings.timestamp {
            properties.timestamp.get_or_insert_with(time::now);
        }
        let publication = Publication {
            broker: settings.broker.clone().unwrap_or_default(),
            vhost: settings.vhost.clone(),
            exchange: settings.exchange.clone(),
            allow_unroutable: draft.allow_unroutable || settings.allow_unroutable,
            publisher: self.name.clone(),
            ..draft
        };
        Ok((publication, chosen))
    }
}

fn default_properties(settings: &PublisherSettings) -> MessageProperties {
    let transient = settings.persistent == Some(false);
    MessageProperties {
        content_type: settings.content_type.clone(),
        content_encoding: settings.content_encoding.clone(),
        delivery_mode: if transient { DeliveryMode::Transient } else { DeliveryMode::Persistent }
            .into(),
        priority: settings.priority.map(u32::from),
        correlation_id: settings.correlation_id.clone().filter(|id| id != PHASH2),
        reply_to: settings.reply_to.clone(),
        expiration: settings.expiration.map(time::to_proto),
        message_id: settings.message_id.clone(),
        timestamp: None,
        r#type: settings.r#type.clone(),
        user_id: settings.user_id.clone(),
        app_id: settings.app_id.clone(),
    }
}

impl Topology {
    fn new(
        settings: &PublisherSettings,
        plugin_types: &[String],
        limits: FieldLimits,
    ) -> Result<Option<Self>> {
        let exchange = settings.declare_exchange.as_ref().map(|exchange| {
            let spec = pb::ExchangeSpec {
                name: settings.exchange.clone(),
                r#type: exchange.r#type.clone(),
                transient: !exchange.durable,
                auto_delete: exchange.auto_delete,
                ..Default::default()
            };
            Exchange::new(spec, plugin_types, limits)
                .map_err(|failure| failure.during("declare_exchange"))
        });
        let queue = settings.declare_queue.as_ref().map(|queue| {
            let kind = match queue.r#type {
                None => QueueType::Unspecified,
                Some(QueueTypeName::Classic) => QueueType::Classic,
                Some(QueueTypeName::Quorum) => QueueType::Quorum,
                Some(QueueTypeName::Stream) => QueueType::Stream,
            };
            let spec = pb::QueueSpec {
                name: queue.name.clone(),
                r#type: kind.into(),
                ..Default::default()
            };
            Queue::new(spec, false, limits).map_err(|failure| failure.during("declare_queue"))
        });
        let bindings = settings.bindings.iter().map(|binding| {
            let queue = settings
                .declare_queue
                .as_ref()
                .ok_or_else(|| Failure::invalid("bindings need a declare_queue to lead to"))?;
            if binding.headers.is_empty() && binding.r#match == HeaderMatchName::Any {
                return Err(Failure::invalid("bindings: match is set without headers"));
            }
            let header_match = pb::HeaderMatch {
                any: binding.r#match == HeaderMatchName::Any,
                headers: json::to_fields(&binding.headers),
            };
            let spec = pb::Binding {
                exchange: settings.exchange.clone(),
                destination: Some(Destination::Queue(queue.name.clone())),
                routing_key: if settings.mqtt_keys {
                    names::from_mqtt(&binding.routing_key)
                } else {
                    binding.routing_key.clone()
                },
                header_match: (!binding.headers.is_empty()).then_some(header_match),
                arguments: Fields::new(),
            };
            Binding::new(spec, limits)
        });
        let (exchange, queue, bindings) =
            (exchange.transpose()?, queue.transpose()?, bindings.collect::<Result<_>>()?);
        Ok((exchange.is_some() || queue.is_some()).then(|| Self {
            exchange,
            queue,
            bindings,
            declared: Declared::default(),
        }))
    }

    pub fn has_exchange(&self) -> bool {
        self.exchange.is_some()
    }

    /// What exists already is used as it is.
    pub async fn declare(&self, declarer: &Declarer) -> Result<()> {
        if let Some(exchange) = &self.exchange {
            declarer.declare_exchange(exchange, true).await?;
        }
        if let Some(queue) = &self.queue {
            declarer.declare_queue(queue, true).await?;
        }
        for binding in &self.bindings {
            declarer.set_binding(binding.clone(), true).await?;
        }
        Ok(())
    }
}
