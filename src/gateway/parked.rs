//! The STORED messages that the broker would not take.

use std::sync::Arc;

use super::{Call, Gateway, listing::page_size};
use crate::{
    auth::Access,
    model::{Failure, Result},
    outbox::Outbox,
    pb::{
        self,
        amqp_message::Body,
        internal::{Parked, Publication},
    },
};

fn shown(id: u64, parked: Parked) -> pb::ParkedMessage {
    let Parked { owner, broker, exchange, routing_key, message_id, failure, parked_at, body_bytes } =
        parked;
    pb::ParkedMessage {
        id,
        owner,
        broker,
        exchange,
        routing_key,
        message_id,
        failure,
        parked_at,
        body_bytes,
    }
}

/// Whose messages the caller may see; `None` is everyone's.
fn visible_owner(call: &Call) -> Result<Option<Arc<str>>> {
    Ok((!call.caller.grants()?.manages_outbox()).then(|| call.caller.owner().clone()))
}

impl Gateway {
    pub(super) fn outbox(&self) -> Result<&Arc<Outbox>> {
        self.outbox
            .as_ref()
            .ok_or_else(|| Failure::unsupported("this gateway has no outbox; set server.data_dir"))
    }

    pub async fn list_parked(
        &self,
        call: &Call,
        request: pb::ListParkedRequest,
    ) -> Result<pb::ListParkedResponse> {
        let (owner, size) = (visible_owner(call)?, page_size(request.page_size));
        let after = match request.page_token.as_str() {
            "" => 0,
            token => token
                .parse()
                .map_err(|_| Failure::invalid("page_token is not from an earlier response"))?,
        };
        let mut page = self.outbox()?.parked_after(after, owner, size + 1).await?;
        let next_page_token =
            if page.len() > size { page[size - 1].0.to_string() } else { String::new() };
        page.truncate(size);
        Ok(pb::ListParkedResponse {
            parked: page.into_iter().map(|(id, parked)| shown(id, parked)).collect(),
            next_page_token,
        })
    }

    pub async fn get_parked(
        &self,
        call: &Call,
        request: pb::GetParkedRequest,
    ) -> Result<pb::GetParkedResponse> {
        let (parked, Publication { body, properties, headers, .. }) =
            self.find_parked(call, request.id).await?;
        let message = pb::AmqpMessage { body: Some(Body::Data(body)), properties, headers };
        Ok(pb::GetParkedResponse {
            parked: Some(shown(request.id, parked)),
            message: Some(message),
        })
    }

    pub async fn retry_parked(
        &self,
        call: &Call,
        request: pb::RetryParkedRequest,
    ) -> Result<pb::RetryParkedResponse> {
        self.unpark(call, request.id, true).await.map(|()| pb::RetryParkedResponse {})
    }

    pub async fn drop_parked(
        &self,
        call: &Call,
        request: pb::DropParkedRequest,
    ) -> Result<pb::DropParkedResponse> {
        self.unpark(call, request.id, false).await.map(|()| pb::DropParkedResponse {})
    }

    async fn unpark(&self, call: &Call, id: u64, retry: bool) -> Result<()> {
        let (grants, (_, publication)) = (call.caller.grants()?, self.find_parked(call, id).await?);
        // The owner's rights may have shrunk since.
        if retry && !grants.manages_outbox() {
            let place = self.place(&publication.broker, publication.vhost.as_deref())?;
            match publication.publisher.as_str() {
                "" => grants.check(
                    place.scope(),
                    Access::publish(&publication.exchange, &publication.routing_key),
                )?,
                publisher => grants.publisher(publisher)?,
            }
        }
        self.outbox()?.unpark(id, retry).await?;
        tracing::info!(
            identity = &**call.caller.owner(),
            id,
            action = if retry { "retry" } else { "drop" },
            "took a parked message"
        );
        Ok(())
    }

    async fn find_parked(&self, call: &Call, id: u64) -> Result<(Parked, Publication)> {
        let owner = visible_owner(call)?;
        let found = self.outbox()?.parked(id).await?;
        let visible = found.filter(|(parked, _)| owner.is_none_or(|owner| *owner == parked.owner));
        visible.ok_or_else(|| Failure::not_found(format!("this client has no parked message {id}")))
    }
}
