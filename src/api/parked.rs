//! OutboxService, whose calls are about stored messages or about delayed ones.

use crate::{
    call::Call,
    delay::ParkedDelayed,
    model::{Failure, Result},
    pb,
    publish::ParkedStored,
    topology::page_size,
};

pub struct ParkedService {
    pub stored: ParkedStored,
    pub delayed: ParkedDelayed,
}

impl ParkedService {
    pub async fn list_parked(
        &self,
        call: &Call,
        request: pb::ListParkedRequest,
    ) -> Result<pb::ListParkedResponse> {
        let size = page_size(request.page_size);
        let after = match request.page_token.as_str() {
            "" => 0,
            token => token
                .parse()
                .map_err(|_| Failure::invalid("page_token is not from an earlier response"))?,
        };
        let mut parked = match request.delayed {
            Some(broker) => self.delayed.list(call, broker, after, size + 1).await?,
            None => self.stored.list(call, after, size + 1).await?,
        };
        let next_page_token =
            if parked.len() > size { parked[size - 1].id.to_string() } else { String::new() };
        parked.truncate(size);
        Ok(pb::ListParkedResponse { parked, next_page_token })
    }

    pub async fn get_parked(
        &self,
        call: &Call,
        request: pb::GetParkedRequest,
    ) -> Result<pb::GetParkedResponse> {
        // The response may be large, so it waits while earlier ones are unread.
        let _turn = call.quota.responses.take(0).await;
        match request.delayed {
            Some(broker) => self.delayed.get(call, broker, request.id).await,
            None => self.stored.get(call, request.id).await,
        }
    }

    pub async fn retry_parked(
        &self,
        call: &Call,
        request: pb::RetryParkedRequest,
    ) -> Result<pb::RetryParkedResponse> {
        self.unpark(call, request.delayed, request.id, true)
            .await
            .map(|()| pb::RetryParkedResponse {})
    }

    pub async fn drop_parked(
        &self,
        call: &Call,
        request: pb::DropParkedRequest,
    ) -> Result<pb::DropParkedResponse> {
        self.unpark(call, request.delayed, request.id, false)
            .await
            .map(|()| pb::DropParkedResponse {})
    }

    async fn unpark(
        &self,
        call: &Call,
        delayed: Option<pb::Broker>,
        id: u64,
        retry: bool,
    ) -> Result<()> {
        match delayed {
            Some(broker) => self.delayed.unpark(call, broker, id, retry).await?,
            None => self.stored.unpark(call, id, retry).await?,
        }
        let action = if retry { "retry" } else { "drop" };
        tracing::info!(identity = &**call.owner(), id, action, "took a parked message");
        Ok(())
    }
}
