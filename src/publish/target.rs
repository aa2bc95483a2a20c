//! Getting one publication to its broker: its topology, its delay, its retries and its failover.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use prost_types::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    NamedPublishers, VhostPublisher, WaitQueues,
    named::{NamedPublisher, Topology},
};
use crate::{
    broker::{Brokers, Fence, Message, Outgoing, Sending, Verdict},
    model::{Failure, Result, names, time},
    pb::{Reason, internal::Publication},
    quota::Permit,
};

/// What finds a publication's broker, its named publisher and the queues that delay it.
pub struct Targets {
    pub brokers: Arc<Brokers>,
    pub catalog: watch::Receiver<Arc<NamedPublishers>>,
    pub wait_queues: Arc<WaitQueues>,
}

pub(super) struct Target {
    publisher: Arc<VhostPublisher>,
    outgoing: Arc<Outgoing>,
    not_before: Option<Timestamp>,
    named: Option<Arc<NamedPublisher>>,
    failover: Option<Box<Publication>>,
    reply: Option<Reply>,
}

/// A message for a direct reply-to address.
struct Reply {
    may_be_gone: bool,
}

impl Targets {
    /// For a publication from the past, under the settings of the present.
    pub(super) fn resolve(&self, owner: &Arc<str>, publication: Publication) -> Result<Target> {
        let vhost = self.brokers.target(&publication.broker, publication.vhost.as_deref())?.vhost;
        let named = self.catalog.borrow().get(&publication.publisher).cloned();
        Ok(Target::new(
            VhostPublisher::new(vhost, owner).into(),
            publication,
            named,
            Default::default(),
        ))
    }
}

impl Target {
    pub fn new(
        publisher: Arc<VhostPublisher>,
        publication: Publication,
        named: Option<Arc<NamedPublisher>>,
        permits: [Option<Permit>; 2],
    ) -> Self {
        let Publication { exchange, routing_key, body, properties, headers, header_bytes, .. } =
            publication;

        let is_reply = exchange.is_empty() && routing_key.starts_with(names::REPLY_PREFIX);
        let message =
            Message::new(properties.unwrap_or_default(), headers, header_bytes as usize, body);
        let message =
            message.to(exchange, routing_key, !(publication.allow_unroutable || is_reply));
        Self {
            publisher,
            outgoing: Outgoing { message, permits }.into(),
            not_before: publication.not_before,
            named,
            failover: publication.failover,
            reply: is_reply.then_some(Reply { may_be_gone: publication.allow_unroutable }),
        }
    }

    pub fn has_follow_up(&self) -> bool {
        let retries = self.named.as_ref().is_some_and(|named| named.retries > 0);
        retries || self.topology().is_some() || self.failover.is_some() || self.not_before.is_some()
    }

    fn topology(&self) -> Option<&Topology> {
        self.named.as_ref()?.topology.as_ref()
    }

    fn delayed_until(&self) -> Option<Timestamp> {
        self.not_before.filter(|time| !time::until(*time).is_zero())
    }

    /// Queues the message on its channel, once whatever it needs is declared.
    pub async fn start(&self, targets: &Targets, sending: &Sending) -> Result<Verdict> {
        let (publisher, connector) = (&self.publisher, &self.publisher.vhost.connector);
        let undeclared =
            self.topology().filter(|topology| !topology.declared.is_current(connector));
        if undeclared.is_none() && self.not_before.is_none() && self.reply.is_none() {
            return Ok(publisher.publish(self.outgoing.clone(), sending));
        }
        let start = Box::pin(async {
            if let Some(topology) = undeclared {
                let declared = topology
                    .declared
                    .ensure(connector, async { topology.declare(&publisher.declarer()).await });
                declared
                    .await
                    .map_err(|failure| failure.during("declaring the publisher's topology"))?;
            }
            if let Some(reply) = &self.reply {
                let address = &self.outgoing.message.routing_key;
                match publisher.vhost.reply_addresses.check(address, &publisher.declarer()).await {
                    Err(failure) if failure.reason == Reason::Unroutable && reply.may_be_gone => {
                        return Ok(Verdict::known(Ok(())));
                    }
                    checked => checked?,
                }
            }
            let outgoing = match self.delayed_until() {
                Some(due) => Arc::new(
                    targets
                        .wait_queues
                        .envelope(publisher, &self.outgoing.message, due)
                        .await?
                        .into(),
                ),
                None => self.outgoing.clone(),
            };
            Ok(publisher.publish(outgoing, sending))
        });
        match sending.deadline {
            Some(deadline) => {
                timeout_at(deadline, start).await.unwrap_or_else(|_| Err(connector.unreachable()))
            }
            None => start.await,
        }
    }

