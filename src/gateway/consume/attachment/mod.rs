//! One channel of a source. This task alone touches the channel and its unsettled deliveries.

mod gathering;
mod handing;
mod settling;

use std::{collections::BTreeSet, pin::Pin};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use self::{
    gathering::Gathering,
    settling::{Retried, Waiter},
};
use super::{
    Held,
    source::Source,
    unsettled::{Ending, Unsettled},
};
use crate::{
    broker::{Arrival, Incoming, STREAM_OFFSET, Subscription},
    model::{Digest, Failure, Quoted, Result, fields},
    pb::Reason,
    telemetry::{Counted, METRICS},
};

/// Deliveries taken from lapin before anything else gets a turn.
const BURST: usize = 512;

pub(super) enum Detached {
    /// The source is over.
    Finished(Result<()>),
    /// The channel is gone, and the source may get another.
    Lost(Failure),
}

struct Entry {
    held: Held,
    redelivered: bool,
    stream_offset: Option<u64>,
    received_at: Instant,
    deadline: Option<Instant>,
    duplicate_key: Option<Digest>,
    /// Its copy is being published.
    retrying: bool,
    _counted: Counted,
}

#[derive(PartialEq)]
enum Flow {
    Open,
    Cancelling,
    Cancelled,
}

pub(super) struct Attachment<'a> {
    source: &'a mut Source,
    subscription: Subscription,
    key: String,
    flow: Flow,
    table: Unsettled<Entry>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// What one response may still hold. Only a Pull ever uses it up.
    bytes_left: usize,
    gathering: Gathering,
    retries: FuturesUnordered<BoxFuture<'static, Retried>>,
    /// Those whose frames went before the round trip that is under way, and those after it.
    confirming: Vec<Waiter>,
    waiting: Vec<Waiter>,
    round_trip: Option<BoxFuture<'static, Result<()>>>,
}

impl<'a> Attachment<'a> {
    pub async fn run(
        source: &'a mut Source,
        subscription: Subscription,
        ended: Pin<&mut impl Future<Output = Result<()>>>,
    ) -> Detached {
        let consumer = source.plan.consumer.clone();
        let (attachments, owner) =
            (&consumer.gateway.consumers.attachments, consumer.call.caller.owner());
        let (key, (sender, mut commands)) =
            (consumer.next_attachment_key(), mpsc::unbounded_channel());
        attachments.lock().live.insert(key.clone(), (owner.clone(), sender));
        let mut attachment = Self {
            bytes_left: source.plan.options.max_response_bytes,
            source,
            subscription,
            key,
            flow: Flow::Open,
            table: Unsettled::default(),
            deadlines: BTreeSet::new(),
            gathering: Gathering::default(),
            retries: FuturesUnordered::new(),
            confirming: Vec::new(),
            waiting: Vec::new(),
            round_trip: None,
        };
        let detached = attachment.serve(&mut commands, ended).await.unwrap_or_else(Detached::Lost);
        attachment.answer_last_waiters(&detached).await;

        let Self { source, subscription, key, table, .. } = attachment;
        if let Some(offset) = table.oldest().and_then(|entry| entry.stream_offset) {
            source.offset = Some(fields::integer(offset as i64));
        }
        {
            let mut attachments = attachments.lock();
            attachments.live.remove(&key);
            attachments.ended.insert(key, (owner.clone(), table.into_history()), super::REMEMBERED);
        }
        // Commands that came too late are now answered from the history.
        drop(commands);
        if let Detached::Finished(_) = detached {
            subscription.close().await;
        }
        detached
    }

