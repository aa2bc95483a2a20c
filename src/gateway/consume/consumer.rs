//! One stream: its sources, its notices and its end.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, interval_at};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    NamedSubscription, ids,
    options::with_defaults,
    output::{self, Output, Responses},
    source::{Source, SourceHandle},
};
use crate::{
    broker::{Mailbox, detached},
    gateway::{Call, Gateway},
    model::{Failure, Quoted, Result, names},
    pb::{self, Notice, NoticeKind, Reason, SourceKey, consume_request, source::Origin},
};

/// At start-up, how long a consumer waits for the address that other replicas will need.
const ADDRESS_WAIT: Duration = Duration::from_millis(500);

pub(super) struct Consumer {
    pub gateway: Arc<Gateway>,
    pub call: Call,
    key: String,
    mailbox: Arc<Mailbox>,
    generations: AtomicU32,
    pub output: Output,
    /// For dynamic sources.
    defaults: (pb::ConsumeOptions, Option<pb::Broker>),
    /// By whether they are dynamic, then by key.
    pub keyed: Mutex<BTreeMap<(bool, String), Arc<SourceHandle>>>,
    pub draining: CancellationToken,
    pub stopped: CancellationToken,
    /// The first one decided stands.
    outcome: OnceLock<Result<()>>,
    /// Sources that may still deliver, and sources that hold a channel.
    pub delivering: TaskTracker,
    pub attached: TaskTracker,
}

/// How a source came to be in its stream, which decides what allows it.
#[derive(Clone, PartialEq)]
pub(super) enum Membership {
    /// The request's own queue or exchange. Its failure ends the stream.
    Sole,
    Pulled,
    Static {
        subscription: String,
    },
    Dynamic,
}

impl Gateway {
    /// Returns once the sources are attached. If the caller leaves first, they are let go again.
    pub(super) async fn open_consumer(
        self: &Arc<Self>,
        call: &Call,
        request: pb::ConsumeRequest,
        pulled: bool,
    ) -> Result<(Arc<Consumer>, Responses)> {
        let grants = call.caller.grants()?;
        if self.draining.is_cancelled() {
            return Err(Failure::shutting_down());
        }
        let (catalog, unnamed) = (self.catalog.borrow().clone(), NamedSubscription::default());
        let mut subscription = &unnamed;
        // A client that says so counts on getting back whatever it leaves unsettled.
        let will_settle =
            request.options.as_ref().and_then(|options| options.auto_ack) == Some(false);
        let sole = |origin| {
            let membership = if pulled { Membership::Pulled } else { Membership::Sole };
            vec![(membership, pb::Source { origin: Some(origin), ..Default::default() })]
        };
        let mut wanted = match request.source {
            Some(consume_request::Source::Queue(queue)) => sole(Origin::Queue(queue)),
            Some(consume_request::Source::Exchange(exchange)) => sole(Origin::Exchange(exchange)),
            Some(consume_request::Source::Subscription(name)) => {
                grants.subscription(&name)?;
                subscription = catalog.subscriptions.get(&name).ok_or_else(|| {
                    Failure::not_found(format!("there is no subscription {}", Quoted(&name)))
                })?;
                subscription
                    .sources
                    .iter()
                    .map(|source| {
                        let mut source = source.clone();
                        if will_settle {
                            source.options.get_or_insert_default().auto_ack = Some(false);
                        }
                        (Membership::Static { subscription: name.clone() }, source)
                    })
                    .collect()
            }
            None if request.sources.is_empty() && !request.start_empty => {
                return Err(Failure::invalid(
                    "set queue, exchange, subscription or sources; or start_empty, to add sources \
                     later",
                ));
            }
            None => Vec::new(),
        };
        wanted.extend(request.sources.into_iter().map(|source| (Membership::Dynamic, source)));

        let (output, responses) = output::channel();
        let consumer = Arc::new(Consumer {
            gateway: self.clone(),
            call: call.clone(),
            key: format!("{}.{}", self.consumers.replica, &names::random_id()[..24]),
            mailbox: self.default_link().mailbox().clone(),
            generations: AtomicU32::new(0),
            output,
            defaults: (
                with_defaults(request.options, &subscription.options),
                request.broker.or(subscription.broker.clone()),
            ),
            keyed: Mutex::default(),
            draining: self.draining.child_token(),
            stopped: CancellationToken::new(),
            outcome: OnceLock::new(),
            delivering: TaskTracker::new(),
            attached: TaskTracker::new(),
        });
        let sources = wanted
            .into_iter()
            .map(|(membership, source)| consumer.admit(membership, source))
            .collect::<Result<_>>();
        let started = match sources {
            Ok(sources) => {
                detached(
                    self.consumers
                        .running
                        .track_future(consumer.clone().start(sources, request.start_empty)),
                )
                .await
            }
            Err(failure) => Err(failure),
        };
        started.map(|()| (consumer, responses))
    }
}

