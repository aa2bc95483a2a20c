//! Pull: a consumer that delivers once, and lives on until that is settled.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::{consumer::Consumer, output::Responses};
use crate::{
    auth::{Access, Verb},
    gateway::{Call, Gateway, Place},
    model::{Failure, Quoted, Result, names, time},
    pb::{self, NoticeKind, Reason, consume_request, internal::forwarded_call::Call as Request},
};

const MAX_PULL_WAIT: Duration = Duration::from_secs(3600);
const DEFAULT_PULL_DEADLINE: Duration = Duration::from_secs(30);
/// How long the next of the messages that the broker called ready may take to arrive.
const READY_WAIT: Duration = Duration::from_millis(500);
/// Asking whether a queue is a stream leaves a line in the broker's log, so the answer is kept.
const QUEUE_TYPE_MEMORY: Duration = Duration::from_secs(600);

/// What earlier Pulls learnt about a queue.
#[derive(Clone, Copy, Default)]
pub(super) struct Memory {
    found_not_a_stream: Option<Instant>,
    /// About how many fit in a response. What is fetched beyond that has to be requeued, and
    /// counts against the queue's delivery limit.
    fitting: Option<u32>,
}

impl Gateway {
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
        let queue = request.queue.clone();
        let key = [place.link.name.clone(), place.link.vhost.clone(), queue.clone()];
        let mut memory = self.consumers.pulled.lock().get(&key).copied().unwrap_or_default();
        let most = request.max_messages.clamp(1, memory.fitting.unwrap_or(u32::MAX));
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

        let ready = match call.ask(place.link.get_queue(&queue), &place.link).await {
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
        memory.fitting = match deliveries.len() {
            0 => memory.fitting,
            count if count < ready => Some(count as u32),
            _ => memory.fitting.map(|fitting| fitting.max(2 * most)),
        };
        if deliveries.is_empty() {
            memory.refuse_stream(&place, &queue).await?;
        }
        self.consumers.pulled.lock().insert(key, memory, 4096);
        if request.auto_ack && !deliveries.is_empty() {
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
}

impl Memory {
    /// A stream would give every Pull nothing, since each starts at its end.
    async fn refuse_stream(&mut self, place: &Place, queue: &str) -> Result<()> {
        if self.found_not_a_stream.is_none_or(|at| at.elapsed() > QUEUE_TYPE_MEMORY) {
            if place.link.is_stream(queue).await == Ok(true) {
                return Err(Failure::unsupported(format!(
                    "queue {} is a stream; use Consume with an offset",
                    Quoted(queue)
                )));
            }
            self.found_not_a_stream = Some(Instant::now());
        }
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
