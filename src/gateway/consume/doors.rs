//! The calls that consume.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream::FuturesOrdered};
use tokio::time::{Instant, timeout_at};

use super::{consumer::Consumer, control::listed, output::Responses, settle::Settle};
use crate::{
    auth::{Access, Verb},
    gateway::{Call, Gateway, Place},
    model::{Failure, Quoted, Result, names, time},
    pb::{
        self, NoticeKind, Reason, consume_request, consume_stream_request::Command,
        internal::forwarded_call::Call as Request,
    },
};

/// A stream's commands are not read while this many await the broker or the client.
const UNANSWERED_COMMANDS: usize = 4096;
const MAX_PULL_WAIT: Duration = Duration::from_secs(3600);
const DEFAULT_PULL_DEADLINE: Duration = Duration::from_secs(30);
/// How long the next of the messages that the broker called ready may take to arrive.
const READY_WAIT: Duration = Duration::from_millis(500);
/// Asking whether a queue is a stream leaves a line in the broker's log, so the answer is kept.
const QUEUE_TYPE_MEMORY: Duration = Duration::from_secs(600);

impl Gateway {
    pub async fn consume(
        self: &Arc<Self>,
        call: &Call,
        request: pb::ConsumeRequest,
    ) -> Result<Responses> {
        self.open_consumer(call, request, false).await.map(|(_, responses)| responses)
    }

    /// `commands` ends where the client half-closes, which drains the stream.
    pub async fn consume_stream(
        self: &Arc<Self>,
        call: &Call,
        commands: impl Stream<Item = Result<pb::ConsumeStreamRequest>> + Send + 'static,
    ) -> Result<Responses> {
        call.caller.grants()?;
        let mut commands = Box::pin(commands);
        let first = self
            .draining
            .run_until_cancelled(commands.next())
            .await
            .ok_or_else(Failure::shutting_down)?;
        let Some(Command::Start(request)) = first.transpose()?.and_then(|first| first.command)
        else {
            return Err(Failure::invalid("the first command must be start"));
        };
        let (consumer, responses) = self.open_consumer(call, request, false).await?;
        tokio::spawn(async move {
            if let Some(Err(failure)) =
                consumer.stopped.run_until_cancelled(consumer.obey(commands)).await
            {
                consumer.fail(failure);
            }
        });
        Ok(responses)
    }

    pub async fn pull(
        self: &Arc<Self>,
        call: &Call,
        request: pb::PullRequest,
    ) -> Result<pb::PullResponse> {
        let (grants, place) = (call.caller.grants()?, self.place_of(request.broker.as_ref())?);
        names::check_name("queue", &request.queue)?;
        grants.check(place.scope(), Access::queue(Verb::Read, &request.queue))?;
        let wait =
            time::optional_duration("wait", request.wait, MAX_PULL_WAIT)?.unwrap_or_default();
        if request.max_messages > u16::MAX.into() {
            return Err(Failure::invalid(format!(
                "max_messages is {}; the limit is 65535",
                request.max_messages
            )));
        }
        let (most, queue) = (request.max_messages.max(1), request.queue.clone());
        let default_deadline =
            time::to_proto(DEFAULT_PULL_DEADLINE.min(place.profile.settings.consumer_timeout));
        let options = pb::ConsumeOptions {
            prefetch: most,
            max_response_bytes: request.max_response_bytes,
            charset: Some(request.charset),
            ack_deadline: request.ack_deadline.or(Some(default_deadline)),
            retry: request.retry,
            ..Default::default()
        };
        let source = Some(consume_request::Source::Queue(request.queue));
        let consume = pb::ConsumeRequest {
            source,
            options: Some(options),
            broker: request.broker,
            ..Default::default()
        };

        let ready = match place.link.get_queue(&queue).await {
            Ok(stats) => stats.ready_messages.min(most.into()) as usize,
            Err(failure) if failure.reason == Reason::AccessDenied => 1,
            Err(failure) if failure.is_transient() => {
                return Err(Failure::unavailable(failure.message));
            }
            Err(failure) => return Err(failure),
        };
        let (consumer, mut responses) = self.open_consumer(call, consume, true).await?;
        let first_by = call.deadline(if ready > 0 { wait.max(READY_WAIT) } else { wait });
        let mut deliveries = gather(&consumer, &mut responses, ready, first_by).await?;
        if deliveries.is_empty() {
            self.refuse_stream(&place, queue).await?;
        } else if request.auto_ack {
            self.acknowledge_pulled(call, &mut deliveries).await?;
        } else {
            // The consumer lives on until its deliveries are settled or their deadline passes.
            tokio::spawn(responses.count());
        }
        Ok(pb::PullResponse { deliveries })
    }

