//! Opens streams, and watches each to its end.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior, interval_at},
};
use tokio_util::task::TaskTracker;

use super::{
    NamedSubscriptions, SourceContext,
    options::with_defaults,
    output::{self, Responses},
    plan::Membership,
    source::Source,
    stream::{ADDRESS_WAIT, ConsumerStream},
    subscriptions::NamedSubscription,
};
use crate::{
    broker::{UNSENT_WAIT, detached},
    call::Call,
    model::{Failure, Quoted, Result, names},
    pb::{self, NoticeKind, consume_request, source::Origin},
    shutdown::Shutdown,
};

pub struct Streams {
    pub(super) context: Arc<SourceContext>,
    pub(super) shutdown: Shutdown,
    subscriptions: watch::Receiver<Arc<NamedSubscriptions>>,
    idle_notice_interval: Duration,
    open: Mutex<HashMap<String, Arc<ConsumerStream>>>,
    /// One task for each stream, which a drain waits for.
    pub running: TaskTracker,
}

impl Streams {
    pub fn new(
        context: Arc<SourceContext>,
        shutdown: Shutdown,
        subscriptions: watch::Receiver<Arc<NamedSubscriptions>>,
        idle_notice_interval: Duration,
    ) -> Self {
        Self {
            context,
            shutdown,
            subscriptions,
            idle_notice_interval,
            open: Mutex::default(),
            running: TaskTracker::new(),
        }
    }

    pub async fn consume(
        self: &Arc<Self>,
        call: &Call,
        request: pb::ConsumeRequest,
    ) -> Result<Responses> {
        self.open(call, request, Membership::Sole).await.map(|(_, responses)| responses)
    }

    pub(super) fn find(&self, key: &str) -> Option<Arc<ConsumerStream>> {
        self.open.lock().get(key).cloned()
    }

    /// Returns once the sources are attached. If the caller leaves first, they are let go again.
    /// `own` is the membership of the request's own queue or exchange.
    pub(super) async fn open(
        self: &Arc<Self>,
        call: &Call,
        request: pb::ConsumeRequest,
        own: Membership,
    ) -> Result<(Arc<ConsumerStream>, Responses)> {
        let grants = call.caller.grants()?;
        if self.shutdown.draining.is_cancelled() {
            return Err(Failure::shutting_down());
        }
        let (catalog, unnamed) =
            (self.subscriptions.borrow().clone(), NamedSubscription::default());
        let mut subscription = &unnamed;
        let sole = |origin| vec![(own, pb::Source { origin: Some(origin), ..Default::default() })];
        let mut wanted = match request.source {
            Some(consume_request::Source::Queue(queue)) => sole(Origin::Queue(queue)),
            Some(consume_request::Source::Exchange(exchange)) => sole(Origin::Exchange(exchange)),
            Some(consume_request::Source::Subscription(name)) => {
                grants.subscription(&name)?;
                let missing =
                    || Failure::not_found(format!("there is no subscription {}", Quoted(&name)));
                subscription = catalog.0.get(&name).ok_or_else(missing)?;
                let mut sources = subscription.sources.clone();
                // A client that says so counts on getting back whatever it leaves unsettled.
                if request.options.as_ref().and_then(|options| options.auto_ack) == Some(false) {
                    sources.iter_mut().for_each(|source| {
                        source.options.get_or_insert_default().auto_ack = Some(false)
                    });
                }
                sources
                    .into_iter()
                    .map(|source| (Membership::Static { subscription: name.clone() }, source))
                    .collect()
            }
            None if request.sources.is_empty() && !request.start_empty => {
                return Err(Failure::invalid(
                    "set queue, exchange, subscription or sources; or start_empty, to add sources later",
                ));
            }
            None => Vec::new(),
        };
        wanted.extend(request.sources.into_iter().map(|source| (Membership::Dynamic, source)));

        let (replicas, (output, responses)) =
            (&self.context.replicas, output::channel(&call.quota.responses));
        let key = format!("{}.{}", replicas.own_id, &names::random_id()[..24]);
        let defaults = pb::Source {
            options: Some(with_defaults(request.options, &subscription.options)),
            broker: request.broker.or(subscription.broker.clone()),
            ..Default::default()
        };
        let stream = Arc::new(ConsumerStream::new(
            call.clone(),
            key,
            replicas.mailbox(),
            output,
            defaults,
            &self.shutdown.draining,
        ));
        let sources = wanted
            .into_iter()
            .map(|(membership, source)| Source::new(&self.context, &stream, membership, source));
        let start = self.clone().start(
            stream.clone(),
            sources.collect::<Result<_>>()?,
            request.start_empty,
        );
        detached(self.running.track_future(start)).await.map(|()| (stream, responses))
    }