    /// The verdict. A target that has gone from the broker is declared again, and gets a second go.
    pub async fn finish(
        &self,
        targets: &Targets,
        started: Result<Verdict>,
        sending: &Sending,
    ) -> Result<()> {
        let outcome = started?.await;
        let Err(failure) = &outcome else { return outcome };
        let missing = matches!(failure.reason, Reason::NotFound | Reason::Unroutable);
        let undeclared = self.topology().filter(|topology| {
            (missing && !topology.declared.is_current(&self.publisher.vhost.connector))
                || (failure.reason == Reason::NotFound && topology.has_exchange())
        });
        let no_wait_queue = missing && self.delayed_until().is_some();
        if undeclared.is_none() && !no_wait_queue {
            return outcome;
        }
        // Before anything is declared again, or later messages would overtake this one.
        sending.fence.iter().for_each(Fence::raise);
        undeclared.iter().for_each(|topology| topology.declared.forget());
        if no_wait_queue {
            targets.wait_queues.forget(&self.publisher.vhost);
        }
        match sending.fence {
            Some(_) => Err(Failure::unavailable(&failure.message)),
            None => self.start(targets, sending).await?.await,
        }
    }

    /// Sees a CONFIRMED publish to its end. Returns whether a failover took it.
    pub fn follow_up<'a>(
        &'a self,
        targets: &'a Targets,
        started: Result<Verdict>,
        sending: &'a Sending,
    ) -> BoxFuture<'a, Result<bool>> {
        async move {
            let (retries, delay) = self
                .named
                .as_ref()
                .map(|named| (named.retries, named.retry_delay))
                .unwrap_or_default();
            let Err(mut failure) = self.finish(targets, started, sending).await else {
                return Ok(false);
            };
            for _ in 0..retries {
                let again_at = Instant::now() + delay;
                let hopeless = matches!(
                    failure.reason,
                    Reason::InvalidRequest | Reason::TooLarge | Reason::AccessDenied
                );
                if hopeless || sending.deadline.is_some_and(|deadline| again_at > deadline) {
                    break;
                }
                sleep_until(again_at).await;
                match self.finish(targets, self.start(targets, sending).await, sending).await {
                    Ok(()) => return Ok(false),
                    Err(latest) => failure = failure.followed_by(latest),
                }
            }
            self.fail_over(targets, failure, sending).await.map(|()| true)
        }
        .boxed()
    }

    pub async fn fail_over(
        &self,
        targets: &Targets,
        failure: Failure,
        sending: &Sending,
    ) -> Result<()> {
        let Some(failover) =
            self.failover.as_deref().filter(|_| failure.reason != Reason::OutcomeUnknown)
        else {
            return Err(failure);
        };
        let outcome = async {
            let target = targets.resolve(&self.publisher.owner, failover.clone())?;
            target.follow_up(targets, target.start(targets, sending).await, sending).await
        };
        match outcome.await {
            Ok(_) => Ok(()),
            Err(second) => {
                let message = format!("{failure}; then its failover: {second}");
                Err(Failure::new(failure.followed_by(second).reason, message))
            }
        }
    }
}
