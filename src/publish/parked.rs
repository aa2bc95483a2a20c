//! The STORED messages that the broker would not take.

use std::sync::Arc;

use super::session::need_outbox;
use crate::{
    auth::{Access, Scope},
    broker::Brokers,
    call::Call,
    model::{Failure, Result},
    outbox::Outbox,
    pb::{self, amqp_message::Body, internal::StoredRecord},
};

pub struct ParkedStored {
    pub outbox: Option<Arc<Outbox>>,
    pub brokers: Arc<Brokers>,
}

/// Whose parked messages the caller may see; `None` is everyone's.
pub fn visible_owner(call: &Call) -> Result<Option<Arc<str>>> {
    Ok((!call.caller.grants()?.manages_outbox()).then(|| call.owner().clone()))
}

/// The owner's rights may have shrunk since it published.
pub fn check_may_retry(call: &Call, scope: Scope<'_>, access: Access<'_>) -> Result<()> {
    let grants = call.caller.grants()?;
    if grants.manages_outbox() { Ok(()) } else { grants.check(scope, access) }
}

fn shown(record: StoredRecord) -> pb::ParkedMessage {
    let publication = record.publication.unwrap_or_default();
    pb::ParkedMessage {
        id: record.id,
        owner: publication.owner,
        broker: Some(pb::Broker { name: publication.broker, vhost: publication.vhost }),
        exchange: publication.exchange,
        routing_key: publication.routing_key,
        message_id: publication.properties.and_then(|own| own.message_id).unwrap_or_default(),
        failure: record.failure,
        parked_at: record.stored_at,
        body_bytes: publication.body.len() as u64,
    }
}

impl ParkedStored {
    pub async fn list(
        &self,
        call: &Call,
        after: u64,
        count: usize,
    ) -> Result<Vec<pb::ParkedMessage>> {
        let owner = visible_owner(call)?;
        need_outbox(&self.outbox)?.parked_after(after, owner, count, shown).await
    }

    pub async fn get(&self, call: &Call, id: u64) -> Result<pb::GetParkedResponse> {
        let record = self.find(call, id).await?;
        let message = record.publication.clone().map(|publication| pb::AmqpMessage {
            body: Some(Body::Data(publication.body)),
            properties: publication.properties,
            headers: publication.headers,
        });
        Ok(pb::GetParkedResponse { parked: Some(shown(record)), message })
    }

    pub async fn unpark(&self, call: &Call, id: u64, retry: bool) -> Result<()> {
        let publication = self.find(call, id).await?.publication.unwrap_or_default();
        if retry && visible_owner(call)?.is_some() {
            let target = self.brokers.target(&publication.broker, publication.vhost.as_deref())?;
            match publication.publisher.as_str() {
                "" => check_may_retry(
                    call,
                    target.scope(),
                    Access::publish(&publication.exchange, &publication.routing_key),
                )?,
                publisher => call.caller.grants()?.publisher(publisher)?,
            }
        }
        need_outbox(&self.outbox)?.unpark(id, retry).await
    }

    async fn find(&self, call: &Call, id: u64) -> Result<StoredRecord> {
        let (owner, found) = (visible_owner(call)?, need_outbox(&self.outbox)?.parked(id).await?);
        let is_visible = |record: &StoredRecord| {
            owner.as_ref().is_none_or(|owner| {
                record.publication.as_ref().is_some_and(|own| **owner == own.owner)
            })
        };
        found
            .filter(is_visible)
            .ok_or_else(|| Failure::not_found(format!("this client has no parked message {id}")))
    }
}
