//! Sends STORED and BUFFERED messages on, in order and pipelined, until the broker has confirmed
//! them.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{join_all, select},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::{admission::weight, target::Target};
use crate::{
    broker::{Fence, Sending, Verdict},
    config::schema::Limits,
    gateway::Gateway,
    model::{Failure, Result, reason_name, time},
    outbox::{Outbox, Route},
    pb::{
        self,
        internal::{Parked, Publication},
    },
    telemetry::{Counted, METRICS},
};

/// Of one route's messages that are sent and not yet confirmed.
const WINDOW_BYTES: usize = 4 << 20;
const BUFFERED_BATCH: usize = 128;
const PAUSE: Duration = Duration::from_millis(250);

type BufferRoom = ([OwnedSemaphorePermit; 2], Counted);
/// An encoded publication.
type Buffered = (Bytes, BufferRoom);

pub struct Relays {
    pub(super) buffer: Arc<Semaphore>,
    buffer_bytes: usize,
    buffered: Mutex<BTreeMap<Route, mpsc::UnboundedSender<Buffered>>>,
}

impl Relays {
    pub fn new(limits: &Limits) -> Self {
        let buffer_bytes = limits.buffer_bytes.0;
        Self {
            buffer: Semaphore::new(buffer_bytes).into(),
            buffer_bytes,
            buffered: Mutex::default(),
        }
    }

    pub async fn emptied(&self) {
        let _ = self.buffer.acquire_many(self.buffer_bytes.try_into().unwrap_or(u32::MAX)).await;
    }

    /// Accounts for what is still buffered when the process has to end.
    pub fn give_up(&self) {
        let count = METRICS.buffered_messages.get();
        if count > 0 {
            METRICS.buffered_dropped.inc_by(count as u64);
            tracing::error!(
                count,
                "dropped buffered messages that the broker had not confirmed by the end of the \
                 drain time"
            );
        }
    }
}

/// Where one route's messages wait.
enum Backlog {
    Stored { outbox: Arc<Outbox>, grown: Arc<Notify>, last_id: u64 },
    Buffered(mpsc::UnboundedReceiver<Buffered>),
}

/// Messages that leave their backlog together.
#[derive(Default)]
struct Batch {
    unconfirmed: Vec<Publication>,
    refused: Vec<(Publication, Failure)>,
    /// The outbox's chunk, if that is where they are.
    chunk: Option<(Arc<Outbox>, u64)>,
    buffer_room: Vec<BufferRoom>,
}

impl Backlog {
    /// Safe to cancel.
    async fn next(&mut self, route: &Route) -> Batch {
        match self {
            Self::Buffered(queue) => {
                let mut taken = Vec::new();
                queue.recv_many(&mut taken, BUFFERED_BATCH).await;
                let decoded = |(encoded, room)| {
                    (Publication::decode(encoded).expect("this process encoded it"), room)
                };
                let (unconfirmed, buffer_room) = taken.into_iter().map(decoded).unzip();
                Batch { unconfirmed, buffer_room, ..Batch::default() }
            }
            Self::Stored { outbox, grown, last_id } => loop {
                match outbox.publications_after(route, *last_id).await {
                    Ok(Some((id, unconfirmed))) => {
                        *last_id = id;
                        return Batch {
                            unconfirmed,
                            chunk: Some((outbox.clone(), id)),
                            ..Batch::default()
                        };
                    }
                    Ok(None) => grown.notified().await,
                    Err(failure) => {
                        tracing::error!(cause = %failure, "cannot relay from the outbox");
                        tokio::time::sleep(20 * PAUSE).await;
                    }
                }
            },
        }
    }
}

impl Gateway {
    pub(in crate::gateway) async fn relay_outbox(
        self: Arc<Self>,
        mut grown_routes: mpsc::UnboundedReceiver<Route>,
    ) {
        let mut relays = BTreeMap::new();
        while let (Some(route), Some(outbox)) = (grown_routes.recv().await, &self.outbox) {
            let grown = relays.entry(route.clone()).or_insert_with(|| {
                let grown = Arc::new(Notify::new());
                let (gateway, backlog) = (
                    self.clone(),
                    Backlog::Stored { outbox: outbox.clone(), grown: grown.clone(), last_id: 0 },
                );
                tokio::spawn(async move {
                    // The outbox keeps its messages, so a shutdown waits only for confirms that are
                    // near.
                    let too_late = gateway
                        .stopping
                        .clone()
                        .cancelled_owned()
                        .then(|()| tokio::time::sleep(4 * PAUSE));
                    select(pin!(gateway.relay(route, backlog)), pin!(too_late)).await;
                });
                grown
            });
            grown.notify_one();
        }
    }

    pub(super) fn relay_buffered(
        self: &Arc<Self>,
        route: Route,
        publication: Bytes,
        room: [OwnedSemaphorePermit; 2],
    ) {
        let mut routes = self.relays.buffered.lock();
        let queue = routes.entry(route).or_insert_with_key(|route| {
            let (queue, backlog) = mpsc::unbounded_channel();
            tokio::spawn(self.clone().relay(route.clone(), Backlog::Buffered(backlog)));
            queue
        });
        let _ = queue.send((publication, (room, Counted::new(&METRICS.buffered_messages, 1))));
    }

