//! Getting one publication to its broker: its topology, its delay, its retries and its failover.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use prost_types::Timestamp;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Publisher, admission::Permits};
use crate::{
    broker::{Fence, Link, Message, Outgoing, Sending, Verdict},
    gateway::Gateway,
    model::{Failure, Result, names, time},
    pb::{Reason, internal::Publication},
};

pub(super) struct Target {
    link: Arc<Link>,
    outgoing: Arc<Outgoing>,
    not_before: Option<Timestamp>,
    publisher: Option<Arc<Publisher>>,
    failover: Option<Box<Publication>>,
    reply: Option<Reply>,
}

/// A message for a direct reply-to address.
struct Reply {
    may_be_gone: bool,
    sender: String,
}

impl Target {
    pub fn new(
        link: Arc<Link>,
        publication: Publication,
        publisher: Option<Arc<Publisher>>,
        permits: Permits,
    ) -> Self {
        let Publication { exchange, routing_key, body, properties, headers, header_bytes, .. } =
            publication;

        let is_reply = exchange.is_empty() && routing_key.starts_with(names::REPLY_PREFIX);
        let message =
            Message::new(properties.unwrap_or_default(), headers, header_bytes as usize, body);
        let message =
            message.to(exchange, routing_key, !(publication.allow_unroutable || is_reply));
        Self {
            link,
            outgoing: Outgoing { message, permits }.into(),
            not_before: publication.not_before,
            publisher,
            failover: publication.failover,
            reply: is_reply.then_some(Reply {
                may_be_gone: publication.allow_unroutable,
                sender: publication.owner,
            }),
        }
    }

    /// For a publication from the past, under the settings of the present.
    pub fn resolve(gateway: &Gateway, publication: Publication) -> Result<Self> {
        let link = gateway.place(&publication.broker, publication.vhost.as_deref())?.link;
        let publisher = gateway.catalog.borrow().publishers.get(&publication.publisher).cloned();
        Ok(Self::new(link, publication, publisher, Permits::default()))
    }

    pub fn has_follow_up(&self) -> bool {
        let retries_or_declares =
            |publisher: &Arc<Publisher>| publisher.retries > 0 || publisher.topology.is_some();
        self.failover.is_some()
            || self.not_before.is_some()
            || self.publisher.as_ref().is_some_and(retries_or_declares)
    }

    /// Puts the message in its lane, once whatever it needs is declared.
    pub async fn start(&self, gateway: &Arc<Gateway>, sending: &Sending) -> Result<Verdict> {
        let link = &self.link;
        let topology = self.publisher.as_ref().and_then(|publisher| publisher.topology.as_ref());
        let undeclared = topology.filter(|topology| !topology.declared.is_current(link));
        if undeclared.is_none() && self.not_before.is_none() && self.reply.is_none() {
            return Ok(link.publish(self.outgoing.clone(), sending.clone()));
        }
        let start = Box::pin(async {
            if let Some(topology) = undeclared {
                topology
                    .declared
                    .ensure(link, topology.declare(link))
                    .await
                    .map_err(|failure| failure.during("declaring the publisher's topology"))?;
            }
            if let Some(reply) = &self.reply {
                let address = &self.outgoing.message.routing_key;
                match link.check_reply_address(address, &reply.sender).await {
                    Err(failure) if failure.reason == Reason::Unroutable && reply.may_be_gone => {
                        return Ok(Verdict::discarded());
                    }
                    checked => checked?,
                }
            }
            let outgoing = match self.not_before.filter(|time| !time::until(*time).is_zero()) {
                Some(not_before) => Arc::new(
                    gateway.delayed(link, &self.outgoing.message, not_before).await?.into(),
                ),
                None => self.outgoing.clone(),
            };
            Ok(link.publish(outgoing, sending.clone()))
        });
        match sending.deadline {
            Some(deadline) => {
                timeout_at(deadline, start).await.unwrap_or_else(|_| Err(link.unreachable()))
            }
            None => start.await,
        }
    }

    /// The verdict. A target that has gone from the broker is declared again, and gets a second go.
    pub async fn finish(
        &self,
        gateway: &Arc<Gateway>,
        started: Result<Verdict>,
        sending: &Sending,
    ) -> Result<()> {
        let outcome = started?.await;
        let Err(failure) = &outcome else { return outcome };
        let topology = self.publisher.as_ref().and_then(|publisher| publisher.topology.as_ref());
        let missing = matches!(failure.reason, Reason::NotFound | Reason::Unroutable);
        let undeclared = topology.filter(|topology| {
            (missing && !topology.declared.is_current(&self.link))
                || (failure.reason == Reason::NotFound && topology.has_exchange())
        });
        let no_delay_queue =
            missing && self.not_before.is_some_and(|time| !time::until(time).is_zero());
        if undeclared.is_none() && !no_delay_queue {
            return outcome;
        }
        // Before anything is declared again, or later messages would overtake this one.
        sending.fence.iter().for_each(Fence::raise);
        undeclared.iter().for_each(|topology| topology.declared.forget());
        if no_delay_queue {
            gateway.delays.forget(&self.link);
        }
        match sending.fence {
            Some(_) => Err(Failure::unavailable(&failure.message)),
            None => self.start(gateway, sending).await?.await,
        }
    }

    /// Sees a CONFIRMED publish to its end. Returns whether a failover took it.
    pub fn follow_up<'a>(
        &'a self,
        gateway: &'a Arc<Gateway>,
        started: Result<Verdict>,
        sending: &'a Sending,
    ) -> BoxFuture<'a, Result<bool>> {
        async move {
            let (retries, delay) = self
                .publisher
                .as_ref()
                .map(|publisher| (publisher.retries, publisher.retry_delay))
                .unwrap_or_default();
            let Err(mut failure) = self.finish(gateway, started, sending).await else {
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
                match self.finish(gateway, self.start(gateway, sending).await, sending).await {
                    Ok(()) => return Ok(false),
                    Err(latest) => failure = failure.followed_by(latest),
                }
            }
            self.fail_over(gateway, failure, sending).await.map(|()| true)
        }
        .boxed()
    }

    pub async fn fail_over(
        &self,
        gateway: &Arc<Gateway>,
        failure: Failure,
        sending: &Sending,
    ) -> Result<()> {
        let Some(failover) =
            self.failover.as_deref().filter(|_| failure.reason != Reason::OutcomeUnknown)
        else {
            return Err(failure);
        };
        let outcome = async {
            let target = Self::resolve(gateway, failover.clone())?;
            target.follow_up(gateway, target.start(gateway, sending).await, sending).await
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
