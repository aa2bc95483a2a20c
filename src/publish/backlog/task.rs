//! The task that drives one backlog's [`Order`].

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    order::{Entry, LineName, Order},
    queue::{Buffers, PARKING_BYTES, Queue, Waiting},
};
use crate::{
    broker::{Fence, Sending},
    model::{Failure, Result, reason_name},
    outbox::{BacklogKey, BacklogReader, Outbox, Refused},
    pb::internal::Publication,
    publish::{Targets, admission::weight},
    quota::{Permit, Quotas},
    shutdown::Shutdown,
    telemetry::{LogLimit, LogLine, METRICS},
};

const IDLE_LIFETIME: Duration = Duration::from_secs(30);
/// The outbox keeps its messages, so a shutdown waits only for the confirms that are near.
const LAST_CONFIRMS: Duration = Duration::from_secs(1);

/// Starts a sender for each backlog.
pub struct Backlogs {
    targets: Arc<Targets>,
    quotas: Arc<Quotas>,
    shutdown: Shutdown,
    buffers: Buffers,
}

struct Sender<'a> {
    queue: &'a Queue,
    targets: &'a Targets,
    order: Order<Waiting>,
    attempts: FuturesUnordered<BoxFuture<'a, (Entry<Waiting>, Result<()>)>>,
    refused: VecDeque<(Waiting, Failure)>,
    giving_up: Option<BoxFuture<'a, ()>>,
    refusals_logged: LogLimit,
}

impl Backlogs {
    pub fn new(targets: Arc<Targets>, quotas: Arc<Quotas>, shutdown: Shutdown) -> Self {
        Self { targets, quotas, shutdown, buffers: Buffers::default() }
    }

    pub async fn send_stored(
        self: Arc<Self>,
        outbox: Arc<Outbox>,
        mut readers: mpsc::UnboundedReceiver<BacklogReader>,
    ) {
        while let Some(reader) = readers.recv().await {
            let stop = self.shutdown.stopping.clone();
            let sender =
                self.sender(Queue::Stored { reader, outbox: outbox.clone() }, stop.clone());
            self.shutdown.unfinished.spawn(async move {
                tokio::select! {
                    () = sender => {}
                    () = stop.cancelled().then(|()| sleep(LAST_CONFIRMS)) => {}
                }
            });
        }
    }

    pub(in crate::publish) fn buffer(
        &self,
        owner: &Arc<str>,
        publication: Publication,
        permit: Permit,
    ) {
        let mut buffers = self.buffers.lock();
        let buffer =
            buffers.entry(BacklogKey::new(owner.clone(), &publication)).or_insert_with_key(|key| {
                let (buffer, messages) = mpsc::unbounded_channel();
                let queue = Queue::Buffered {
                    key: key.clone(),
                    messages: messages.into(),
                    all: self.buffers.clone(),
                };
                // These are flushed at shutdown, so nothing stops their sender.
                tokio::spawn(self.sender(queue, CancellationToken::new()));
                buffer
            });
        let _ = buffer.send(Waiting::buffered(publication, permit));
    }

    /// Accounts for what is still buffered when the process has to end.
    pub fn report_unsent(&self) {
        let count = METRICS.buffered_messages.get();
        if count > 0 {
            METRICS.buffered_dropped.inc_by(count as u64);
            tracing::error!(
                count,
                "dropped buffered messages that the broker had not confirmed by the end of the drain time"
            );
        }
    }

    fn sender(&self, queue: Queue, stop: CancellationToken) -> impl Future<Output = ()> + use<> {
        let (targets, window) = (self.targets.clone(), self.quotas.backlog_windows.new_budget());
        async move {
            let mut sender = Sender {
                queue: &queue,
                targets: &targets,
                order: Order::new(),
                attempts: FuturesUnordered::new(),
                refused: VecDeque::new(),
                giving_up: None,
                refusals_logged: LogLimit::default(),
            };
            let (mut next, mut stopped) = (pin!(queue.next(&window)), pin!(stop.cancelled()));
            let (mut has_more, mut is_sending, mut has_left) = (true, true, false);
            loop {
                while is_sending && let Some((entry, fence)) = sender.order.next(Instant::now()) {
                    sender.start(entry, fence).await;
                }
                sender.start_giving_up();
                let is_busy = !sender.attempts.is_empty() || sender.giving_up.is_some();
                if !is_busy && (!is_sending || (!has_more && sender.order.is_empty())) {
                    return;
                }
                let is_idle = !is_busy && sender.order.is_empty() && !has_left;
                let resumption = sender.order.wake_at().filter(|_| is_sending).map(sleep_until);

                tokio::select! {
                    biased;
                    Some((entry, outcome)) = sender.attempts.next() => sender.finish(entry, outcome),
                    Some(()) = OptionFuture::from(sender.giving_up.as_mut()) => sender.giving_up = None,
                    () = &mut stopped, if is_sending => is_sending = false,
                    messages = &mut next, if has_more && is_sending => {
                        has_more = messages.is_some();
                        next.set(queue.next(&window));
                        for waiting in messages.into_iter().flatten() {
                            sender.order.push(LineName::of(&waiting.publication), waiting);
                        }
                    }
                    Some(()) = OptionFuture::from(resumption) => {}
                    Some(()) = OptionFuture::from(is_idle.then(|| sleep(IDLE_LIFETIME))) => {
                        has_left = queue.stop_taking_more();
                    }
                }
            }
        }
    }
}

