//! One source of a stream, from its first channel to its last.

use std::{pin::pin, sync::Arc};

use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{
    attachment::{Attachment, Detached},
    consumer::{Consumer, Membership},
    duplicates::Deduplicator,
    held::Holder,
    options::{Options, Origin},
    temporary::TemporaryQueue,
};
use crate::{
    auth::Grants,
    broker::{STREAM_OFFSET, Subscription, SubscriptionSpec},
    gateway::Place,
    model::{Failure, Quoted, Result, names, time},
    pb::{self, Notice, NoticeKind, Reason, SourceKey, field_value::Kind},
    telemetry::{Counted, METRICS},
};

/// What the calls that manage sources see of one.
pub(super) struct SourceHandle {
    pub description: pb::Source,
    pub draining: CancellationToken,
    /// Cancelled once it will deliver no more.
    pub quiet: CancellationToken,
}

/// What stays the same through reconnects, shared with the retries that are under way.
pub(super) struct Plan {
    pub consumer: Arc<Consumer>,
    pub place: Place,
    pub options: Options,
    pub queue: String,
    membership: Membership,
}

pub(super) struct Source {
    pub plan: Arc<Plan>,
    pub key: Option<SourceKey>,
    pub handle: Arc<SourceHandle>,
    pub holder: Holder,
    pub deduplicator: Option<Deduplicator>,
    /// Unknown until an offset or a delivery gives cause to ask.
    pub is_stream: Option<bool>,
    /// Where a stream queue goes on from.
    pub offset: Option<pb::FieldValue>,
    started_at: Option<prost_types::Timestamp>,
    temporary: Option<TemporaryQueue>,
    delivering: Option<TaskTrackerToken>,
    _held: (OwnedSemaphorePermit, Counted, TaskTrackerToken),
}

impl Plan {
    fn check(&self, grants: &Grants) -> Result<()> {
        match &self.membership {
            Membership::Static { subscription } => grants.subscription(subscription),
            _ => self.options.origin.check_readable(grants, self.place.scope()),
        }
    }

    /// What a stream queue cannot do, because it never takes a message back.
    pub fn not_on_streams(&self, what: &str) -> Failure {
        Failure::unsupported(format!(
            "queue {} is a stream, which has no {what}; it can only be read and acknowledged",
            Quoted(&self.queue)
        ))
    }
}

impl Source {
    pub fn new(
        consumer: Arc<Consumer>,
        membership: Membership,
        description: pb::Source,
    ) -> Result<Self> {
        let (gateway, call) = (&consumer.gateway, &consumer.call);
        let key = match membership {
            Membership::Sole | Membership::Pulled => None,
            _ if description.key.is_empty() => return Err(Failure::invalid("source.key is empty")),
            _ => Some(SourceKey {
                key: description.key.clone(),
                dynamic: membership == Membership::Dynamic,
            }),
        };
        names::check_short("source.key", &description.key)?;
        let place = gateway.place_of(description.broker.as_ref())?;
        let mut options = Options::new(description.clone(), &place.profile, &gateway.limits)?;
        options.single_response = membership == Membership::Pulled;
        let queue = match &options.origin {
            Origin::Queue(name) => name.clone(),
            Origin::Exchange { .. } => TemporaryQueue::new_name(),
        };
        let plan = Arc::new(Plan { consumer: consumer.clone(), place, options, queue, membership });
        plan.check(&*call.caller.grants()?)?;
        if plan.options.retry.names_its_queue() {
            plan.dead_letter_queue()?;
        }
        if plan.options.offset.is_some() && plan.options.ack_deadline.is_some() {
            return Err(plan.not_on_streams("ack deadline"));
        }

        let held = (
            call.tenant.consumers.take(1)?,
            Counted::new(&METRICS.consumers, 1),
            consumer.attached.token(),
        );
        let handle = Arc::new(SourceHandle {
            description,
            draining: consumer.draining.child_token(),
            quiet: CancellationToken::new(),
        });
        if let Some(SourceKey { key, dynamic }) = &key {
            match consumer.keyed.lock().entry((*dynamic, key.clone())) {
                std::collections::btree_map::Entry::Vacant(entry) => {
                    _ = entry.insert(handle.clone())
                }
                _ => {
                    return Err(Failure::new(
                        Reason::Conflict,
                        format!("the stream already has a dynamic source {}", Quoted(key)),
                    ));
                }
            }
        }
        Ok(Self {
            holder: gateway.consumers.holder(&call.tenant),
            deduplicator: plan.options.deduplication.map(|settings| {
                call.tenant.duplicates.of_queue(&plan.place.link, &plan.queue, settings)
            }),
            is_stream: plan.options.offset.is_some().then_some(true),
            offset: plan.options.offset.clone(),
            started_at: None,
            temporary: matches!(plan.options.origin, Origin::Exchange { .. })
                .then(|| TemporaryQueue::new(plan.clone(), key.clone())),
            delivering: Some(consumer.delivering.token()),
            plan,
            key,
            handle,
            _held: held,
        })
    }

    pub async fn attach_by(&mut self, deadline: Instant) -> Result<Subscription> {
        let subscription = self.plan.place.link.patiently(deadline, || self.attach()).await?;
        self.started_at.get_or_insert_with(time::now);
        Ok(subscription)
    }

