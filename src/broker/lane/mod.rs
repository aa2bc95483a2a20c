//! Publishing. Each exchange has a lane of its own, so a channel error reaches only its users.

mod channel;
mod in_flight;
mod sent;
mod task;

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::Instant,
};

use super::{Link, Message};
use crate::model::{Failure, Result, names};

/// How long an unsent publish, or any other call, waits for a connection.
pub const UNSENT_WAIT: Duration = Duration::from_secs(5);
const MAX_LANES: usize = 2048;
const MAX_LONE_LANES: usize = 64;

/// A message with the permits that bound what is in flight. They are held until its confirm, even
/// if the caller has left, and so they also bound each lane's queue.
pub struct Outgoing {
    pub message: Message,
    pub permits: [Option<OwnedSemaphorePermit>; 3],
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

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Resolves to `Ok` once the message is routed and confirmed.
pub struct Verdict(oneshot::Receiver<Result<()>>);

impl Verdict {
    /// For a message that may be unroutable, and is known to be.
    pub fn discarded() -> Self {
        let (verdict, answered) = oneshot::channel();
        let _ = verdict.send(Ok(()));
        Self(answered)
    }
}

impl Future for Verdict {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let verdict = Pin::new(&mut self.0).poll(cx);
        verdict.map(|verdict| {
            verdict
                .unwrap_or_else(|_| Err(Failure::unknown("the gateway stopped before a confirm")))
        })
    }
}

struct Job {
    outgoing: Arc<Outgoing>,
    sending: Sending,
    /// When it was queued, and later when it was sent.
    since: Instant,
    verdict: Option<oneshot::Sender<Result<()>>>,
}

impl Job {
    fn endangers_connection(&self) -> bool {
        names::is_unquotable_route(&self.as_ref().exchange, &self.as_ref().routing_key)
    }

    /// Only the first answer counts.
    fn answer(&mut self, verdict: Result<()>) {
        let Some(caller) = self.verdict.take() else { return };
        if let (Err(failure), Some(fence)) = (&verdict, &self.sending.fence)
            && failure.is_transient()
        {
            fence.raise();
        }
        let _ = caller.send(verdict);
    }
}

impl AsRef<Message> for Job {
    fn as_ref(&self) -> &Message {
        &self.outgoing.message
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    by_exchange: Mutex<HashMap<String, mpsc::UnboundedSender<Job>>>,
    /// The largest body that the broker has taken. It never announces its limit.
    proven_size: AtomicUsize,
    key_refused_at: Mutex<Option<Instant>>,
    lone: LonePlaces,
}

/// Each lane that has a connection to itself holds one.
struct LonePlaces(Arc<Semaphore>);

impl Default for LonePlaces {
    fn default() -> Self {
        Self(Semaphore::new(MAX_LONE_LANES).into())
    }
}

impl Link {
    /// Queues the message at once, so calls made in order are sent in order for each exchange.
    pub fn publish(self: &Arc<Self>, outgoing: Arc<Outgoing>, sending: Sending) -> Verdict {
        let (verdict, answered) = oneshot::channel();
        let mut job = Job { outgoing, sending, since: Instant::now(), verdict: Some(verdict) };
        let exchange = &job.outgoing.message.exchange;
        let mut lanes = self.lanes.by_exchange.lock();
        let queued = match lanes.get(exchange).filter(|lane| !lane.is_closed()) {
            Some(lane) => lane.send(job),
            None if lanes.len() >= MAX_LANES => {
                job.answer(Err(Failure::limit(format!(
                    "publishes to {MAX_LANES} other exchanges are under way"
                ))));
                Ok(())
            }
            None => {
                let (lane, jobs) = mpsc::unbounded_channel();
                tokio::spawn(task::run(self.clone(), exchange.clone(), jobs));
                lanes.entry(exchange.clone()).insert_entry(lane).get().send(job)
            }
        };
        // A lane leaves the map before it stops; were it otherwise, the dropped job would say so.
        drop(queued);
        Verdict(answered)
    }
}
