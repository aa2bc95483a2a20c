//! The publishes of one request, from their checks to their guarantees.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{
    Backlogs, Targets, VhostPublisher,
    admission::Admission,
    idempotency::{Claim, Idempotency, Keyed},
    prepare::{Prepared, Preparer},
    target::Target,
};
use crate::{
    broker::{Sending, UNSENT_WAIT, Verdict, detached},
    call::Call,
    config::{Limits, LiveSettings},
    model::{Failure, Result},
    outbox::Outbox,
    pb::{Guarantee, PublishRequest, PublishResponse, internal::Publication},
    quota::PerIdentity,
    shutdown::Shutdown,
    telemetry::METRICS,
};

/// How long a message with a failover waits for a broker that is not connected.
const FAILOVER_WAIT: Duration = Duration::from_secs(1);
/// A channel's task needs this long to notice that an unsent publish has run out of time.
const NOTICE_TIME: Duration = Duration::from_millis(70);

/// What every publish may need.
pub struct PublishPath {
    pub settings: LiveSettings,
    pub limits: Arc<Limits>,
    pub targets: Arc<Targets>,
    pub backlogs: Arc<Backlogs>,
    pub outbox: Option<Arc<Outbox>>,
    pub shutdown: Shutdown,
}

#[derive(Default)]
pub(super) struct IdempotencyKeys(PerIdentity<Mutex<Idempotency>>);

pub(super) struct Session<'a> {
    path: &'a PublishPath,
    keys: &'a IdempotencyKeys,
    call: &'a Call,
    pub preparer: Preparer,
    admission: Admission,
    /// That of the previous message, which is nearly always that of the next.
    publisher: Option<Arc<VhostPublisher>>,
    outage_wait_ends: Option<Instant>,
}

/// A publish that has taken its place in the order.
pub(super) enum Pending {
    Known(Result<PublishResponse>),
    Confirm { verdict: Verdict, message_id: String },
    Other(BoxFuture<'static, Result<PublishResponse>>),
}

/// Frees its key however the call ends, also if the caller leaves while it waits for admission.
struct FirstUse {
    keys: Arc<Mutex<Idempotency>>,
    keyed: Keyed,
    outcome: Option<Result<PublishResponse>>,
}

impl Drop for FirstUse {
    fn drop(&mut self) {
        let left = "the first call with this idempotency_key left before anything was sent";
        let outcome = self.outcome.take().unwrap_or_else(|| Err(Failure::unavailable(left)));
        self.keys.lock().finish(self.keyed, &outcome);
    }
}

fn published(message_id: String) -> PublishResponse {
    PublishResponse { message_id, ..PublishResponse::default() }
}

pub(super) fn need_outbox(outbox: &Option<Arc<Outbox>>) -> Result<&Arc<Outbox>> {
    outbox
        .as_ref()
        .ok_or_else(|| Failure::unsupported("this gateway has no outbox; set server.data_dir"))
}

impl Pending {
    async fn resolve(self) -> Result<PublishResponse> {
        match self {
            Self::Known(outcome) => outcome,
            Self::Confirm { verdict, message_id } => verdict.await.map(|()| published(message_id)),
            Self::Other(outcome) => outcome.await,
        }
    }

    /// What the caller is told.
    pub async fn answer(self, by: Option<Instant>) -> Result<PublishResponse> {
        let late = |_| {
            Err(Failure::unknown("not confirmed by the call's deadline; a retry may duplicate it"))
        };
        let outcome = match by {
            Some(by) => timeout_at(by, self.resolve()).await.unwrap_or_else(late),
            None => self.resolve().await,
        };
        METRICS.count_publish(outcome.as_ref().err().map(|failure| failure.reason));
        outcome
    }
}

impl<'a> Session<'a> {
    pub fn new(
        path: &'a PublishPath,
        keys: &'a IdempotencyKeys,
        call: &'a Call,
        is_stream: bool,
    ) -> Result<Self> {
        let preparer = Preparer {
            grants: call.caller.grants()?,
            settings: path.settings.borrow().clone(),
            catalog: path.targets.catalog.borrow().clone(),
            limits: path.limits.clone(),
            trace: call.trace.clone(),
        };
        let admission = Admission {
            quota: call.quota.clone(),
            stopping: path.shutdown.stopping.clone(),
            answer_by: call.answer_by,
            is_stream,
            has_given_up: false,
        };
        Ok(Self { path, keys, call, preparer, admission, publisher: None, outage_wait_ends: None })
    }

    /// Returns once the message is in order behind the earlier ones, not once it is confirmed.
    pub async fn submit(&mut self, request: PublishRequest) -> Pending {
        self.try_submit(request).await.unwrap_or_else(|failure| Pending::Known(Err(failure)))
    }

