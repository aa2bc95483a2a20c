//! One publish, from its caller to its verdict.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
};

use tokio::{sync::oneshot, time::Instant};

use crate::{
    broker::Message,
    model::{Failure, Result, names},
    quota::Permit,
};

/// A message with the permits that bound what is in flight. They are held until its confirm, even
/// if the caller has left, and so they also bound each channel's queue.
pub struct Outgoing {
    pub message: Message,
    pub permits: [Option<Permit>; 2],
}

impl From<Message> for Outgoing {
    fn from(message: Message) -> Self {
        Self { message, permits: Default::default() }
    }
}

#[derive(Clone, Default)]
pub struct Sending {
    /// Not sent after this.
    pub deadline: Option<Instant>,
    pub fence: Option<Fence>,
}

/// Shared by publishes that will be sent again in order. Once one of them fails for the time
/// being, the later ones are not sent, so none overtakes it.
#[derive(Clone, Default)]
pub struct Fence(Arc<AtomicBool>);

impl Fence {
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        match self.0.load(Ordering::Relaxed) {
            true => Err(Failure::unavailable("an earlier message has to be sent first")),
            false => Ok(()),
        }
    }
}

/// Resolves to `Ok` once the message is routed and confirmed.
pub struct Verdict(oneshot::Receiver<Result<()>>);

impl Verdict {
    pub fn known(outcome: Result<()>) -> Self {
        let (verdict, answered) = oneshot::channel();
        let _ = verdict.send(outcome);
        Self(answered)
    }
}

impl Future for Verdict {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let stopped = |_| Err(Failure::unknown("the gateway stopped before a confirm"));
        Pin::new(&mut self.0).poll(cx).map(|verdict| verdict.unwrap_or_else(stopped))
    }
}

pub(super) struct Request {
    pub outgoing: Arc<Outgoing>,
    pub sending: Sending,
    /// When it was queued, and later when it was sent.
    pub since: Instant,
    verdict: Option<oneshot::Sender<Result<()>>>,
}

impl Request {
    pub fn new(outgoing: Arc<Outgoing>, sending: Sending, now: Instant) -> (Self, Verdict) {
        let (verdict, answered) = oneshot::channel();
        (Self { outgoing, sending, since: now, verdict: Some(verdict) }, Verdict(answered))
    }

    pub fn message(&self) -> &Message {
        &self.outgoing.message
    }

    pub fn can_close_connection(&self) -> bool {
        names::is_unquotable_route(&self.message().exchange, &self.message().routing_key)
    }

    pub fn is_answered(&self) -> bool {
        self.verdict.is_none()
    }

    /// Only the first answer counts.
    pub fn answer(&mut self, verdict: Result<()>) {
        let Some(caller) = self.verdict.take() else { return };
        if let (Err(failure), Some(fence)) = (&verdict, &self.sending.fence)
            && failure.is_transient()
        {
            fence.raise();
        }
        let _ = caller.send(verdict);
    }
}
