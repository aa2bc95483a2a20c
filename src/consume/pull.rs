//! Pull: a consumer that delivers once, and lives on until that is settled.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    Control, Responses, options::DEFAULT_PULL_DEADLINE, plan::Membership, stream::ConsumerStream,
};
use crate::{
    auth::{Access, Verb},
    broker::VhostKey,
    call::Call,
    model::{Failure, Result, names, time},
    pb::{
        self, NoticeKind, QueueType, Reason, consume_request,
        internal::forwarded_call::Call as Request,
    },
    topology::ask,
};

const MAX_PULL_WAIT: Duration = Duration::from_hours(1);
/// How long the next of the messages that the broker called ready may take to arrive.
const READY_WAIT: Duration = Duration::from_millis(500);
const REMEMBERED_QUEUES: usize = 4096;

pub struct Pulls {
    control: Arc<Control>,
    /// About how many of each queue's messages fit in a response. What is fetched beyond that has to be
    /// requeued, and counts against the queue's delivery limit.
    fitting: Mutex<LruCache<QueueKey, u32>>,
}

#[derive(PartialEq, Eq, Hash)]
struct QueueKey {
    vhost: VhostKey,
    queue: String,
}

impl Pulls {
    pub fn new(control: Arc<Control>) -> Self {
        Self { control, fitting: LruCache::new(REMEMBERED_QUEUES).into() }
    }

    pub async fn pull(&self, call: &Call, request: pb::PullRequest) -> Result<pb::PullResponse> {
        let streams = &self.control.streams;
        let (grants, target) =
            (call.caller.grants()?, streams.context.brokers.target_of(request.broker.as_ref())?);
        names::check_name("queue", &request.queue)?;
        grants.check(target.scope(), Access::queue(Verb::Read, &request.queue))?;
        let wait =
            time::optional_duration("wait", request.wait, MAX_PULL_WAIT)?.unwrap_or_default();
        if request.max_messages > u16::MAX.into() {
            return Err(Failure::invalid(format!(
                "max_messages is {}; the limit is 65535",
                request.max_messages
            )));
        }
        let key = QueueKey { vhost: target.vhost.key().clone(), queue: request.queue.clone() };
        let fitting = self.fitting.lock().get(&key).copied();
        let most = request.max_messages.clamp(1, fitting.unwrap_or(u32::MAX));
        let default_deadline = time::to_proto(DEFAULT_PULL_DEADLINE);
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

        let declarer = target.vhost.declarer(call.owner());
        let look = async {
            let ready = match declarer.get_queue(&key.queue).await {
                Err(failure) if failure.reason == Reason::AccessDenied => 1,
                stats => stats?.ready_messages.min(most.into()) as usize,
            };
            Ok((ready, declarer.queue_type(&key.queue).await?))
        };
        let (ready, kind) =
            ask(call, &target.vhost, look).await.map_err(|failure| match failure.reason {
                Reason::OutcomeUnknown => Failure::unavailable(failure.message),
                _ => failure,
            })?;

        // Only a classic queue can be auto-delete, and a consumer's end would then delete it.
        let membership = Membership::Pulled { by_get: kind != QueueType::Quorum };
        let (stream, mut responses) = streams.open(call, consume, membership).await?;
        let first_by = call.deadline(if ready > 0 { wait.max(READY_WAIT) } else { wait });
        let gathered = gather(&stream, &mut responses, ready, first_by).await;
        let mut deliveries = gathered.inspect_err(|_| declarer.forget_queue(&key.queue))?;
        let fitting = match deliveries.len() {
            0 => fitting,
            count if count < ready => Some(count as u32),
            _ => fitting.map(|fitting| fitting.max(2 * most)),
        };
        if let Some(fitting) = fitting {
            self.fitting.lock().insert(key, fitting);
        }

        if request.auto_ack && !deliveries.is_empty() {
            // What goes back from here never reached a worker, so it uses up no attempt.
            stream.drain();
            self.acknowledge_pulled(call, &mut deliveries).await?;
        } else {
            // The consumer lives on until its deliveries are settled or their deadline passes.
            tokio::spawn(responses.count());
        }
        Ok(pb::PullResponse { deliveries })
    }

    /// A message too large for the client is not acknowledged, and neither is any behind it.
    async fn acknowledge_pulled(
        &self,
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
        let request = Request::Ack(pb::AckRequest { ack_ids, return_partial_success: false });
        self.control.answer(call, request, false).await.map(drop)
    }
}

/// Takes deliveries until there are as many as were `ready`, or at least one, then stops the flow.
async fn gather(
    stream: &ConsumerStream,
    responses: &mut Responses,
    ready: usize,
    mut next_by: Instant,
) -> Result<Vec<pb::Delivery>> {
    let mut deliveries = Vec::new();
    loop {
        let next = match stream.draining.is_cancelled() {
            true => Ok(responses.next().await),
            false => timeout_at(next_by, responses.next()).await,
        };
        match next.map(Option::transpose) {
            Err(_) => stream.draining.cancel(),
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
                next_by = stream.call.deadline(READY_WAIT / 10);
                if deliveries.len() >= ready {
                    stream.draining.cancel();
                }
            }
        }
    }
}