    async fn serve(
        &mut self,
        commands: &mut mpsc::UnboundedReceiver<super::settle::Command>,
        mut ended: Pin<&mut impl Future<Output = Result<()>>>,
    ) -> Result<Detached> {
        let (plan, handle) = (self.source.plan.clone(), self.source.handle.clone());
        let mut draining = std::pin::pin!(handle.draining.cancelled());
        let mut room = std::pin::pin!(plan.consumer.output.room());
        let mut address_moved = std::pin::pin!(plan.consumer.address_moved());
        let (mut wants_room, mut round_trip_ended) = (false, false);
        loop {
            // A Pull takes what was already on its way, because a requeue counts as a delivery.
            let may_hand = if plan.options.single_response {
                self.bytes_left > 0
            } else {
                self.flow == Flow::Open
            };
            let could_hand = may_hand
                && self.table.waiting() > 0
                && self.table.handed() < plan.options.prefetch.into();
            let is_quiet = self.flow == Flow::Cancelled && !could_hand;
            if is_quiet {
                self.return_waiting();
            }
            self.send_frames();
            if is_quiet && !self.confirming.iter().chain(&self.waiting).any(Waiter::is_delivery) {
                self.source.fall_quiet();
                if self.table.handed() == 0 && self.round_trip.is_none() {
                    return Ok(Detached::Finished(Ok(())));
                }
            }
            // Deliveries gather while the broker is busy with earlier acks, or the client with most
            // of its prefetch. Under load that makes for few, large responses and ack calls; with
            // no load there is nothing to wait for.
            let prefetch = usize::from(plan.options.prefetch);
            let are_few =
                could_hand && self.table.waiting() < plan.options.max_batch.min(prefetch / 4);
            let broker_is_busy =
                !std::mem::take(&mut round_trip_ended) && self.round_trip.is_some();
            let client_is_busy = self.table.handed() > prefetch / 2;
            let gathered = (are_few && client_is_busy).then(|| self.gathering.deadline()).flatten();
            let gathering = gathered.is_some() || (are_few && broker_is_busy);
            // A place in line for room is kept across turns, or a busy source would starve.
            let could_hand = could_hand && (wants_room || !gathering);
            if wants_room && !could_hand {
                room.set(plan.consumer.output.room());
            }
            wants_room = could_hand;
            let expiry = self.deadlines.first().map(|(deadline, _)| sleep_until(*deadline));

            tokio::select! {
                biased;
                outcome = &mut ended => return Ok(Detached::Finished(outcome)),
                () = &mut draining, if self.flow == Flow::Open => {
                    self.subscription.cancel();
                    self.flow = Flow::Cancelling;
                }
                Some(outcome) = OptionFuture::from(self.round_trip.as_mut()) => {
                    (self.round_trip, round_trip_ended) = (None, true);
                    // A broker that has cancelled the consumer ignores its acks, and says so first.
                    self.take_arrivals(usize::MAX).await?;
                    outcome.map_err(|cause| self.explain(cause))?;
                    self.answer_confirmed();
                }
                () = &mut address_moved => {
                    address_moved.set(plan.consumer.address_moved());
                    self.take_back_unreachable()?;
                }
                Some(retried) = self.retries.next() => self.finish_retries(retried),
                Some(command) = commands.recv() => {
                    self.obey(command);
                    while let Ok(command) = commands.try_recv() {
                        self.obey(command);
                    }
                }
                Some(()) = OptionFuture::from(expiry) => self.expire(),
                Some(()) = OptionFuture::from(gathered.map(sleep_until)) => {}
                taken = &mut room, if wants_room => {
                    wants_room = false;
                    room.set(plan.consumer.output.room());
                    if let Err(failure) = self.hand_over(taken) {
                        return Ok(Detached::Finished(Err(failure)));
                    }
                }
                arrival = self.subscription.next() => {
                    self.arrive(arrival).await?;
                    self.take_arrivals(BURST).await?;
                    tokio::task::coop::consume_budget().await;
                }
            }
        }
    }

    /// Only those that are there already.
    async fn take_arrivals(&mut self, most: usize) -> Result<()> {
        for _ in 0..most {
            let next = tokio::task::coop::unconstrained(self.subscription.next());
            let Some(arrival) = next.now_or_never() else { break };
            self.arrive(arrival).await?;
        }
        Ok(())
    }

    async fn arrive(&mut self, arrival: Arrival) -> Result<()> {
        let plan = &self.source.plan;
        match arrival {
            Arrival::Delivery(incoming) => self.receive(*incoming).await,
            Arrival::Lost(cause) => Err(self.explain(cause)),
            Arrival::Cancelled if self.flow == Flow::Cancelling => {
                self.flow = Flow::Cancelled;
                Ok(())
            }
            Arrival::Cancelled => {
                let queue = Quoted(&plan.queue);
                Err(match plan.place.link.get_queue(&plan.queue).await {
                    // Its node is down, and it comes back with the node.
                    Err(failure) if failure.is_transient() => Failure::unavailable(failure.message),
                    Err(failure) if failure.reason == Reason::NotFound => Failure::new(
                        Reason::ConsumerCancelled,
                        format!("queue {queue} was deleted"),
                    ),
                    _ => Failure::new(
                        Reason::ConsumerCancelled,
                        format!(
                            "the broker cancelled the consumer of queue {queue}, as after its \
                             consumer timeout"
                        ),
                    ),
                })
            }
        }
    }

    fn return_waiting(&mut self) {
        // A stream takes nothing back, and loses nothing by an ack.
        let ending = if self.source.is_stream == Some(true) { Ending::Acked } else { Ending::Lost };
        while let Some((tag, _)) = self.table.next_waiting() {
            self.table.settle(tag, ending);
        }
    }

    fn explain(&self, cause: Failure) -> Failure {
        match cause.reason {
            Reason::BrokerUnavailable => cause,
            _ => Failure::new(Reason::ConsumerCancelled, cause.message)
                .during(format_args!("queue {}", Quoted(&self.source.plan.queue))),
        }
    }

    async fn receive(&mut self, Incoming { tag, redelivered, message }: Incoming) -> Result<()> {
        let source = &mut *self.source;
        let claimed_offset = message
            .header(STREAM_OFFSET)
            .and_then(|offset| u64::try_from(offset.as_integer()?).ok());
        // Any publisher can set that header, so it is only a reason to ask.
        if source.is_stream.is_none() {
            let plan = &source.plan;
            let asked = async {
                plan.place
                    .link
                    .is_stream(&plan.queue)
                    .await
                    .map_err(|failure| Failure::unavailable(failure.message))
            };
            let is_stream = claimed_offset.is_some() && Box::pin(asked).await?;
            if is_stream && plan.options.ack_deadline.is_some() {
                return Err(plan.not_on_streams("ack deadline or Pull"));
            }
            source.is_stream = Some(is_stream);
        }
        let stream_offset = claimed_offset.filter(|_| source.is_stream == Some(true));
        if let Some(offset) = stream_offset {
            source.offset = Some(fields::integer(offset as i64 + 1));
        }
        let entry = Entry {
            held: source.holder.hold(message)?,
            redelivered,
            stream_offset,
            received_at: Instant::now(),
            deadline: None,
            duplicate_key: None,
            retrying: false,
            _counted: Counted::new(&METRICS.unsettled, 1),
        };
        self.table.receive(tag, entry);
        Ok(())
    }
}
