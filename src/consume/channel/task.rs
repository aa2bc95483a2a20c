//! Drives one channel's [`State`]: waits for the next event, applies it, and carries out the effects.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    task::coop,
    time::{Instant, sleep_until, timeout},
};

use super::{
    Progress,
    dispatch::{Dispatcher, State},
    job::JobFacts,
    state::{Effect, Readiness, Rules},
    stopping::{self, Stop},
};
use crate::{
    broker::{Arrival, Incoming, Subscription},
    consume::{copies, output::Slot, plan::Plan, queue_facts, settlement::Command},
    model::{Failure, Quoted, Result, fields, topology::STREAM_OFFSET},
    pb::{QueueType, Reason},
};

/// Deliveries taken from lapin before anything else gets a turn.
const BURST: usize = 512;
/// How long a channel that is about to close may take to confirm its last copies and settlements.
const LAST_ROUND_TRIP: Duration = Duration::from_secs(5);
/// A paused queue sends at most what was on its way. Past this many rounds, pausing does not work.
const RETURNS_WHILE_PAUSED: u32 = 8;

pub enum Detached {
    /// The source is over.
    Finished(Result<()>),
    /// The channel is gone, and the source may get another.
    Lost(Failure),
    /// The source goes on with a channel of another priority, and its client need not know.
    Replaced(Subscription),
}

/// Whether the broker is still sending.
#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Open,
    /// Nothing more is handed over, while the way to stop is found out or takes effect.
    Stopping,
    Stopped(Stop),
}

enum Event {
    Ended(Result<()>),
    Drain,
    RoundTrip(Result<()>),
    Background(Background),
    Command(Command),
    Timer,
    Slot(Slot),
    Arrival(Arrival),
}

/// The outcome of work that the task started earlier.
enum Background {
    Copied { tag: u64, outcome: Result<()> },
    StopChosen(Stop),
    Paused(Result<()>),
    OtherConsumers(bool),
    SuspectTurn(Option<OwnedSemaphorePermit>),
    AddressMoved,
}

struct Channel<'a> {
    plan: &'a Arc<Plan>,
    progress: &'a mut Progress,
    subscription: Subscription,
    state: State,
    dispatcher: Dispatcher,
    commands: mpsc::UnboundedReceiver<Command>,
    flow: Flow,
    is_draining: bool,
    returns_while_paused: u32,
    queue_key: u64,
    /// The offset that the first delivery has, unless retention has removed it.
    expected_offset: Option<i64>,
    round_trip: Option<BoxFuture<'static, Result<()>>>,
    round_trip_just_ended: bool,
    /// A place in line for a response. It is kept across turns, or a busy source would starve.
    slot: Option<BoxFuture<'static, Slot>>,
    background: FuturesUnordered<BoxFuture<'static, Background>>,
    copies_under_way: usize,
    suspect_turn: Option<OwnedSemaphorePermit>,
    awaits_suspect_turn: bool,
    has_delivery_limit: bool,
}

