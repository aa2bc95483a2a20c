//! The calls that publish.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt};
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, timeout_at},
};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::session::{IdempotencyKeys, Pending, PublishPath, Session};
use crate::{
    broker::UNSENT_WAIT,
    call::Call,
    model::{Failure, Quoted, Result},
    pb::{self, Guarantee, PublishResponse, PublishResult, Reason, publish_result},
    quota::Permit,
};

/// A stream is not read while this many of its results await their confirms or their reader.
const UNREAD_RESULTS: usize = 8192;
/// What is left of a request's memory for each of its messages, once they are admitted.
const RESULT_BYTES: usize = 256;
const DEFAULT_REPLY_WAIT: Duration = Duration::from_secs(30);

/// A request, and the permit for the memory that it takes.
pub struct Received<T> {
    pub message: T,
    pub memory: Permit,
}

pub struct PublishService {
    path: PublishPath,
    keys: IdempotencyKeys,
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

impl PublishService {
    pub fn new(path: PublishPath) -> Self {
        Self { path, keys: IdempotencyKeys::default() }
    }

    fn session<'a>(&'a self, call: &'a Call, is_stream: bool) -> Result<Session<'a>> {
        Session::new(&self.path, &self.keys, call, is_stream)
    }

    pub async fn publish(
        &self,
        call: &Call,
        request: Received<pb::PublishRequest>,
    ) -> Result<PublishResponse> {
        let pending = self.session(call, false)?.submit(request.message).await;
        drop(request.memory);
        pending.answer(call.answer_by).await
    }

    /// Returns the memory that their results need.
    async fn submit_batch(
        &self,
        call: &Call,
        is_stream: bool,
        requests: Vec<pb::PublishRequest>,
        mut memory: Permit,
    ) -> Result<(Vec<Pending>, Permit)> {
        let mut session = self.session(call, is_stream)?;
        self.check_batch(requests.len())?;
        let pending = session.submit_all(requests).await;
        let kept = memory.split(pending.len() * RESULT_BYTES);
        Ok((pending, kept))
    }

    pub async fn publish_batch(
        &self,
        call: &Call,
        Received { message: request, memory }: Received<pb::PublishBatchRequest>,
    ) -> Result<pb::PublishBatchResponse> {
        let (pending, _memory) = self.submit_batch(call, false, request.requests, memory).await?;
        let outcomes = answer_all(pending, call.answer_by).await;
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
        match self.path.limits.batch_messages {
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
    pub fn publish_stream<S>(
        self: &Arc<Self>,
        call: &Call,
        requests: S,
    ) -> Result<impl Stream<Item = Result<pb::PublishStreamResponse>> + use<S>>
    where
        S: Stream<Item = Result<Received<pb::PublishStreamRequest>>> + Send + 'static,
    {
        call.caller.grants()?;
        let (service, call) = (self.clone(), Call { answer_by: None, ..call.clone() });
        let (submitted, awaited) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let (mut requests, unread) = (pin!(requests), Arc::new(Semaphore::new(UNREAD_RESULTS)));
            let mut ended = pin!(async {
                tokio::select! {
                    () = service.path.shutdown.stopping.cancelled() => Failure::shutting_down(),
                    denied = call.caller.until_denied(|_| Ok(())) => denied,
                    () = submitted.closed() => Failure::unknown("the caller left"),
                }
            });
            let outcome: Result<()> = async {
                loop {
                    let next = async {
                        let Some(request) = requests.next().await.transpose()? else {
                            return Ok(None);
                        };
                        let count = request.message.requests.len().clamp(1, UNREAD_RESULTS);
                        Ok(Some((request, unread.clone().acquire_many_owned(count as u32).await)))
                    };
                    let next: Result<_> = tokio::select! {
                        biased;
                        failure = &mut ended => Err(failure),
                        next = next => next,
                    };
                    let Some((Received { message, memory }, unread)) = next? else { return Ok(()) };
                    let (pending, memory) =
                        service.submit_batch(&call, true, message.requests, memory).await?;
                    let _ = submitted.send(Ok(async move {
                        let _held = (memory, unread);
                        pb::PublishStreamResponse {
                            results: results(answer_all(pending, None).await),
                        }
                    }));
                }
            }
            .await;
            let _ = outcome.map_err(|failure| submitted.send(Err(failure)).is_ok());
        });
        Ok(UnboundedReceiverStream::new(awaited).then(|submitted| async { Ok(submitted?.await) }))
    }

    pub async fn call(
        &self,
        call: &Call,
        Received { message: request, memory }: Received<pb::CallRequest>,
    ) -> Result<pb::CallResponse> {
        let answer_by = call.answer_by.unwrap_or_else(|| Instant::now() + DEFAULT_REPLY_WAIT);
        let mut session = self.session(call, false)?;
        let request = request.request.ok_or_else(|| Failure::invalid("request is not set"))?;
        if !request.idempotency_key.is_empty() || request.delay.is_some() {
            return Err(Failure::invalid(
                "request.idempotency_key and request.delay cannot be used with Call",
            ));
        }
        let mut prepared = session.preparer.prepare(request, None)?;
        if matches!(prepared.guarantee, Guarantee::Stored | Guarantee::Buffered) {
            return Err(Failure::invalid(
                "request.guarantee must be CONFIRMED: a reply address does not outlast an outage",
            ));
        }

        let mailbox = session.publisher_for(&prepared.publication)?.vhost.mailbox.start().clone();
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

        let pending = session.dispatch(prepared).await?;
        drop(memory);
        pending.answer(Some(answer_by)).await?;
        match timeout_at(answer_by, reply.arrived()).await {
            Ok(Some(message)) => match call.quota.responses.take_now(message.size()) {
                Ok(_) => Ok(pb::CallResponse { reply: Some(message.to_proto().0) }),
                Err(limit) => Err(no_reply(&format!("its reply was dropped: {limit}"))),
            },
            Ok(None) => Err(no_reply("the connection that its reply would use was lost")),
            Err(_) => {
                Err(no_reply(&format!("no reply came from {} by the deadline", Quoted(&key))))
            }
        }
    }
}