    async fn start(
        self: Arc<Self>,
        stream: Arc<ConsumerStream>,
        mut sources: Vec<Source>,
        may_be_empty: bool,
    ) -> Result<()> {
        let deadline = stream.call.deadline(UNSENT_WAIT);
        let attached = join_all(sources.iter_mut().map(|source| source.attach_by(deadline))).await;
        if let Some(failure) = Self::fatal_failure(&sources, &attached, may_be_empty) {
            return Err(failure);
        }

        stream.mailbox.first_attempt(Instant::now() + ADDRESS_WAIT).await;
        self.open.lock().insert(stream.key.clone(), stream.clone());
        stream.notify(NoticeKind::Ready, None, None);
        sources.into_iter().zip(attached).for_each(|(source, attached)| source.spawn(attached));
        self.running.spawn(self.clone().supervise(stream));
        Ok(())
    }

    /// A source with a key may fail alone, unless that leaves the stream with none.
    fn fatal_failure<T>(
        sources: &[Source],
        attached: &[Result<T>],
        may_be_empty: bool,
    ) -> Option<Failure> {
        let none_attached = attached.iter().all(Result::is_err) && !may_be_empty;
        sources
            .iter()
            .zip(attached)
            .filter(|(source, _)| source.plan.key.is_none() || none_attached)
            .find_map(|(_, attached)| attached.as_ref().err().cloned())
    }

    async fn supervise(self: Arc<Self>, stream: Arc<ConsumerStream>) {
        let drained = async {
            stream.draining.cancelled().await;
            stream.delivering.close();
            stream.delivering.wait().await;
            stream.notify(NoticeKind::Draining, None, None);
            stream.attached.close();
            stream.attached.wait().await;
        };
        tokio::select! {
            biased;
            () = stream.stopped.cancelled() => {}
            () = drained => {}
            () = self.shutdown.stopping.cancelled() => stream.fail(Failure::shutting_down()),
            denied = stream.call.caller.until_denied(|_| Ok(())) => stream.fail(denied),
            () = stream.output.abandoned() => {}
            () = self.send_heartbeats(&stream) => {}
        }
        stream.stopped.cancel();
        stream.attached.close();
        stream.attached.wait().await;
        self.open.lock().remove(&stream.key);
        let shutting_down = || self.shutdown.draining.is_cancelled().then(Failure::shutting_down);
        stream.output.end(stream.failure.get().cloned().or_else(shutting_down).map_or(Ok(()), Err));
    }

    async fn send_heartbeats(&self, stream: &ConsumerStream) {
        let mut ticks =
            interval_at(Instant::now() + self.idle_notice_interval, self.idle_notice_interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut announced = stream.mailbox.address();
        loop {
            // The consumer id holds the address, so the client has to learn a new one.
            let moved = tokio::select! {
                _ = ticks.tick() => false,
                () = stream.mailbox.moved_from(announced.clone()) => true,
            };
            if moved || stream.output.was_idle() {
                announced = stream.mailbox.address();
                stream.notify(NoticeKind::Heartbeat, None, None);
            }
        }
    }
}
