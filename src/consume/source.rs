//! One source of a stream, from its first channel to its last.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    SourceContext,
    channel::{self, Detached, Progress},
    duplicates::Duplicates,
    options::{DEFAULT_PULL_DEADLINE, Options, Origin},
    plan::{Membership, Plan},
    queue_facts,
    spill::Holder,
    stream::ConsumerStream,
    temporary::TemporaryQueue,
};
use crate::{
    broker::{Arrival, Owner, PRIORITY, Subscription, SubscriptionSpec, UNSENT_WAIT},
    model::{Failure, Fault, Quoted, Result, fields, names, time, topology::STREAM_OFFSET},
    pb::{self, FieldValue, Notice, NoticeKind, QueueType, Reason, SourceKey, field_value::Kind},
    quota::Permit,
    telemetry::{Counted, LogLimit, METRICS},
};

/// About what a source's task, channel and tables take.
const SOURCE_BYTES: usize = 10 << 10;
/// While its leader moves, a broker can say for a moment that a queue does not exist.
const LEADER_CHANGE: Duration = Duration::from_secs(3);
/// Below any priority that a client is likely to choose.
const DEMOTED_PRIORITY: i64 = i32::MIN as i64 + 1;

pub struct Source {
    pub plan: Arc<Plan>,
    progress: Progress,
    /// Whose connection its channel is on.
    owner: Owner,
    started_at: Option<prost_types::Timestamp>,
    /// Where "next" was at the start.
    next_at_start: Option<i64>,
    temporary: Option<TemporaryQueue>,
    _permits: [Permit; 2],
    _counted: Counted,
    _attached: TaskTrackerToken,
}

fn is_relative(offset: Option<&FieldValue>) -> bool {
    offset.is_none_or(|offset| matches!(offset.as_text(), Some("next" | "last")))
}

impl Source {
    /// Checks a source and takes its key, but does not attach it.
    pub fn new(
        context: &Arc<SourceContext>,
        stream: &Arc<ConsumerStream>,
        membership: Membership,
        asked: pb::Source,
    ) -> Result<Self> {
        let (call, description) = (&stream.call, stream.with_defaults(asked));
        let key = match membership {
            Membership::Sole | Membership::Pulled { .. } => None,
            _ if description.key.is_empty() => return Err(Failure::invalid("source.key is empty")),
            _ => Some(SourceKey {
                key: description.key.clone(),
                dynamic: membership == Membership::Dynamic,
            }),
        };
        names::check_short("source.key", &description.key)?;
        let target = context.brokers.target_of(description.broker.as_ref())?;
        let mut options = Options::new(description.clone(), &context.limits)?;
        options.single_response = matches!(membership, Membership::Pulled { .. });
        let queue = match &options.origin {
            Origin::Queue(name) => name.clone(),
            Origin::Exchange { .. } => TemporaryQueue::new_name(),
        };
        let (context, copies_logged) = (context.clone(), LogLimit::default());
        let plan = Arc::new(Plan {
            context,
            stream: stream.clone(),
            target,
            options,
            queue,
            key,
            membership,
            copies_logged,
        });

        plan.check(&*call.caller.grants()?)?;
        if plan.options.retry.dead_letter_queue.is_some() {
            plan.dead_letter_queue()?;
        }
        if plan.options.offset.is_some() {
            plan.check_type(QueueType::Stream)?;
        }
        let permits = [call.quota.consumers.try_take(1)?, call.quota.calls.try_take(SOURCE_BYTES)?];
        let deduplicator = plan.options.deduplication.map(|settings| {
            let duplicates = plan.context.duplicates.get(call.owner(), Duplicates::default);
            duplicates.of_queue(
                plan.target.vhost.key(),
                &plan.queue,
                settings,
                &call.quota.remembered,
            )
        });
        let progress = Progress {
            handle: stream.add_handle(plan.key.as_ref(), description)?,
            holder: Holder::new(
                plan.context.spill_folder.clone(),
                &call.quota,
                &plan.context.limits,
            ),
            deduplicator,
            is_stream: plan.options.offset.is_some().then_some(true),
            offset: plan.options.offset.clone(),
            consumer_timeout: plan.target.profile.settings.consumer_timeout,
            is_demoted: false,
            delivering: Some(stream.delivering.token()),
        };
        Ok(Self {
            temporary: plan
                .is_temporary()
                .then(|| TemporaryQueue::new(plan.clone(), progress.handle.clone())),
            owner: Owner::Identity(call.owner().clone()),
            started_at: None,
            next_at_start: None,
            _permits: permits,
            _counted: Counted::new(&METRICS.consumers, 1),
            _attached: stream.attached.token(),
            plan,
            progress,
        })
    }