    /// A message too large for the client is not acknowledged, and neither is any behind it.
    async fn acknowledge_pulled(
        self: &Arc<Self>,
        call: &Call,
        deliveries: &mut Vec<pb::Delivery>,
    ) -> Result<()> {
        let too_large = |delivery: &pb::Delivery| {
            delivery.failure.clone().filter(|failure| failure.reason() == Reason::TooLarge)
        };
        if let Some(failure) = too_large(&deliveries[0]) {
            return Err(failure.into());
        }
        deliveries.truncate(
            deliveries.iter().take_while(|delivery| too_large(delivery).is_none()).count(),
        );
        let ack_ids =
            deliveries.iter_mut().map(|delivery| std::mem::take(&mut delivery.ack_id)).collect();
        self.consumer_call(
            call,
            Request::Ack(pb::AckRequest { ack_ids, return_partial_success: false }),
        )
        .await
        .map(drop)
    }

    /// A stream would give every Pull nothing, since each starts at its end.
    async fn refuse_stream(&self, place: &Place, queue: String) -> Result<()> {
        let (known, key) = (
            &self.consumers.not_streams,
            [place.link.name.clone(), place.link.vhost.clone(), queue],
        );
        if known.lock().get(&key).is_some_and(|asked_at| asked_at.elapsed() < QUEUE_TYPE_MEMORY) {
            return Ok(());
        }
        if place.link.is_stream(&key[2]).await == Ok(true) {
            return Err(Failure::unsupported(format!(
                "queue {} is a stream; use Consume with an offset",
                Quoted(&key[2])
            )));
        }
        known.lock().insert(key, Instant::now(), 4096);
        Ok(())
    }
}

/// Takes deliveries until there are as many as were `ready`, or at least one, then stops the flow.
async fn gather(
    consumer: &Consumer,
    responses: &mut Responses,
    ready: usize,
    mut next_by: Instant,
) -> Result<Vec<pb::Delivery>> {
    let mut deliveries = Vec::new();
    loop {
        let next = match consumer.draining.is_cancelled() {
            true => Ok(responses.next().await),
            false => timeout_at(next_by, responses.next()).await,
        };
        match next.map(Option::transpose) {
            Err(_) => consumer.draining.cancel(),
            Ok(response) => {
                let Some(response) = response? else { return Ok(deliveries) };
                match response.notice.as_ref().map(pb::Notice::kind) {
                    Some(NoticeKind::Draining) => return Ok(deliveries),
                    Some(NoticeKind::Interrupted) => {
                        return Err(response
                            .notice
                            .and_then(|notice| notice.failure)
                            .unwrap_or_default()
                            .into());
                    }
                    Some(_) => continue,
                    None => deliveries.extend(response.deliveries),
                }
                next_by = consumer.call.deadline(READY_WAIT / 10);
                if deliveries.len() >= ready {
                    consumer.draining.cancel();
                }
            }
        }
    }
}

impl Consumer {
    /// Settles as the commands come, without waiting for one before taking the next.
    async fn obey(
        &self,
        commands: impl Stream<Item = Result<pb::ConsumeStreamRequest>>,
    ) -> Result<()> {
        let (mut commands, mut unanswered, mut open) =
            (pin!(commands), FuturesOrdered::new(), true);
        let call = Call { answer_by: None, ..self.call.clone() };
        while open || !unanswered.is_empty() {
            tokio::select! {
                biased;
                Some((failures, _answering)) = unanswered.next() => {
                    let failures = listed(failures);
                    if !failures.is_empty() {
                        self.output.send(pb::ConsumeStreamResponse { failures, ..Default::default() }, self.output.room().await);
                    }
                }
                next = commands.next(), if open && unanswered.len() < UNANSWERED_COMMANDS => {
                    open = next.is_some();
                    let mut request = match next.transpose()?.map(|next| next.command) {
                        Some(Some(Command::Ack(ack))) => Request::Ack(ack),
                        Some(Some(Command::Nack(nack))) => Request::Nack(nack),
                        Some(Some(Command::Extend(extend))) => Request::Extend(extend),
                        Some(Some(Command::Start(_)) | None) => return Err(Failure::invalid("after start, each command must be ack, nack, extend or drain")),
                        Some(Some(Command::Drain(_))) | None => {
                            self.draining.cancel();
                            continue;
                        }
                    };
                    if let Some(settle) = Settle::of(&mut request)? {
                        // The stream does not end before this command's failures are in it.
                        let answering = self.attached.token();
                        let settled = self.gateway.settle(&call, settle, true);
                        unanswered.push_back(async move { (settled.await, answering) });
                    }
                }
            }
        }
        Ok(())
    }
}