    /// One attempt.
    async fn attach(&self) -> Result<Subscription> {
        let Plan { place, options, queue, .. } = &*self.plan;
        let attempt = async {
            if let Some(temporary) = &self.temporary {
                temporary.declare().await?;
            }
            let mut offset = self.offset.clone();
            // "Next" has to stay what it was at the start, or an outage would leave a gap.
            if let Some(started_at) = self.started_at
                && self.temporary.is_none()
                && offset
                    .as_ref()
                    .is_none_or(|offset| matches!(offset.as_text(), Some("next" | "last")))
                && self.is_stream != Some(false)
                && place.link.is_stream(queue).await?
            {
                offset = Some(Kind::TimestampValue(started_at).into());
            }
            let mut arguments = options.arguments.clone();
            arguments.extend(offset.map(|offset| (STREAM_OFFSET.into(), offset)));
            place
                .link
                .subscribe(SubscriptionSpec {
                    queue: queue.clone(),
                    prefetch: options.prefetch,
                    exclusive: options.exclusive,
                    arguments,
                })
                .await
        };
        attempt.await.map_err(|failure| match failure.reason {
            Reason::InvalidRequest if failure.message.contains(STREAM_OFFSET) => {
                Failure::unsupported(format!(
                    "options.offset is only for streams, and queue {} is not one",
                    Quoted(queue)
                ))
            }
            // Nothing that a lost set-up call did needs to be known.
            Reason::OutcomeUnknown => Failure::unavailable(failure.message),
            _ => failure,
        })
    }

    /// `attached` is the outcome of the first attempt.
    pub fn spawn(mut self, attached: Result<Subscription>) {
        tokio::spawn(async move {
            let (consumer, key) = (self.plan.consumer.clone(), self.key.clone());
            if let Err(failure) = self.run(attached).await {
                self.release_key();
                match &key {
                    Some(key) => {
                        consumer.notify(NoticeKind::SourceFailed, Some(key), Some(failure))
                    }
                    None => consumer.fail(failure),
                }
            }
            self.fall_quiet();
            if let Some(temporary) = self.temporary.take() {
                temporary.delete().await;
            }
        });
    }

    async fn run(&mut self, mut attached: Result<Subscription>) -> Result<()> {
        let (plan, handle) = (self.plan.clone(), self.handle.clone());
        let consumer = &plan.consumer;
        let mut ended = pin!(async {
            let denied = consumer.call.caller.until_denied(|grants| plan.check(grants));
            tokio::select! {
                () = consumer.stopped.cancelled() => Ok(()),
                denied = denied => Err(denied),
            }
        });
        loop {
            let cause = match attached {
                Ok(subscription) => match Attachment::run(self, subscription, ended.as_mut()).await
                {
                    Detached::Finished(outcome) => return outcome,
                    Detached::Lost(cause) => cause,
                },
                Err(cause) => cause,
            };
            plan.place.link.note_loss(&cause);
            if cause.reason != Reason::BrokerUnavailable || !plan.place.link.recovers() {
                return Err(cause);
            }
            consumer.notify(NoticeKind::Interrupted, self.key.as_ref(), Some(cause));
            attached = tokio::select! {
                biased;
                outcome = &mut ended => return outcome,
                () = handle.draining.cancelled() => return Ok(()),
                subscription = self.resume() => Ok(subscription?),
            };
        }
    }

    async fn resume(&mut self) -> Result<Subscription> {
        let interrupted_at = Instant::now();
        loop {
            self.plan.place.link.pause().await;
            match self.attach_by(Instant::now() + 4 * crate::broker::UNSENT_WAIT).await {
                Err(failure) if failure.reason == Reason::BrokerUnavailable => {}
                // The broker may not have noticed yet that our own last channel is gone.
                Err(failure)
                    if failure.reason == Reason::Conflict
                        && interrupted_at.elapsed()
                            < 4 * self.plan.place.profile.settings.heartbeat => {}
                Err(failure) => return Err(failure),
                Ok(subscription) => {
                    self.plan.consumer.await_address().await;
                    let messages_missed =
                        self.temporary.as_ref().is_some_and(TemporaryQueue::was_made_again);
                    let kind = NoticeKind::Resumed.into();
                    self.plan.consumer.send_notice(Notice {
                        kind,
                        source: self.key.clone(),
                        messages_missed,
                        ..Notice::default()
                    });
                    return Ok(subscription);
                }
            }
        }
    }

    pub fn is_temporary(&self) -> bool {
        self.temporary.is_some()
    }

    pub fn fall_quiet(&mut self) {
        self.delivering = None;
        self.handle.quiet.cancel();
    }

    fn release_key(&self) {
        if let Some(SourceKey { key, dynamic }) = &self.key {
            let (mut keyed, key) = (self.plan.consumer.keyed.lock(), (*dynamic, key.clone()));
            // By now the key may be another source's.
            if keyed.get(&key).is_some_and(|handle| Arc::ptr_eq(handle, &self.handle)) {
                keyed.remove(&key);
            }
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.release_key();
        self.fall_quiet();
    }
}