    pub async fn attach_by(&mut self, deadline: Instant) -> Result<Subscription> {
        let plan = self.plan.clone();
        let connector = &plan.target.vhost.connector;
        if self.started_at.is_none() {
            let kind = connector.patiently(deadline, || self.queue_type()).await?;
            self.learn_about_queue(kind).await?;
        }
        let subscription = connector.patiently(deadline, || self.attach()).await?;
        self.started_at.get_or_insert_with(time::now);
        Ok(subscription)
    }

    async fn queue_type(&self) -> Result<QueueType> {
        if self.plan.is_temporary() {
            return Ok(QueueType::Classic);
        }
        // What this call cannot find out, consuming will say more precisely.
        match self.plan.declarer().queue_type(&self.plan.queue).await {
            Err(failure) if failure.is_transient() && failure.reason != Reason::LimitReached => {
                Err(Failure::unavailable(failure.message))
            }
            kind => Ok(kind.unwrap_or_default()),
        }
    }

    async fn learn_about_queue(&mut self, kind: QueueType) -> Result<()> {
        let (plan, progress) = (&self.plan, &mut self.progress);
        plan.check_type(kind)?;
        progress.consumer_timeout = queue_facts::consumer_timeout(plan).await;
        if let Some(deadline) =
            plan.options.ack_deadline.filter(|deadline| *deadline > progress.consumer_timeout)
            && !(plan.options.single_response && deadline == DEFAULT_PULL_DEADLINE)
        {
            return Err(Failure::invalid(format!(
                "ack_deadline is {deadline:?}; it must be at most {:?}, the broker's consumer timeout \
     (the queue's x-consumer-timeout, or else the profile's consumer_timeout)",
                progress.consumer_timeout
            )));
        }
        if kind == QueueType::Stream {
            progress.is_stream = Some(true);
            if progress.offset.as_ref().is_none_or(|offset| offset.as_text() == Some("next")) {
                self.next_at_start = queue_facts::next_offset(plan, &self.owner).await;
            }
        }
        Ok(())
    }

    /// One attempt.
    async fn attach(&self) -> Result<Subscription> {
        let attempt = async {
            if let Some(temporary) = &self.temporary {
                temporary.declare().await?;
            }
            let (spec, subscriber) = (self.spec(), &self.plan.target.vhost.subscriber);
            let mut subscribed = subscriber.subscribe(&self.owner, spec.clone()).await;
            // A stream can be read only on a node that has a replica of it.
            if subscribed
                .as_ref()
                .is_err_and(|failure| failure.fault == Some(Fault::NoLocalReplica))
            {
                for address in 0..self.plan.target.profile.endpoints.len() {
                    let there = subscriber
                        .subscribe(&Owner::AtAddress(self.owner.name(), address), spec.clone())
                        .await;
                    if there.is_ok() {
                        subscribed = there;
                        break;
                    }
                }
            }
            subscribed
        };
        attempt.await.map_err(|failure| match failure {
            Failure { fault: Some(Fault::NotAStream(_)), .. } => {
                let queue = Quoted(&self.plan.queue);
                Failure::unsupported(format!(
                    "options.offset is only for streams, and queue {queue} is not one"
                ))
            }
            // Nothing that a lost set-up call did needs to be known.
            Failure { reason: Reason::OutcomeUnknown, .. } => Failure::unavailable(failure.message),
            _ => failure,
        })
    }

    fn spec(&self) -> SubscriptionSpec {
        let (options, mut offset) = (&self.plan.options, self.progress.offset.clone());
        // "Next" has to stay what it was at the start, or an outage would leave a gap.
        if let Some(started_at) = self.started_at
            && self.progress.is_stream == Some(true)
            && is_relative(offset.as_ref())
        {
            offset = Some(
                self.next_at_start.map_or(Kind::TimestampValue(started_at).into(), fields::integer),
            );
        }
        let mut arguments = options.arguments.clone();
        arguments.extend(offset.map(|offset| (STREAM_OFFSET.into(), offset)));
        if self.progress.is_demoted {
            arguments.insert(PRIORITY.into(), fields::integer(DEMOTED_PRIORITY));
        }
        SubscriptionSpec {
            queue: self.plan.queue.clone(),
            prefetch: if self.progress.is_demoted { 1 } else { options.prefetch },
            exclusive: options.exclusive,
            arguments,
            by_get: self.plan.membership == Membership::Pulled { by_get: true },
        }
    }

