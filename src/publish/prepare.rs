//! From a request to a publication: everything that can be checked before sending.

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;

use super::{
    NamedPublishers,
    named::{Chosen, NamedPublisher},
};
use crate::{
    auth::{Access, Grants, Scope},
    config::{Limits, Settings},
    model::{Failure, Quoted, Result, body, fields, names, properties, time},
    pb::{Guarantee, PublishRequest, internal::Publication},
    telemetry::TraceContext,
};

pub(super) struct Prepared {
    pub publication: Publication,
    pub guarantee: Guarantee,
    pub publisher: Option<Arc<NamedPublisher>>,
}

/// The settings and rules that were in force when a request came.
pub(super) struct Preparer {
    pub grants: Arc<Grants>,
    pub settings: Arc<Settings>,
    pub catalog: Arc<NamedPublishers>,
    pub limits: Arc<Limits>,
    pub trace: Option<TraceContext>,
}

impl Preparer {
    pub(super) fn prepare(
        &self,
        request: PublishRequest,
        derived_id: Option<String>,
    ) -> Result<Prepared> {
        let guarantee = Guarantee::try_from(request.guarantee)
            .map_err(|_| Failure::invalid("guarantee is not a known value"))?;
        let delay = time::optional_duration("delay", request.delay, time::MAX_DELAY)?
            .filter(|delay| !delay.is_zero());
        let message = request.message.ok_or_else(|| Failure::invalid("message is not set"))?;
        let (body, implied_type) = body::encode(message.body)?;
        self.check_size(&body)?;
        let broker = request.broker.unwrap_or_default();
        let draft = Publication {
            broker: broker.name,
            vhost: broker.vhost,
            exchange: request.exchange,
            routing_key: request.routing_key,
            body,
            properties: message.properties,
            headers: message.headers,
            allow_unroutable: request.allow_unroutable,
            not_before: delay.map(|delay| (SystemTime::now() + delay).into()),
            ..Publication::default()
        };
        let fallback = Fallback {
            message_id: derived_id.unwrap_or_else(names::random_id),
            content_type: implied_type,
        };

        Ok(if request.publisher.is_empty() {
            Prepared {
                publication: self.complete(draft, fallback, None)?,
                guarantee,
                publisher: None,
            }
        } else {
            self.grants.publisher(&request.publisher)?;
            let publisher = self.catalog.get(&request.publisher);
            let publisher = publisher.ok_or_else(|| {
                Failure::not_found(format!("there is no publisher {}", Quoted(&request.publisher)))
            })?;
            if !(draft.exchange.is_empty() && draft.broker.is_empty() && draft.vhost.is_none()) {
                return Err(Failure::invalid(
                    "exchange and broker cannot be set together with publisher, which fixes both",
                ));
            }
            Prepared {
                publication: self.through(publisher, &publisher.name, draft, fallback)?,
                guarantee: if guarantee == Guarantee::Unspecified {
                    publisher.guarantee
                } else {
                    guarantee
                },
                publisher: Some(publisher.clone()),
            }
        })
    }

    /// The publication by way of `publisher`, with its failovers. `granted` is the one asked for.
    fn through(
        &self,
        publisher: &NamedPublisher,
        granted: &str,
        draft: Publication,
        mut fallback: Fallback,
    ) -> Result<Publication> {
        let failover = publisher.failover.as_ref().and_then(|name| self.catalog.get(name));
        let failover = failover.map(|failover| {
            // A caller's key is meant for the first exchange, so a failover's own comes before it.
            let routing_key =
                if failover.has_key() { String::new() } else { draft.routing_key.clone() };
            (failover, Publication { routing_key, ..draft.clone() }, fallback.clone())
        });
        let (shaped, chosen) = publisher.shape(draft, &mut fallback.content_type)?;
        let mut publication =
            self.complete(shaped, fallback, Some(Granted { publisher: granted, chosen }))?;
        if let Some((failover, mut draft, fallback)) = failover {
            if !failover.has_key() {
                draft.routing_key.clone_from(&publication.routing_key);
            }
            let alternative = self.through(failover, granted, draft, fallback);
            publication.failover = Some(
                alternative
                    .map_err(|failure| {
                        failure.during(format_args!("failover {}", Quoted(&failover.name)))
                    })?
                    .into(),
            );
        }
        Ok(publication)
    }

    fn complete(
        &self,
        mut publication: Publication,
        fallback: Fallback,
        granted: Option<Granted<'_>>,
    ) -> Result<Publication> {
        let Publication {
            broker,
            vhost,
            exchange,
            routing_key,
            properties,
            headers,
            not_before,
            ..
        } = &mut publication;
        let properties = properties.get_or_insert_default();
        properties.message_id.get_or_insert(fallback.message_id);
        if properties.content_type.is_none() {
            properties.content_type = fallback.content_type.map(String::from);
        }
        properties::check(properties)?;
        if let Some(trace) = &self.trace {
            trace.stamp(headers);
        }
        let header_bytes = self.limits.fields().check("message.headers", headers)?;
        fields::check_broker_headers(headers)?;
        if !exchange.is_empty() {
            names::check_name("exchange", exchange)?;
        }

        let profile = self.settings.profile(broker)?;
        let scope = Scope::new(profile, profile.choose_vhost(vhost.as_deref())?);
        let check_key = |field: &str, key: &str, chosen: bool| {
            // On the default exchange a key is a queue's name.
            if exchange.is_empty() {
                names::check_name(field, key)?
            } else {
                names::check_short(field, key)?
            }
            match &granted {
                None => self.grants.check(scope, Access::publish(exchange, key)),
                Some(granted) if chosen => {
                    self.grants.publisher_key(granted.publisher, scope, exchange, key)
                }
                Some(_) => Ok(()),
            }
        };
        let chosen =
            granted.as_ref().map_or(Chosen { key: true, copies: true }, |granted| granted.chosen);
        check_key("routing_key", routing_key, chosen.key)?;
        let is_reply = |key: &str| exchange.is_empty() && key.starts_with(names::REPLY_PREFIX);
        if is_reply(routing_key) && not_before.is_some() {
            return Err(Failure::invalid("delay cannot be used with a reply address"));
        }
        for key in fields::copied_keys(headers)? {
            if is_reply(key) {
                return Err(Failure::invalid("a CC or BCC header cannot name a reply address"));
            }
            check_key("a CC or BCC header", key, chosen.copies)?;
        }
        if not_before.is_some() && !profile.settings.delays {
            return Err(Failure::unsupported(format!(
                "delay needs brokers.{}.delays",
                profile.name
            )));
        }

        // One spelling for each route, because each has its own order.
        let (own_vhost, named) = (scope.own_vhost, broker.is_empty().then(|| profile.name.clone()));
        if let Some(name) = named {
            publication.broker = name;
        }
        publication.vhost.take_if(|_| own_vhost);
        publication.header_bytes = header_bytes as u32;

        Ok(publication)
    }

    fn check_size(&self, body: &Bytes) -> Result<()> {
        match self.limits.message_bytes.0 {
            limit if body.len() > limit => Err(Failure::too_large(
                "the message's body",
                body.len(),
                limit,
                "limits.message_bytes",
            )),
            _ => Ok(()),
        }
    }
}

/// For a message that still has none after its publisher's defaults.
#[derive(Clone)]
struct Fallback {
    message_id: String,
    content_type: Option<&'static str>,
}

struct Granted<'a> {
    publisher: &'a str,
    chosen: Chosen,
}