impl<'a> Sender<'a> {
    /// Returns once the message has its place on its channel.
    async fn start(&mut self, entry: Entry<Waiting>, fence: Fence) {
        let resolve =
            || self.targets.resolve(&self.queue.key().owner, entry.message.publication.clone());
        let target = match fence.check().and_then(|()| resolve()) {
            Ok(target) => target,
            Err(failure) => return self.finish(entry, Err(failure)),
        };
        let sending = Sending { deadline: None, fence: Some(fence) };
        let started = {
            let mut starting = pin!(target.start(self.targets, &sending));
            // An earlier message's failover may be making the declaration that this one waits for.
            loop {
                tokio::select! {
                    biased;
                    started = &mut starting => break started,
                    Some((earlier, outcome)) = self.attempts.next() => self.finish(earlier, outcome),
                }
            }
        };
        if let Some(failure) = started.as_ref().err().filter(|failure| failure.is_transient()) {
            return self.finish(entry, Err(failure.clone()));
        }

        let (targets, can_park) = (self.targets, matches!(self.queue, Queue::Stored { .. }));
        let attempt = async move {
            let outcome = match target.finish(targets, started, &sending).await {
                Err(refusal) if !refusal.is_transient() => {
                    let reason = refusal.reason;
                    let failed_over =
                        Box::pin(target.fail_over(targets, refusal, &Sending::default())).await;
                    // While its failover's broker is away, a stored message is safe parked.
                    failed_over.map_err(|failure| {
                        if can_park && failure.is_transient() {
                            failure.with_reason(reason)
                        } else {
                            failure
                        }
                    })
                }
                outcome => outcome,
            };
            (entry, outcome)
        };
        self.attempts.push(attempt.boxed());
    }

    fn finish(&mut self, entry: Entry<Waiting>, outcome: Result<()>) {
        match self.order.finish(entry, outcome, Instant::now()) {
            None => {}
            Some((waiting, Ok(()))) => self.queue.finish(waiting),
            Some((waiting, Err(failure))) => {
                self.log_refusal(&waiting.publication, &failure);
                self.refused.push_back((waiting, failure));
            }
        }
    }

    /// One batch at a time, so that those refused meanwhile share the next sync.
    fn start_giving_up(&mut self) {
        let (mut refused, mut originals, mut bytes) = (Vec::new(), Vec::new(), 0);
        while self.giving_up.is_none()
            && bytes < PARKING_BYTES
            && let Some((waiting, failure)) = self.refused.pop_front()
        {
            bytes += weight(&waiting.publication);
            refused.push(Refused { publication: waiting.publication.clone(), failure });
            originals.push(waiting);
        }
        if !refused.is_empty() {
            self.giving_up = Some(self.queue.give_up(refused, originals).boxed());
        }
    }

    fn log_refusal(&self, publication: &Publication, failure: &Failure) {
        let Some(LogLine { skipped }) = self.refusals_logged.next_line() else { return };
        let what = match self.queue {
            Queue::Stored { .. } => "parked a stored message",
            Queue::Buffered { .. } => "dropped a buffered message",
        };
        tracing::warn!(
            identity = &*self.queue.key().owner,
            exchange = publication.exchange,
            routing_key = publication.routing_key,
            message_id = publication.properties.as_ref().map_or("", |own| own.message_id()),
            reason = reason_name(failure.reason),
            cause = failure.message,
            skipped,
            "{what}"
        );
    }
}