    /// `attached` is the outcome of the first attempt.
    pub fn spawn(mut self, attached: Result<Subscription>) {
        tokio::spawn(async move {
            let plan = self.plan.clone();
            if let Err(failure) = self.run(attached).await {
                plan.stream.remove_handle(plan.key.as_ref(), &self.progress.handle);
                match &plan.key {
                    Some(key) => {
                        plan.stream.notify(NoticeKind::SourceFailed, Some(key), Some(failure))
                    }
                    None => plan.stream.fail(failure),
                }
            }
            self.progress.fall_quiet();
            if let Some(temporary) = self.temporary.take() {
                temporary.delete().await;
            }
        });
    }

    async fn run(&mut self, mut attached: Result<Subscription>) -> Result<()> {
        let (plan, handle) = (self.plan.clone(), self.progress.handle.clone());
        let mut ended = pin!(async {
            tokio::select! {
                () = plan.stream.stopped.cancelled() => Ok(()),
                denied = plan.stream.call.caller.until_denied(|grants| plan.check(grants)) => Err(denied),
                failure = handle.failure.wait() => Err(failure.clone()),
            }
        });
        loop {
            let detached = match attached {
                Ok(subscription) => {
                    channel::run(&plan, &mut self.progress, subscription, ended.as_mut()).await
                }
                Err(cause) => Detached::Lost(cause),
            };
            let cause = match detached {
                Detached::Finished(outcome) => return outcome,
                Detached::Lost(cause) => cause,
                Detached::Replaced(mut old) => {
                    // The new one comes first, so that an auto-delete queue always has a consumer.
                    let mut attaching = Box::pin(self.attach_by(Instant::now() + UNSENT_WAIT));
                    attached = loop {
                        tokio::select! {
                            attached = &mut attaching => break attached,
                            // Left untaken, these would stop the connection from being read.
                            Arrival::Delivery(_) = old.next() => {}
                        }
                    };
                    old.close().await;
                    continue;
                }
            };
            if cause.reason != Reason::BrokerUnavailable || !plan.target.vhost.connector.recovers()
            {
                return Err(cause);
            }
            // A stream can hold a message that the broker fails to write out, again and again.
            if cause.fault == Some(Fault::Crashed) && self.progress.is_stream == Some(true) {
                self.owner = Owner::Identity(
                    format!("{} reading {}", plan.stream.call.owner(), plan.queue).into(),
                );
            }
            plan.stream.notify(NoticeKind::Interrupted, plan.key.as_ref(), Some(cause));
            attached = tokio::select! {
                biased;
                outcome = &mut ended => return outcome,
                () = handle.draining.cancelled() => return Ok(()),
                subscription = Box::pin(self.resume()) => Ok(subscription?),
            };
        }
    }

    async fn resume(&mut self) -> Result<Subscription> {
        let (plan, interrupted_at, mut missing_since) = (self.plan.clone(), Instant::now(), None);
        let subscription = loop {
            plan.target.vhost.connector.pause().await;
            let failure = match self.attach_by(Instant::now() + 4 * UNSENT_WAIT).await {
                Ok(subscription) => break subscription,
                Err(failure) => failure,
            };
            let may_pass = match failure.reason {
                Reason::BrokerUnavailable => true,
                // The broker may not have noticed yet that our own last channel is gone.
                Reason::Conflict => {
                    interrupted_at.elapsed() < 4 * plan.target.profile.settings.heartbeat
                }
                Reason::NotFound => {
                    missing_since.get_or_insert_with(Instant::now).elapsed() < LEADER_CHANGE
                }
                _ => false,
            };
            if !may_pass {
                return Err(failure);
            }
        };
        plan.stream.await_address().await;
        plan.stream.send_notice(Notice {
            kind: NoticeKind::Resumed.into(),
            source: plan.key.clone(),
            messages_missed: self.temporary.as_ref().is_some_and(TemporaryQueue::may_have_missed),
            ..Notice::default()
        });
        Ok(subscription)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.plan.stream.remove_handle(self.plan.key.as_ref(), &self.progress.handle);
        self.progress.fall_quiet();
    }
}
