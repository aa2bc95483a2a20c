//! The calls that publish.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, timeout_at},
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{Pending, Session};
use crate::{
    broker::UNSENT_WAIT,
    gateway::{Call, Gateway},
    model::{Failure, Quoted, Result},
    pb::{self, Guarantee, PublishResponse, PublishResult, Reason, publish_result},
};

/// A stream is not read while this many of its results await their confirms or their reader.
const UNREAD_RESULTS: usize = 8192;
const DEFAULT_REPLY_WAIT: Duration = Duration::from_secs(30);

impl Session {
    async fn submit_all(&mut self, requests: Vec<pb::PublishRequest>) -> Vec<Pending> {
        let mut pending = Vec::with_capacity(requests.len());
        for request in requests {
            pending.push(self.submit(request).await);
        }
        pending
    }
}

async fn answer_all(pending: Vec<Pending>, by: Option<Instant>) -> Vec<Result<PublishResponse>> {
    let mut outcomes = Vec::with_capacity(pending.len());
    for pending in pending {
        outcomes.push(pending.answer(by).await);
    }
    outcomes
}

fn results(outcomes: Vec<Result<PublishResponse>>) -> Vec<PublishResult> {
    let result = |outcome: Result<_>| {
        outcome.map_or_else(
            |failure| publish_result::Result::Failure(failure.into()),
            publish_result::Result::Published,
        )
    };
    outcomes.into_iter().map(|outcome| PublishResult { result: Some(result(outcome)) }).collect()
}

impl Gateway {
    pub async fn publish(
        self: &Arc<Self>,
        call: &Call,
        request: pb::PublishRequest,
    ) -> Result<PublishResponse> {
        let pending = Session::new(self, call, false)?.submit(request).await;
        pending.answer(call.answer_by).await
    }

    pub async fn publish_batch(
        self: &Arc<Self>,
        call: &Call,
        request: pb::PublishBatchRequest,
    ) -> Result<pb::PublishBatchResponse> {
        let mut session = Session::new(self, call, false)?;
        self.check_batch(request.requests.len())?;
        let outcomes = answer_all(session.submit_all(request.requests).await, call.answer_by).await;
        if !request.return_partial_success {
            let failures = outcomes
                .iter()
                .enumerate()
                .filter_map(|(at, outcome)| Some((at, outcome.as_ref().err()?)));
            Failure::of_many("requests", failures, outcomes.len())?;
        }
        Ok(pb::PublishBatchResponse { results: results(outcomes) })
    }

    fn check_batch(&self, count: usize) -> Result<()> {
        match self.limits.batch_messages {
            limit if count > limit => Err(Failure::new(
                Reason::TooLarge,
                format!(
                    "requests holds {count} messages; the limit is {limit} (limits.batch_messages)"
                ),
            )),
            _ => Ok(()),
        }
    }

    /// Reads and sends in a task of its own, so that sending never waits for a confirm.
    pub fn publish_stream<E: From<Failure> + Send + 'static, S>(
        self: &Arc<Self>,
        call: &Call,
        requests: S,
    ) -> Result<impl Stream<Item = Result<pb::PublishStreamResponse, E>> + use<E, S>>
    where
        S: Stream<Item = Result<pb::PublishStreamRequest, E>> + Send + 'static,
    {
        call.caller.grants()?;
        let (gateway, call) = (self.clone(), Call { answer_by: None, ..call.clone() });
        let (submitted, awaited) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let (mut requests, unread) = (pin!(requests), Arc::new(Semaphore::new(UNREAD_RESULTS)));
            let mut ended = pin!(async {
                tokio::select! {
                    () = gateway.stopping.cancelled() => Failure::shutting_down(),
                    denied = call.caller.until_denied(|_| Ok(())) => denied,
                    () = submitted.closed() => Failure::unknown("the caller left"),
                }
            });
            let end: E = loop {
                let next = async {
                    let request = requests.next().await?;
                    let count = request
                        .as_ref()
                        .map_or(1, |request| request.requests.len().clamp(1, UNREAD_RESULTS));
                    Some((request, unread.clone().acquire_many_owned(count as u32).await))
                };
                let (requests, room) = tokio::select! {
                    biased;
                    failure = &mut ended => break failure.into(),
                    next = next => match next {
                        Some((Ok(request), room)) => (request.requests, room),
                        Some((Err(error), _)) => break error,
                        None => return,
                    },
                };
                match gateway
                    .check_batch(requests.len())
                    .and_then(|()| Session::new(&gateway, &call, true))
                {
                    Ok(mut session) => {
                        _ = submitted.send(Ok((session.submit_all(requests).await, room)))
                    }
                    Err(failure) => break failure.into(),
                }
            };
            let _ = submitted.send(Err(end));
        });
        Ok(UnboundedReceiverStream::new(awaited).then(|submitted| async {
            let (pending, _room) = submitted?;
            Ok(pb::PublishStreamResponse { results: results(answer_all(pending, None).await) })
        }))
    }

    pub async fn call(
        self: &Arc<Self>,
        call: &Call,
        request: pb::CallRequest,
    ) -> Result<pb::CallResponse> {
        let answer_by = call.answer_by.unwrap_or_else(|| Instant::now() + DEFAULT_REPLY_WAIT);
        let mut session = Session::new(self, call, false)?;
        let request = request.request.ok_or_else(|| Failure::invalid("request is not set"))?;
        if !request.idempotency_key.is_empty() || request.delay.is_some() {
            return Err(Failure::invalid(
                "request.idempotency_key and request.delay cannot be used with Call",
            ));
        }
        let mut prepared = session.prepare(request, None)?;
        if matches!(prepared.guarantee, Guarantee::Stored | Guarantee::Buffered) {
            return Err(Failure::invalid(
                "request.guarantee must be CONFIRMED: a reply address does not outlast an outage",
            ));
        }

        let mailbox = session.link(&prepared.publication)?.mailbox().clone();
        let address = mailbox.opened(call.deadline(UNSENT_WAIT)).await?;
        let mut reply = mailbox.expect_reply();
        let publication = &mut prepared.publication;
        // An address means nothing on another broker.
        publication.failover = None;
        let properties = publication.properties.get_or_insert_default();
        (properties.reply_to, properties.correlation_id) =
            (Some(address.to_string()), Some(reply.correlation_id.clone()));
        let no_reply = |cause: &str| {
            Failure::new(Reason::NoReply, format!("the request was published, and {cause}"))
        };
        let key = publication.routing_key.clone();

        session.dispatch(prepared).await?.answer(Some(answer_by)).await?;
        match timeout_at(answer_by, reply.arrived()).await {
            Ok(Some(message)) => Ok(pb::CallResponse { reply: Some(message.to_proto().0) }),
            Ok(None) => Err(no_reply("the connection that its reply would use was lost")),
            Err(_) => {
                Err(no_reply(&format!("no reply came from {} by the deadline", Quoted(&key))))
            }
        }
    }
}
