//! The one publish path, behind the unary, batch and stream calls.

mod admission;
mod doors;
mod idempotency;
mod key;
mod named;
mod prepare;
mod relay;
mod target;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, timeout_at};

use self::{idempotency::Claim, prepare::Prepared};
pub(super) use self::{idempotency::Idempotency, named::Publisher, relay::Relays};
use super::{Call, Catalog, Gateway};
use crate::{
    auth::Grants,
    broker::{Link, Sending, UNSENT_WAIT, Verdict},
    config::Settings,
    model::{Failure, Result},
    pb::{Guarantee, PublishRequest, PublishResponse},
    telemetry::METRICS,
};

/// How long a message with a failover waits for a broker that is not connected.
const FAILOVER_WAIT: Duration = Duration::from_secs(1);
/// A lane needs this long to notice that an unsent publish has run out of time.
const LANE_NOTICE: Duration = Duration::from_millis(70);

/// The publishes of one request, under the settings and rules in force when it came.
struct Session {
    gateway: Arc<Gateway>,
    call: Call,
    grants: Arc<Grants>,
    settings: Arc<Settings>,
    catalog: Arc<Catalog>,
    /// A stream waits for room where other calls are refused.
    pushes_back: bool,
    /// The link of the previous message, which is nearly always that of the next.
    link: Option<Arc<Link>>,
    /// Once one wait for room has failed, the rest of the request does not wait again.
    out_of_patience: bool,
    outage_wait_ends: Option<Instant>,
}

/// A publish that has taken its place in the order.
enum Pending {
    Known(Result<PublishResponse>),
    Confirm(Verdict, String),
    Other(BoxFuture<'static, Result<PublishResponse>>),
}

fn published(message_id: String) -> PublishResponse {
    PublishResponse { message_id, ..PublishResponse::default() }
}

impl Pending {
    /// Goes on even if the caller leaves.
    fn detached(work: impl Future<Output = Result<PublishResponse>> + Send + 'static) -> Self {
        let task = tokio::spawn(work);
        Self::Other(
            task.map(|done| {
                done.unwrap_or_else(|_| {
                    Err(Failure::unknown("the gateway stopped before a confirm"))
                })
            })
            .boxed(),
        )
    }

    async fn resolve(self) -> Result<PublishResponse> {
        match self {
            Self::Known(outcome) => outcome,
            Self::Confirm(verdict, message_id) => verdict.await.map(|()| published(message_id)),
            Self::Other(outcome) => outcome.await,
        }
    }

    /// What the caller is told.
    async fn answer(self, by: Option<Instant>) -> Result<PublishResponse> {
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

impl Session {
    fn new(gateway: &Arc<Gateway>, call: &Call, pushes_back: bool) -> Result<Self> {
        Ok(Self {
            grants: call.caller.grants()?,
            settings: gateway.settings.borrow().clone(),
            catalog: gateway.catalog.borrow().clone(),
            gateway: gateway.clone(),
            call: call.clone(),
            pushes_back,
            link: None,
            out_of_patience: false,
            outage_wait_ends: None,
        })
    }

    /// Returns once the message is in order behind the earlier ones, not once it is confirmed.
    async fn submit(&mut self, request: PublishRequest) -> Pending {
        self.try_submit(request).await.unwrap_or_else(|failure| Pending::Known(Err(failure)))
    }

    async fn try_submit(&mut self, request: PublishRequest) -> Result<Pending> {
        let keyed = idempotency::Keyed::of(&request, self.call.caller.owner())?;
        let prepared = self.prepare(request, keyed.as_ref().map(idempotency::Keyed::message_id))?;
        let Some(keyed) = keyed else { return self.dispatch(prepared).await };
        match self.call.tenant.idempotency.claim(keyed)? {
            Claim::Repeat(first) => Ok(Pending::Other(first.boxed())),
            Claim::First(claim) => {
                let pending = self
                    .dispatch(prepared)
                    .await
                    .unwrap_or_else(|failure| Pending::Known(Err(failure)));
                Ok(Pending::detached(pending.resolve().map(|outcome| claim.finish(outcome))))
            }
        }
    }

    async fn dispatch(&mut self, prepared: Prepared) -> Result<Pending> {
        let Prepared { publication, guarantee, publisher } = prepared;
        let message_id = publication
            .properties
            .as_ref()
            .and_then(|properties| properties.message_id.clone())
            .unwrap_or_default();
        match guarantee {
            Guarantee::Buffered => {
                self.buffer(publication).await?;
                Ok(Pending::Known(Ok(published(message_id))))
            }
            Guarantee::Stored => {
                self.gateway.outbox()?;
                let permits = self.admit(&publication, None, None).await?;
                let stored = self.gateway.outbox()?.append(&publication, Box::new(permits));
                Ok(Pending::Other(
                    stored.map(|stored| stored.map(|()| published(message_id))).boxed(),
                ))
            }
            Guarantee::Confirmed | Guarantee::Unspecified => {
                let link = self.link(&publication)?;
                let permits = self.admit(&publication, Some(&link), publisher.as_deref()).await?;
                let hurried = publication.failover.is_some().then(|| self.failover_time(&link));
                let target = target::Target::new(link, publication, publisher, permits);
                let sending = Sending {
                    deadline: self.call.answer_by.map(|by| by - LANE_NOTICE),
                    fence: None,
                };
                let first = Sending { deadline: hurried.or(sending.deadline), fence: None };
                let started = target.start(&self.gateway, &first).await;
                if !target.has_follow_up() {
                    return Ok(Pending::Confirm(started?, message_id));
                }
                let gateway = self.gateway.clone();
                Ok(Pending::detached(async move {
                    let failed_over = target.follow_up(&gateway, started, &sending).await?;
                    Ok(PublishResponse { failed_over, ..published(message_id) })
                }))
            }
        }
    }

    /// When a message that is still unsent stops waiting, so that its failover has time left.
    fn failover_time(&mut self, link: &Link) -> Instant {
        let now = Instant::now();
        let halfway = now + (self.call.deadline(2 * UNSENT_WAIT) - now) / 2;
        // In an outage the messages of one request share a single wait.
        if link.state().connected() {
            halfway
        } else {
            *self.outage_wait_ends.get_or_insert(halfway.min(now + FAILOVER_WAIT))
        }
    }

    fn link(&mut self, publication: &crate::pb::internal::Publication) -> Result<Arc<Link>> {
        let (profile, vhost) =
            super::choose(&self.settings, &publication.broker, publication.vhost.as_deref())?;
        let same = self.link.take().filter(|link| link.name == profile.name && link.vhost == vhost);
        Ok(self
            .link
            .insert(same.unwrap_or_else(|| self.gateway.brokers.link(profile, vhost)))
            .clone())
    }
}
