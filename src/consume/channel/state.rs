//! One channel's deliveries and settlements, as a state machine with no I/O.
//!
//! `M` is however a message is held, and `R` a response that has to wait for its acks. What the task
//! has to do about the outside world collects in [`ChannelState::effects`].

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    batching::Batching,
    job::{Job, JobFacts},
    unsettled::Unsettled,
};
use crate::{
    broker::Settlement,
    consume::{
        copies::{CopyOrder, Purpose},
        losses::{JobKey, Outcome, Record},
        settlement::{Action, Command, Ending, History, REMEMBERED_ENDINGS},
    },
    model::{Digest, Failure, Result},
    telemetry::METRICS,
};

/// A job that has come back this often is blamed even if its client was behind, so that two such
/// jobs cannot excuse each other for ever.
const RETURNS_PAST_EXCUSE: u32 = 10;

#[derive(Clone, Copy)]
pub struct Rules {
    pub prefetch: usize,
    pub max_batch: usize,
    pub max_attempts: u32,
    pub ack_deadline: Option<Duration>,
    pub consumer_timeout: Duration,
    /// A temporary queue's dead letters mean overflow, so a rejected message is acknowledged.
    pub is_temporary: bool,
}

pub enum Effect<M, R> {
    Copy(CopyOrder<M>),
    Note {
        key: JobKey,
        earlier: Record,
        outcome: Outcome,
    },
    Acknowledged(Digest),
    Respond(R),
    /// The client has let a deadline pass without a word.
    ClientIsSilent,
}

pub struct ChannelState<M, R> {
    pub effects: Vec<Effect<M, R>>,

    pub is_stream: bool,
    /// Whether a delivery that is taken back counts against its job. It does not during a drain.
    pub counts_losses: bool,
    /// Both last until the client speaks: it has let a deadline pass, here or on an earlier channel.
    pub is_silent: bool,
    pub was_silent_before: bool,
    rules: Rules,
    table: Unsettled<Job<M>>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// Deliveries that were taken back, and that the client may still be working on.
    overdue: BTreeMap<u64, JobKey>,
    suspect_with_client: Option<u64>,
    last_heard: Option<Instant>,
    batching: Batching,
    /// Calls that await copies, by their number, and for each such tag its place in its call.
    copying_calls: HashMap<u64, Call>,
    awaited_copies: HashMap<u64, PlaceInCall>,
    calls_seen: u64,
    /// Those whose frames went before the round trip that is under way, and those after it.
    confirming: Vec<Waiter<R>>,
    waiting: Vec<Waiter<R>>,
    in_round_trip: bool,
}

struct Call {
    command: Command,
    verdicts: Vec<Result<()>>,
    copies_left: usize,
}

struct PlaceInCall {
    call: u64,
    index: usize,
}

/// Something that has to wait until the broker has the frames sent so far.
enum Waiter<R> {
    Call(Call),
    Response(R),
}

enum Applied {
    Done,
    /// It repeats an earlier call, and changes nothing.
    Repeat,
    Copying,
}

#[derive(Debug, PartialEq)]
pub enum Readiness {
    Nothing,
    /// A few deliveries wait for more, at the latest until then or until the round trip ends.
    Batching(Option<Instant>),
    Ready,
}

impl<M: Clone, R> ChannelState<M, R> {
    pub fn new(rules: Rules) -> Self {
        Self {
            effects: Vec::new(),
            is_stream: false,
            counts_losses: true,
            is_silent: false,
            was_silent_before: false,
            rules,
            table: Unsettled::default(),
            deadlines: BTreeSet::new(),
            overdue: BTreeMap::new(),
            suspect_with_client: None,
            last_heard: None,
            batching: Batching::default(),
            copying_calls: HashMap::new(),
            awaited_copies: HashMap::new(),
            calls_seen: 0,
            confirming: Vec::new(),
            waiting: Vec::new(),
            in_round_trip: false,
        }
    }

    pub fn with_client(&self) -> usize {
        self.table.handed()
    }

    pub fn not_yet_handed(&self) -> usize {
        self.table.waiting()
    }

    pub fn oldest_stream_offset(&self) -> Option<u64> {
        self.table.iter().next()?.1.facts.stream_offset
    }