/// Serves a source on one channel, until `ended` resolves or the channel is over.
pub async fn run(
    plan: &Arc<Plan>,
    progress: &mut Progress,
    subscription: Subscription,
    ended: Pin<&mut impl Future<Output = Result<()>>>,
) -> Detached {
    let (options, context, key) = (&plan.options, &plan.context, plan.stream.next_channel_key());
    let mut state = State::new(Rules {
        prefetch: options.prefetch.into(),
        max_batch: options.max_batch,
        max_attempts: options.retry.max_attempts,
        ack_deadline: options.ack_deadline,
        consumer_timeout: progress.consumer_timeout,
        is_temporary: plan.is_temporary(),
    });
    (state.is_stream, state.was_silent_before) =
        (progress.is_stream == Some(true), progress.is_demoted);
    let versions = plan.target.vhost.connector.versions();
    let mut channel = Channel {
        commands: context.registry.open(&key, plan.stream.call.owner()),
        dispatcher: Dispatcher {
            key,
            user: subscription.user().into(),
            bytes_left: options.max_response_bytes,
        },
        flow: Flow::Open,
        is_draining: false,
        returns_while_paused: 0,
        queue_key: context.losses.queue_key(plan.target.vhost.key(), &plan.queue),
        expected_offset: progress.offset.as_ref().and_then(|offset| offset.as_integer()),
        round_trip: None,
        round_trip_just_ended: false,
        slot: None,
        background: FuturesUnordered::new(),
        copies_under_way: 0,
        suspect_turn: None,
        awaits_suspect_turn: false,
        has_delivery_limit: versions.is_none_or(|(_, newest)| newest.has_default_delivery_limit()),
        plan,
        progress,
        subscription,
        state,
    };
    channel.watch_address();

    let outcome = channel.serve(ended).await;
    if outcome.is_ok() {
        channel.state.prepare_to_close(plan.stream.worker_was_lost(), Instant::now());
        let _ = timeout(LAST_ROUND_TRIP, channel.see_settlements_through()).await;
    }
    let Channel { progress, subscription, state, dispatcher, commands, .. } = channel;
    if let Some(offset) = state.oldest_stream_offset() {
        progress.offset = Some(fields::integer(offset as i64));
    }
    context.registry.close(&dispatcher.key, state.close());
    drop(commands);
    match outcome {
        Err(cause) => Detached::Lost(cause),
        Ok(None) => Detached::Replaced(subscription),
        Ok(Some(outcome)) => {
            subscription.close().await;
            Detached::Finished(outcome)
        }
    }
}