    pub async fn submit_all(&mut self, requests: Vec<PublishRequest>) -> Vec<Pending> {
        let mut pending = Vec::with_capacity(requests.len());
        for request in requests {
            pending.push(self.submit(request).await);
            // A long batch would otherwise keep the thread from every other caller.
            tokio::task::coop::consume_budget().await;
        }
        pending
    }

    async fn try_submit(&mut self, request: PublishRequest) -> Result<Pending> {
        let keyed = Keyed::of(&request, self.call.owner())?;
        let prepared = self.preparer.prepare(request, keyed.as_ref().map(Keyed::message_id))?;
        let Some(keyed) = keyed else { return self.dispatch(prepared).await };

        let new = || {
            Idempotency::new(self.path.limits.idempotency_keys, &self.call.quota.remembered).into()
        };
        let keys = self.keys.0.get(self.call.owner(), new);
        let claim = keys.lock().claim(keyed)?;
        if let Claim::Repeat(first) = claim {
            return Ok(Pending::Other(
                first.map(|first| first.unwrap_or_else(|_| Err(Failure::shutting_down()))).boxed(),
            ));
        }
        let first_use = FirstUse { keys, keyed, outcome: None };
        let pending =
            self.dispatch(prepared).await.unwrap_or_else(|failure| Pending::Known(Err(failure)));
        let remembered = detached(async move {
            let mut first_use = first_use;
            first_use.outcome.insert(pending.resolve().await).clone()
        });
        Ok(Pending::Other(remembered.boxed()))
    }

    pub async fn dispatch(&mut self, prepared: Prepared) -> Result<Pending> {
        let Prepared { mut publication, guarantee, publisher: named } = prepared;
        let message_id =
            publication.properties.as_ref().map_or("", |own| own.message_id()).to_owned();
        let owner = self.call.owner();
        match guarantee {
            Guarantee::Buffered => {
                let permit = self.admission.buffered(&publication).await?;
                self.path.backlogs.buffer(owner, publication, permit);
                Ok(Pending::Known(Ok(published(message_id))))
            }
            Guarantee::Stored => {
                let outbox = need_outbox(&self.path.outbox)?;
                let permit = self.admission.stored(&publication).await?;
                publication.owner = owner.to_string();
                let stored = outbox.append(owner, publication, Some(permit))?;
                Ok(Pending::Other(
                    stored.map(|stored| stored.map(|()| published(message_id))).boxed(),
                ))
            }
            Guarantee::Confirmed | Guarantee::Unspecified => {
                let publisher = self.publisher_for(&publication)?;
                let connector = &publisher.vhost.connector;
                let permits =
                    self.admission.confirmed(&publication, connector, named.as_deref()).await?;
                let sending = Sending {
                    deadline: self.call.answer_by.map(|by| by - NOTICE_TIME),
                    fence: None,
                };
                let hurried =
                    publication.failover.is_some().then(|| self.failover_time(&publisher));
                let first = Sending { deadline: hurried.or(sending.deadline), fence: None };

                let target = Target::new(publisher, publication, named, permits);
                let started = target.start(&self.path.targets, &first).await;
                if !target.has_follow_up() {
                    return Ok(Pending::Confirm { verdict: started?, message_id });
                }
                let targets = self.path.targets.clone();
                let followed = detached(async move {
                    let failed_over = target.follow_up(&targets, started, &sending).await?;
                    Ok(PublishResponse { failed_over, ..published(message_id) })
                });
                Ok(Pending::Other(followed.boxed()))
            }
        }
    }

    /// When a message that is still unsent stops waiting, so that its failover has time left.
    fn failover_time(&mut self, publisher: &VhostPublisher) -> Instant {
        let now = Instant::now();
        let halfway = now + (self.call.deadline(2 * UNSENT_WAIT) - now) / 2;
        // In an outage the messages of one request share a single wait.
        match publisher.vhost.connector.state().connected() {
            true => halfway,
            false => *self.outage_wait_ends.get_or_insert(halfway.min(now + FAILOVER_WAIT)),
        }
    }

    pub fn publisher_for(&mut self, publication: &Publication) -> Result<Arc<VhostPublisher>> {
        let profile = self.preparer.settings.profile(&publication.broker)?;
        let vhost = profile.choose_vhost(publication.vhost.as_deref())?;
        let same = self.publisher.take().filter(|last| {
            let key = last.vhost.key();
            key.broker == profile.name && key.vhost == vhost
        });
        let new = || {
            VhostPublisher::new(self.path.targets.brokers.vhost(profile, vhost), self.call.owner())
                .into()
        };
        Ok(self.publisher.insert(same.unwrap_or_else(new)).clone())
    }
}