    pub fn has_unsent_response(&self) -> bool {
        self.confirming
            .iter()
            .chain(&self.waiting)
            .any(|waiter| matches!(waiter, Waiter::Response(_)))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn receive(&mut self, tag: u64, message: M, facts: JobFacts, now: Instant) {
        self.table.receive(tag, Job::new(message, facts, now));
        if let Some(purpose) = facts.needs_copy(self.rules.max_attempts) {
            self.start_copy(tag, purpose, now);
        }
    }

    /// The next delivery, if the client may have it now. A suspect goes alone.
    pub fn next_to_hand(&mut self) -> Option<(u64, &mut Job<M>)> {
        let handed = self.table.handed();
        let has_room = handed < self.rules.prefetch && self.suspect_with_client.is_none();
        let may_go =
            |job: &Job<M>| job.copying.is_none() && !(job.facts.record.is_suspect() && handed > 0);
        self.table.next_waiting().filter(|(_, job)| has_room && may_go(job))
    }

    /// Whether the client has a suspect, or would get one next.
    pub fn is_trying_a_suspect(&mut self) -> bool {
        self.suspect_with_client.is_some()
            || self.next_to_hand().is_some_and(|(_, job)| job.facts.record.is_suspect())
    }

    /// Deliveries gather while the broker is busy with earlier acks, or the client with most of its
    /// prefetch. Under load that makes for few, large responses and ack calls; with no load there is
    /// nothing to wait for.
    pub fn readiness(&mut self, now: Instant) -> Readiness {
        if self.next_to_hand().is_none() {
            return Readiness::Nothing;
        }
        let Rules { prefetch, max_batch, .. } = self.rules;
        if self.table.waiting() >= max_batch.min(prefetch / 4) {
            return Readiness::Ready;
        }
        match (self.table.handed() > prefetch / 2).then(|| self.batching.deadline(now)).flatten() {
            None if !self.in_round_trip => Readiness::Ready,
            until => Readiness::Batching(until),
        }
    }

    /// Gives the client the tag that [`Self::next_to_hand`] named.
    pub fn hand(&mut self, tag: u64, now: Instant) {
        let Some(job) = self.table.any(tag) else { return };
        let latest = job.received_at + self.rules.consumer_timeout;
        (job.handed_at, job.deadline) =
            (now, self.rules.ack_deadline.map(|limit| latest.min(now + limit)));
        self.deadlines.extend(job.deadline.map(|deadline| (deadline, tag)));
        if job.facts.record.is_suspect() {
            job.client_was_behind =
                self.was_silent_before || self.overdue.values().any(|key| *key != job.facts.key);
            self.suspect_with_client = Some(tag);
        }
        self.table.hand(tag);
        self.batching.reset();
    }

    /// At most once: the broker gets the acks before the client gets the messages.
    pub fn respond_after_acks(&mut self, response: R) {
        self.waiting.push(Waiter::Response(response));
    }

    pub fn obey(&mut self, command: Command, now: Instant) {
        (self.last_heard, self.is_silent, self.was_silent_before) = (Some(now), false, false);
        self.calls_seen += 1;
        if let Some(newest) = command.tags.iter().max().filter(|_| !self.overdue.is_empty()) {
            self.overdue = self.overdue.split_off(&newest.saturating_add(1));
        }
        if let (Action::End(_), Some(first)) =
            (command.action, command.tags.first().and_then(|tag| self.table.get(*tag)))
        {
            self.batching.note_settlement(command.tags.len(), first.received_at, now);
        }

        let (mut verdicts, mut done, mut copies_left) =
            (Vec::with_capacity(command.tags.len()), 0, 0);
        for (index, tag) in command.tags.iter().enumerate() {
            verdicts.push(self.apply(*tag, command.action, now).map(|applied| match applied {
                Applied::Done => done += 1,
                Applied::Repeat => {}
                Applied::Copying => {
                    copies_left += 1;
                    self.awaited_copies.insert(*tag, PlaceInCall { call: self.calls_seen, index });
                }
            }));
        }
        command.action.count(done);
        match (Call { command, verdicts, copies_left }) {
            call if copies_left == 0 => self.waiting.push(Waiter::Call(call)),
            call => _ = self.copying_calls.insert(self.calls_seen, call),
        }
    }

    fn apply(&mut self, tag: u64, action: Action, now: Instant) -> Result<Applied> {
        let Some(job) = self.table.get(tag) else {
            return action.after(self.table.history.ending(tag)).map(|()| Applied::Repeat);
        };
        let purpose = match (action, job.copying) {
            (Action::Retry(_), Some(Purpose::Retry(_)))
            | (Action::End(Ending::Requeued), Some(Purpose::KeepAtLimit)) => {
                return Err(Failure::unknown(
                    "an earlier Nack of this delivery is under way; call again",
                ));
            }
            (_, Some(purpose)) => return action.after(purpose.ending()).map(|()| Applied::Repeat),
            (Action::End(Ending::Acked), _) => None,
            _ if self.is_stream => {
                return Err(Failure::unsupported(
                    "the queue is a stream, which has no nack or ack deadline; it can only be read \
                     and acknowledged",
                ));
            }
            (Action::Retry(delay), _) => Some(Purpose::Retry(delay)),
            (Action::End(Ending::Requeued), _) if job.facts.is_at_delivery_limit() => {
                Some(Purpose::KeepAtLimit)
            }
            _ => None,
        };
        match (action, purpose) {
            (_, Some(purpose)) => {
                self.start_copy(tag, purpose, now);
                return Ok(Applied::Copying);
            }
            (Action::Extend(extension), _) => self.extend(tag, now + extension, now)?,
            (Action::End(ending), _) => self.end(tag, ending),
            (Action::Retry(_), None) => {}
        }
        Ok(Applied::Done)
    }

    fn extend(&mut self, tag: u64, deadline: Instant, now: Instant) -> Result<()> {
        let Some(job) = self.table.get(tag) else { return Ok(()) };
        let latest = job.received_at + self.rules.consumer_timeout;
        if deadline > latest {
            return Err(Failure::invalid(format!(
                "deadline is past the broker's consumer timeout (the queue's x-consumer-timeout, or \
                 else consumer_timeout), which leaves {}s",
                latest.saturating_duration_since(now).as_secs()
            )));
        }
        if let Some(old) = job.deadline.replace(deadline) {
            self.deadlines.remove(&(old, tag));
        }
        self.deadlines.insert((deadline, tag));
        Ok(())
    }

    fn start_copy(&mut self, tag: u64, purpose: Purpose, now: Instant) {
        let Some(job) = self.table.any(tag) else { return };
        job.copying = Some(purpose);
        let (message, attempt, held_for) =
            (job.message.clone(), job.facts.attempt, now - job.received_at);
        let is_at_delivery_limit = job.facts.is_at_delivery_limit();
        let order = CopyOrder { tag, purpose, message, attempt, held_for, is_at_delivery_limit };
        self.effects.push(Effect::Copy(order));
    }

    pub fn copy_finished(&mut self, tag: u64, outcome: Result<()>) {
        let Some(job) = self.table.any(tag) else { return };
        let Some(purpose) = job.copying.take() else { return };
        match (&outcome, purpose) {
            (Ok(()), Purpose::Refresh | Purpose::SetAside) => {
                self.end(tag, Ending::Retried);
                self.table.history.record(tag, Ending::Lost);
            }
            (Ok(()), _) => self.end(tag, purpose.ending()),

            // It stays unsettled, so its deadline applies again.
            (Err(_), _) => self.deadlines.extend(job.deadline.map(|deadline| (deadline, tag))),
        }

        let Some(PlaceInCall { call: number, index }) = self.awaited_copies.remove(&tag) else {
            return;
        };
        let Some(mut call) = self.copying_calls.remove(&number) else { return };
        call.command.action.count(outcome.is_ok().into());
        (call.verdicts[index], call.copies_left) = (outcome, call.copies_left - 1);
        match call.copies_left {
            0 => self.waiting.push(Waiter::Call(call)),
            _ => _ = self.copying_calls.insert(number, call),
        }
    }

    pub fn end(&mut self, tag: u64, ending: Ending) {
        let is_discarded = ending == Ending::Rejected && self.rules.is_temporary;
        let Some(job) = self.table.settle(tag, if is_discarded { Ending::Acked } else { ending })
        else {
            return;
        };
        if is_discarded {
            self.table.history.record(tag, ending);
        }
        if let Some(deadline) = job.deadline {
            self.deadlines.remove(&(deadline, tag));
        }
        self.suspect_with_client.take_if(|suspect| *suspect == tag);

        let JobFacts { key, record: earlier, delivery_count, .. } = job.facts;
        let outcome = match ending {
            Ending::Lost => None,
            Ending::Requeued => (delivery_count > 0).then_some(Outcome::Requeued),
            _ => (earlier != Record::default()).then_some(Outcome::Done),
        };
        self.effects.extend(outcome.map(|outcome| Effect::Note { key, earlier, outcome }));
        self.effects.extend(
            job.duplicate_key.filter(|_| ending == Ending::Acked).map(Effect::Acknowledged),
        );
    }

    /// Takes back the deliveries whose deadline has passed.
    pub fn expire(&mut self, now: Instant) {
        let mut is_silent = false;
        while let Some((_, tag)) =
            self.deadlines.first().copied().filter(|(deadline, _)| *deadline <= now)
        {
            self.deadlines.pop_first();
            let Some(job) = self.table.get(tag).filter(|job| job.copying.is_none()) else {
                continue;
            };
            is_silent |= self.last_heard.is_none_or(|heard| heard <= job.handed_at);
            self.overdue.insert(tag, job.facts.key);
            if self.overdue.len() > REMEMBERED_ENDINGS {
                self.overdue.pop_first();
            }
            METRICS.expired.inc();
            self.note_loss(tag);
            self.take_back(tag, now);
        }
        if is_silent {
            self.is_silent = true;
            self.effects.push(Effect::ClientIsSilent);
        }
    }

    fn note_loss(&mut self, tag: u64) {
        let is_counted = self.counts_losses && !self.is_stream;
        let Some(job) = self.table.get(tag).filter(|job| is_counted && job.copying.is_none())
        else {
            return;
        };
        let JobFacts { key, record: earlier, .. } = job.facts;
        let is_excused = job.client_was_behind && earlier.returns < RETURNS_PAST_EXCUSE;
        let is_alone = self.suspect_with_client == Some(tag) && !is_excused;
        let outcome = if is_alone { Outcome::LostAlone } else { Outcome::LostAmongOthers };
        self.effects.push(Effect::Note { key, earlier, outcome });
    }

    /// Returns a delivery to its queue, or a copy where the queue would drop the delivery itself.
    fn take_back(&mut self, tag: u64, now: Instant) {
        match self.table.any(tag) {
            Some(job) if job.copying.is_some() => {}
            Some(job) if job.facts.is_at_delivery_limit() => {
                self.start_copy(tag, Purpose::Refresh, now)
            }
            // A stream takes nothing back, and loses nothing by an ack.
            _ => self.end(tag, if self.is_stream { Ending::Acked } else { Ending::Lost }),
        }
    }

    fn tags(&self) -> Vec<u64> {
        self.table.iter().map(|(tag, _)| tag).collect()
    }

    pub fn take_back_from_client(&mut self, now: Instant) {
        self.tags()[..self.table.handed()].iter().for_each(|tag| self.take_back(*tag, now));
    }

    pub fn return_not_yet_handed(&mut self, now: Instant) {
        if self.table.waiting() > 0 {
            self.tags()[self.table.handed()..].iter().for_each(|tag| self.take_back(*tag, now));
        }
    }

    /// The channel is about to close, which returns everything at once and in order.
    pub fn prepare_to_close(&mut self, worker_was_lost: bool, now: Instant) {
        for tag in self.tags() {
            if worker_was_lost {
                self.note_loss(tag);
            }
            if self.table.any(tag).is_some_and(|job| job.facts.is_at_delivery_limit()) {
                self.take_back(tag, now);
            }
        }
    }

    /// The frames to send now, and whether a round trip has to follow them. During one nothing is
    /// sent: nobody could be answered any sooner, and what waits goes as fewer frames.
    pub fn take_frames(&mut self) -> (Vec<Settlement>, bool) {
        if self.in_round_trip {
            return (Vec::new(), false);
        }
        self.in_round_trip = !self.waiting.is_empty();
        self.confirming.append(&mut self.waiting);
        (self.table.take_frames(), self.in_round_trip)
    }

    pub fn round_trip_ended(&mut self) {
        self.in_round_trip = false;
        for waiter in self.confirming.drain(..) {
            match waiter {
                Waiter::Call(call) => _ = call.command.verdicts.send(call.verdicts),
                Waiter::Response(response) => self.effects.push(Effect::Respond(response)),
            }
        }
    }

    /// Answers the calls that the broker never confirmed. Whatever is unsettled is lost.
    pub fn close(mut self) -> History {
        let unknown = Failure::unknown(
            "the channel was lost before the broker answered; the message may come again",
        );
        let waiters = self.confirming.into_iter().chain(self.waiting);
        for waiter in waiters.chain(self.copying_calls.into_values().map(Waiter::Call)) {
            let Waiter::Call(Call { command, mut verdicts, .. }) = waiter else { continue };
            for (tag, verdict) in
                command.tags.iter().zip(&mut verdicts).filter(|(_, verdict)| verdict.is_ok())
            {
                self.table.history.record(*tag, Ending::Lost);
                *verdict = Err(unknown.clone());
            }
            let _ = command.verdicts.send(verdicts);
        }
        self.table.into_history()
    }
}

#[cfg(test)]
mod tests;