    /// Each round runs until a message fails for the time being. The next starts with that message.
    async fn relay(self: Arc<Self>, route: Route, mut backlog: Backlog) {
        let (mut again, window) =
            (VecDeque::<Batch>::new(), Arc::new(Semaphore::new(WINDOW_BYTES)));
        // Buffered messages are flushed at shutdown; stored ones wait for the next start.
        let stop = if matches!(backlog, Backlog::Stored { .. }) {
            self.stopping.clone()
        } else {
            CancellationToken::new()
        };
        while !stop.is_cancelled() {
            let (fence, round_over) = (Fence::default(), stop.child_token());
            let sending = &Sending { deadline: None, fence: Some(fence.clone()) };
            let (sent, mut awaited) = mpsc::unbounded_channel();
            let send = async {
                let sent = sent;
                while !fence.is_raised() {
                    let batch = match again.pop_front() {
                        Some(batch) => batch,
                        None => match round_over.run_until_cancelled(backlog.next(&route)).await {
                            Some(batch) => batch,
                            None => break,
                        },
                    };
                    let size =
                        batch.unconfirmed.iter().map(weight).sum::<usize>().min(WINDOW_BYTES);
                    let held = (
                        window.clone().acquire_many_owned(size as u32).await,
                        self.unfinished.token(),
                    );
                    let mut attempts = Vec::with_capacity(batch.unconfirmed.len());
                    for publication in &batch.unconfirmed {
                        attempts.push(self.start_relayed(publication, &fence, sending).await);
                    }
                    let _ = sent.send((batch, attempts, held));
                }
            };
            let confirm = async {
                let mut unfinished = VecDeque::new();
                while let Some((mut batch, attempts, _held)) = awaited.recv().await {
                    self.confirm_batch(&mut batch, attempts, sending).await;
                    if batch.unconfirmed.is_empty() {
                        self.finish_batch(&route, batch);
                    } else {
                        fence.raise();
                        round_over.cancel();
                        unfinished.push_back(batch);
                    }
                }
                unfinished
            };
            let ((), unfinished) = tokio::join!(send, confirm);
            again = unfinished.into_iter().chain(again).collect();
            tokio::time::sleep(PAUSE).await;
        }
    }

    async fn start_relayed(
        self: &Arc<Self>,
        publication: &Publication,
        fence: &Fence,
        sending: &Sending,
    ) -> Result<(Target, Result<Verdict>)> {
        if fence.is_raised() {
            return Err(Failure::unavailable("an earlier message has to be sent first"));
        }
        let target = Target::resolve(self, publication.clone())?;
        let started = target.start(self, sending).await;
        if started.as_ref().is_err_and(Failure::is_transient) {
            fence.raise();
        }
        Ok((target, started))
    }

    /// Leaves unconfirmed only what is worth sending again.
    async fn confirm_batch(
        self: &Arc<Self>,
        batch: &mut Batch,
        attempts: Vec<Result<(Target, Result<Verdict>)>>,
        sending: &Sending,
    ) {
        let mut refused = Vec::new();
        for (publication, attempt) in
            std::mem::take(&mut batch.unconfirmed).into_iter().zip(attempts)
        {
            let (target, outcome) = match attempt {
                Ok((target, started)) => {
                    let outcome = target.finish(self, started, sending).await;
                    (Some(target), outcome)
                }
                Err(failure) => (None, Err(failure)),
            };
            match outcome {
                Ok(()) => {}
                Err(failure) if failure.is_transient() => batch.unconfirmed.push(publication),
                Err(failure) => refused.push(async move {
                    let Some(target) = target else { return Some((publication, failure)) };
                    target
                        .fail_over(self, failure, &Sending::default())
                        .await
                        .err()
                        .map(|failure| (publication, failure))
                }),
            }
        }
        for (publication, failure) in join_all(refused).await.into_iter().flatten() {
            // Its failover's broker is away. A stored message is safe parked; a buffered one is
            // not.
            if failure.is_transient() && batch.chunk.is_none() {
                batch.unconfirmed.push(publication);
            } else {
                batch.refused.push((publication, failure));
            }
        }
    }

    fn finish_batch(&self, route: &Route, batch: Batch) {
        for (publication, failure) in &batch.refused {
            let Publication { owner, exchange, routing_key, .. } = publication;
            let what = if batch.chunk.is_some() {
                "parked a stored message"
            } else {
                "dropped a buffered message"
            };
            let (message_id, reason) = (message_id(publication), reason_name(failure.reason));
            let (identity, cause) = (owner, &failure.message);
            tracing::warn!(identity, exchange, routing_key, message_id, reason, cause, "{what}");
        }
        let Some((outbox, id)) = batch.chunk else {
            METRICS.buffered_dropped.inc_by(batch.refused.len() as u64);
            return drop(batch.buffer_room);
        };
        let parked: Vec<_> = batch
            .refused
            .iter()
            .map(|(publication, failure)| {
                (note(publication, failure), publication.encode_to_vec().into())
            })
            .collect();
        let (route, stopping) = (route.clone(), self.stopping.clone());
        self.unfinished.spawn(async move {
            while outbox.finish(&route, id, parked.clone()).await.is_err()
                && !stopping.is_cancelled()
            {
                tokio::time::sleep(4 * PAUSE).await;
            }
        });
    }
}

fn message_id(publication: &Publication) -> &str {
    publication.properties.as_ref().map_or("", pb::MessageProperties::message_id)
}

fn note(publication: &Publication, failure: &Failure) -> Parked {
    Parked {
        owner: publication.owner.clone(),
        broker: Some(pb::Broker {
            name: publication.broker.clone(),
            vhost: publication.vhost.clone(),
        }),
        exchange: publication.exchange.clone(),
        routing_key: publication.routing_key.clone(),
        message_id: message_id(publication).into(),
        failure: Some(failure.clone().into()),
        parked_at: Some(time::now()),
        body_bytes: publication.body.len() as u64,
    }
}