impl Channel<'_> {
    /// The source's outcome, or `None` if it is to get another channel. Fails if this one is lost.
    async fn serve(
        &mut self,
        mut ended: Pin<&mut impl Future<Output = Result<()>>>,
    ) -> Result<Option<Result<()>>> {
        let draining = self.progress.handle.draining.clone();
        let mut draining = std::pin::pin!(draining.cancelled());
        loop {
            let now = Instant::now();
            let batching_until = self.advance(now);
            if self.is_over() {
                self.progress.is_demoted = self.state.is_silent;
                return Ok(self.is_draining.then_some(Ok(())));
            }
            let timer = self.state.next_deadline().into_iter().chain(batching_until).min();

            let event = tokio::select! {
                biased;
                outcome = &mut ended => Event::Ended(outcome),
                () = &mut draining, if !self.is_draining => Event::Drain,
                Some(outcome) = OptionFuture::from(self.round_trip.as_mut()) => Event::RoundTrip(outcome),
                Some(done) = self.background.next() => Event::Background(done),
                Some(command) = self.commands.recv() => Event::Command(command),
                Some(()) = OptionFuture::from(timer.map(sleep_until)) => Event::Timer,
                Some(slot) = OptionFuture::from(self.slot.as_mut()) => Event::Slot(slot),
                arrival = self.subscription.next() => Event::Arrival(arrival),
            };
            if let Some(outcome) = self.apply(event).await? {
                return Ok(Some(outcome));
            }
        }
    }

    /// Returns the source's outcome if the event ends it.
    async fn apply(&mut self, event: Event) -> Result<Option<Result<()>>> {
        match event {
            Event::Ended(outcome) => return Ok(Some(outcome)),
            Event::Drain => {
                self.is_draining = true;
                let is_removed = !self.plan.stream.draining.is_cancelled();
                self.state.counts_losses = !is_removed && !self.plan.stream.is_drained_on_purpose();
                self.stop_flow();
            }
            Event::RoundTrip(outcome) => {
                (self.round_trip, self.round_trip_just_ended) = (None, true);
                // A broker that has cancelled the consumer ignores its acks, and says so first.
                self.take_arrivals(usize::MAX).await?;
                outcome.map_err(|cause| self.explain(cause))?;
                self.state.round_trip_ended();
            }
            Event::Background(done) => self.apply_background(done)?,
            Event::Command(command) => {
                let now = Instant::now();
                self.state.obey(command, now);
                while let Ok(command) = self.commands.try_recv() {
                    self.state.obey(command, now);
                }
            }
            Event::Timer => self.state.expire(Instant::now()),
            Event::Slot(slot) => {
                self.slot = None;
                let duplicates = self.progress.deduplicator.as_ref();
                let handed =
                    self.dispatcher.hand_over(&mut self.state, self.plan, duplicates, slot).await;
                return Ok(handed.err().map(Err));
            }
            Event::Arrival(arrival) => {
                self.arrive(arrival).await?;
                self.take_arrivals(BURST).await?;
                coop::consume_budget().await;
            }
        }
        Ok(None)
    }

    fn apply_background(&mut self, done: Background) -> Result<()> {
        match done {
            Background::Copied { tag, outcome } => {
                self.copies_under_way -= 1;
                self.state.copy_finished(tag, outcome);
            }
            Background::StopChosen(Stop::Cancel) => self.cancel(),
            Background::StopChosen(Stop::Pause) => {
                self.subscription.pause();
                self.background
                    .push(self.subscription.round_trip().map(Background::Paused).boxed());
            }
            Background::StopChosen(stop) => self.flow = Flow::Stopped(stop),
            Background::Paused(outcome) => {
                outcome.map_err(|cause| self.explain(cause))?;
                self.flow = Flow::Stopped(Stop::Pause);
            }
            Background::OtherConsumers(has_others) => {
                self.flow = Flow::Open;
                if self.is_draining || (has_others && self.state.is_silent) {
                    self.stop_flow();
                }
            }
            Background::SuspectTurn(turn) => {
                (self.suspect_turn, self.awaits_suspect_turn) = (turn, false)
            }
            Background::AddressMoved => {
                self.watch_address();
                // Other replicas call ids with the old address stale, and this makes it so. Where no
                // call has ever been forwarded, those ids still work.
                if self.plan.context.replicas.has_peers() {
                    if self.state.is_stream && self.state.with_client() > 0 {
                        return Err(Failure::unavailable(
                            "the connection to the other replicas was lost",
                        ));
                    }
                    self.state.take_back_from_client(Instant::now());
                }
            }
        }
        Ok(())
    }

    /// Does what needs no event. Returns until when deliveries wait for more, if they do.
    fn advance(&mut self, now: Instant) -> Option<Instant> {
        // A Pull takes what was already on its way, because a requeue counts as a delivery.
        let may_hand = match self.plan.options.single_response {
            true => self.dispatcher.bytes_left > 0,
            false => self.flow == Flow::Open,
        };
        let may_hand = self.has_turn() && may_hand;
        let mut readiness = if may_hand { self.state.readiness(now) } else { Readiness::Nothing };
        if readiness == Readiness::Nothing {
            self.slot = None;
            self.deal_with_unhanded(now);
        }
        self.carry_out_effects();
        self.send_frames();
        if may_hand && !std::mem::take(&mut self.round_trip_just_ended) {
            readiness = self.state.readiness(now);
        }

        let is_quiet = matches!(self.flow, Flow::Stopped(_)) && readiness == Readiness::Nothing;
        if self.is_draining && is_quiet && !self.state.has_unsent_response() {
            self.progress.fall_quiet();
        }
        match readiness {
            Readiness::Batching(until) => return until,
            Readiness::Ready if self.slot.is_none() => {
                let size = self.state.next_to_hand().map_or(0, |(_, job)| job.message.size());
                self.slot = Some(self.plan.stream.output.slot(size).boxed());
            }
            _ => {}
        }
        None
    }

    /// False while this source's suspect has to wait for another source's.
    fn has_turn(&mut self) -> bool {
        if !self.state.is_trying_a_suspect() {
            self.suspect_turn = None;
            return true;
        }
        if self.suspect_turn.is_none() && !self.awaits_suspect_turn {
            let turns = &self.plan.stream.suspect_turn;
            self.suspect_turn = turns.clone().try_acquire_owned().ok();
            self.awaits_suspect_turn = self.suspect_turn.is_none();
            if self.awaits_suspect_turn {
                let turn = turns.clone().acquire_owned();
                self.background.push(turn.map(|turn| Background::SuspectTurn(turn.ok())).boxed());
            }
        }
        self.suspect_turn.is_some()
    }

    /// Once the flow has stopped, what the client will not get goes back for other workers.
    fn deal_with_unhanded(&mut self, now: Instant) {
        let Flow::Stopped(stop) = self.flow else { return };
        match (stop, self.state.not_yet_handed() > 0, self.state.with_client() > 0) {
            (Stop::Cancel, ..) => self.state.return_not_yet_handed(now),
            // The last acks would bring more messages, only for them to go back.
            (Stop::Pause | Stop::AskLater, false, false) => self.cancel(),
            (Stop::Pause, true, true) if self.returns_while_paused == RETURNS_WHILE_PAUSED => {
                self.cancel()
            }
            (Stop::Pause, true, true) => {
                self.returns_while_paused += 1;
                self.state.return_not_yet_handed(now);
            }
            (Stop::AskLater, true, true) => self.choose_stop(),
            _ => {}
        }
    }

    fn is_over(&mut self) -> bool {
        let is_settled = self.state.with_client() == 0
            && self.round_trip.is_none()
            && self.copies_under_way == 0;
        let has_spoken_again = self.progress.is_demoted && !self.state.was_silent_before;
        let has_stopped = matches!(self.flow, Flow::Stopped(_)) && self.slot.is_none();
        is_settled && (has_stopped || (has_spoken_again && self.flow == Flow::Open))
    }

    fn stop_flow(&mut self) {
        if self.flow != Flow::Open {
            return;
        }
        if self.plan.options.single_response || self.plan.is_temporary() || self.state.is_stream {
            self.cancel();
        } else if self.state.with_client() == 0 {
            self.flow = Flow::Stopped(Stop::Keep);
        } else {
            self.choose_stop();
        }
    }

    fn choose_stop(&mut self) {
        self.flow = Flow::Stopping;
        let chosen = stopping::choose(self.plan.clone(), self.state.not_yet_handed() > 0);
        self.background.push(chosen.map(Background::StopChosen).boxed());
    }

    fn cancel(&mut self) {
        self.flow = Flow::Stopping;
        self.subscription.cancel();
    }

    fn watch_address(&mut self) {
        self.background
            .push(self.plan.stream.address_moved().map(|()| Background::AddressMoved).boxed());
    }

    fn carry_out_effects(&mut self) {
        for effect in std::mem::take(&mut self.state.effects) {
            let plan = self.plan;
            match effect {
                Effect::Copy(order) => {
                    let (tag, copied) = (order.tag, copies::publish(plan.clone(), order));
                    self.copies_under_way += 1;
                    self.background.push(
                        copied.map(move |outcome| Background::Copied { tag, outcome }).boxed(),
                    );
                }
                Effect::Note { key, earlier, outcome } => {
                    plan.context.losses.note(key, earlier, outcome)
                }
                Effect::Acknowledged(key) => {
                    self.progress.deduplicator.iter().for_each(|seen| seen.record(key))
                }
                Effect::Respond(response) => plan.stream.output.send(response.0, response.1),
                // A frozen worker would only get the same jobs again, so it makes way for any other.
                Effect::ClientIsSilent if self.flow == Flow::Open && !self.progress.is_demoted => {
                    self.flow = Flow::Stopping;
                    let (declarer, queue) = (plan.declarer(), plan.queue.clone());
                    let others = async move {
                        declarer.get_queue(&queue).await.is_ok_and(|stats| stats.consumers > 1)
                    };
                    self.background.push(others.map(Background::OtherConsumers).boxed());
                }
                Effect::ClientIsSilent => {}
            }
        }
    }

    fn send_frames(&mut self) {
        let (frames, needs_round_trip) = self.state.take_frames();
        frames.into_iter().for_each(|frame| self.subscription.settle(frame));
        if needs_round_trip {
            self.round_trip = Some(self.subscription.round_trip());
        }
    }

    async fn see_settlements_through(&mut self) {
        loop {
            self.carry_out_effects();
            self.send_frames();
            if self.round_trip.is_none() && self.copies_under_way == 0 {
                return;
            }
            tokio::select! {
                Some(outcome) = OptionFuture::from(self.round_trip.as_mut()) => {
                    self.round_trip = None;
                    let Ok(()) = outcome else { return };
                    self.state.round_trip_ended();
                }
                Some(done) = self.background.next() => if let Background::Copied { .. } = done {
                    let _ = self.apply_background(done);
                },
                // Left untaken, these would stop the connection from being read.
                Arrival::Delivery(_) = self.subscription.next() => {}
            }
        }
    }

    /// Only those that are there already.
    async fn take_arrivals(&mut self, most: usize) -> Result<()> {
        for _ in 0..most {
            let Some(arrival) = coop::unconstrained(self.subscription.next()).now_or_never() else {
                break;
            };
            self.arrive(arrival).await?;
        }
        Ok(())
    }

    async fn arrive(&mut self, arrival: Arrival) -> Result<()> {
        match arrival {
            Arrival::Delivery(incoming) => self.receive(*incoming).await,
            Arrival::Lost(cause) => Err(self.explain(cause)),
            Arrival::Cancelled if self.subscription.was_cancelled() => {
                self.flow = Flow::Stopped(Stop::Cancel);
                Ok(())
            }
            Arrival::Cancelled => Err(Box::pin(self.plan.why_cancelled()).await),
        }
    }

    fn explain(&self, cause: Failure) -> Failure {
        match cause.reason {
            Reason::BrokerUnavailable => cause,
            _ => cause
                .with_reason(Reason::ConsumerCancelled)
                .during(format_args!("queue {}", Quoted(&self.plan.queue))),
        }
    }

    async fn receive(&mut self, Incoming { tag, redelivered, message }: Incoming) -> Result<()> {
        let (plan, integer) = (self.plan, |name| message.header(name)?.as_integer());
        let claimed_offset = integer(STREAM_OFFSET);
        // Any publisher can set that header, so it is only a reason to ask.
        if self.progress.is_stream.is_none() {
            let kind = async {
                plan.declarer()
                    .queue_type(&plan.queue)
                    .await
                    .map_err(|cause| Failure::unavailable(cause.message))
            };
            self.state.is_stream =
                claimed_offset.is_some() && Box::pin(kind).await? == QueueType::Stream;
            self.progress.is_stream = Some(self.state.is_stream);
            plan.check_type(if self.state.is_stream {
                QueueType::Stream
            } else {
                QueueType::Unspecified
            })?;
        }
        let stream_offset = claimed_offset.filter(|_| self.state.is_stream);
        if let Some(offset) = stream_offset {
            self.progress.offset = Some(fields::integer(offset + 1));
            if let Some(expected) =
                self.expected_offset.take().filter(|expected| *expected < offset)
                && !Box::pin(queue_facts::still_holds(plan, expected)).await
            {
                plan.report_missed(Failure::not_found(format!(
                    "the stream's retention has removed the messages before offset {offset}"
                )));
            }
        }

        let key = plan.context.losses.job_key(self.queue_key, &message);
        let record =
            if redelivered { plan.context.losses.record_of(key) } else { Default::default() };
        let facts = JobFacts {
            key,
            record,
            attempt: copies::attempt_of(&message, &plan.queue, &self.dispatcher.user)
                + record.failed_attempts,
            redelivered,
            // The broker sets this header afresh on each redelivery, whatever a publisher put there.
            delivery_count: (redelivered && self.has_delivery_limit)
                .then(|| integer(copies::DELIVERY_COUNT))
                .flatten()
                .unwrap_or(0),
            stream_offset: stream_offset.and_then(|offset| offset.try_into().ok()),
        };
        let held = self.progress.holder.hold(message).await?;
        self.state.receive(tag, held, facts, Instant::now());
        Ok(())
    }
}