impl Consumer {
    /// Checks a source and takes its key, but does not attach it.
    pub fn admit(self: &Arc<Self>, membership: Membership, source: pb::Source) -> Result<Source> {
        let (options, broker) = &self.defaults;
        let source = pb::Source {
            options: Some(with_defaults(source.options, options)),
            broker: source.broker.or(broker.clone()),
            ..source
        };
        Source::new(self.clone(), membership, source)
    }

    async fn start(self: Arc<Self>, mut sources: Vec<Source>, may_be_empty: bool) -> Result<()> {
        let deadline = self.call.deadline(crate::broker::UNSENT_WAIT);
        let attached = join_all(sources.iter_mut().map(|source| source.attach_by(deadline))).await;
        let failures = || {
            sources
                .iter()
                .zip(&attached)
                .filter_map(|(source, attached)| Some((source, attached.as_ref().err()?)))
        };
        let none_attached = failures().count() == sources.len() && !may_be_empty;
        if let Some((_, failure)) =
            failures().find(|(source, _)| source.key.is_none() || none_attached)
        {
            return Err(failure.clone());
        }
        self.mailbox.first_attempt(Instant::now() + ADDRESS_WAIT).await;
        self.gateway.consumers.streams.lock().insert(self.key.clone(), self.clone());
        self.notify(NoticeKind::Ready, None, None);
        sources.into_iter().zip(attached).for_each(|(source, attached)| source.spawn(attached));
        self.gateway.consumers.running.spawn(self.clone().supervise());
        Ok(())
    }

    async fn supervise(self: Arc<Self>) {
        let drained = async {
            self.draining.cancelled().await;
            self.delivering.close();
            self.delivering.wait().await;
            self.notify(NoticeKind::Draining, None, None);
            self.attached.close();
            self.attached.wait().await;
        };
        let heartbeats = async {
            let period = self.gateway.consumers.idle_notice_interval;
            let mut ticks = interval_at(Instant::now() + period, period);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            let mut announced = self.mailbox.address();
            loop {
                // The consumer id holds the address, so the client has to learn a new one.
                let moved = tokio::select! {
                    _ = ticks.tick() => false,
                    () = self.mailbox.moved_from(announced.clone()) => true,
                };
                if moved || self.output.was_idle() {
                    announced = self.mailbox.address();
                    self.notify(NoticeKind::Heartbeat, None, None);
                }
            }
        };
        tokio::select! {
            biased;
            () = self.stopped.cancelled() => {}
            () = drained => {}
            () = self.gateway.stopping.cancelled() => self.fail(Failure::shutting_down()),
            denied = self.call.caller.until_denied(|_| Ok(())) => self.fail(denied),
            () = self.output.abandoned() => {}
            () = heartbeats => {}
        }
        self.stopped.cancel();
        self.attached.close();
        self.attached.wait().await;
        self.gateway.consumers.streams.lock().remove(&self.key);
        let outcome = self.outcome.get().cloned();
        self.output.end(outcome.unwrap_or_else(|| {
            if self.gateway.draining.is_cancelled() {
                Err(Failure::shutting_down())
            } else {
                Ok(())
            }
        }));
    }

    pub fn fail(&self, failure: Failure) {
        let _ = self.outcome.set(Err(failure));
        self.stopped.cancel();
    }

    /// After an outage, gives the mailbox a moment to come back, so that ids hold its new address.
    pub async fn await_address(&self) {
        let _ = self.mailbox.opened(Instant::now() + ADDRESS_WAIT).await;
    }

    /// Resolves once the ids given so far name an address where nobody is.
    pub fn address_moved(&self) -> impl Future<Output = ()> + '_ {
        self.mailbox.moved_from(self.mailbox.address())
    }

    pub fn id(&self) -> String {
        self.with_address(&self.key)
    }

    pub fn with_address(&self, key: &str) -> String {
        ids::with_address(self.mailbox.address().as_deref(), key)
    }

    /// Names one channel's deliveries, so that a tag from an earlier channel means nothing.
    pub fn next_attachment_key(&self) -> String {
        format!("{}.{}", self.key, self.generations.fetch_add(1, Ordering::Relaxed))
    }

    pub fn notify(&self, kind: NoticeKind, source: Option<&SourceKey>, failure: Option<Failure>) {
        self.send_notice(Notice {
            kind: kind.into(),
            source: source.cloned(),
            failure: failure.map(Into::into),
            ..Notice::default()
        });
    }

    pub fn send_notice(&self, notice: Notice) {
        if !self.output.notify(Notice { consumer_id: self.id(), ..notice }) {
            self.fail(Failure::new(
                Reason::LimitReached,
                "the client has stopped reading its notices",
            ));
        }
    }
}
