//! Acks, nacks, retries and deadlines, and showing that the broker received them.

use std::{sync::atomic::Ordering, time::Duration};

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, timeout};

use super::{Attachment, Detached};
use crate::{
    gateway::consume::{
        output::Room,
        settle::{Action, Command},
        unsettled::Ending,
    },
    model::{Failure, Result},
    pb::ConsumeStreamResponse,
    telemetry::METRICS,
};

const CONCURRENT_RETRIES: usize = 256;
/// How long a channel that is about to close may take to confirm its last settlements.
const LAST_ROUND_TRIP: Duration = Duration::from_secs(5);

/// Something that has to wait until the broker has the frames sent so far.
pub(super) enum Waiter {
    Call(Command, Vec<Result<()>>),
    Delivery(Box<ConsumeStreamResponse>, Room),
}

impl Waiter {
    pub fn is_delivery(&self) -> bool {
        matches!(self, Self::Delivery(..))
    }
}

/// A call, its verdicts so far, and how each of its copies fared, by place in the call.
pub(super) type Retried = (Command, Vec<Result<()>>, Vec<(usize, Result<()>)>);

impl Attachment<'_> {
    pub(super) fn obey(&mut self, command: Command) {
        if let (Action::End(_), Some(first)) =
            (command.action, command.tags.first().and_then(|tag| self.table.get(*tag)))
        {
            self.gathering.note_settlement(command.tags.len(), first.received_at);
        }
        let verdicts: Vec<_> =
            command.tags.iter().map(|tag| self.apply(*tag, command.action)).collect();
        let Action::Retry(delay) = command.action else {
            let done = verdicts.iter().filter(|verdict| matches!(verdict, Ok(true))).count();
            command.action.count(done);
            return self.waiting.push(Waiter::Call(
                command,
                verdicts.into_iter().map(|verdict| verdict.map(drop)).collect(),
            ));
        };
        let begun = command
            .tags
            .iter()
            .zip(&verdicts)
            .enumerate()
            .filter(|(_, (_, verdict))| matches!(verdict, Ok(true)));
        let copies: Vec<_> = begun
            .filter_map(|(at, (tag, _))| {
                Some(
                    self.source
                        .plan
                        .clone()
                        .retry(self.table.get(*tag)?.held.clone(), delay)
                        .map(move |outcome| (at, outcome))
                        .boxed(),
                )
            })
            .collect();
        let verdicts = verdicts.into_iter().map(|verdict| verdict.map(drop)).collect();
        self.retries.push(
            stream::iter(copies)
                .buffer_unordered(CONCURRENT_RETRIES)
                .collect()
                .map(|copies| (command, verdicts, copies))
                .boxed(),
        );
    }

    /// `Ok(false)` for a repeat, which changes nothing.
    fn apply(&mut self, tag: u64, action: Action) -> Result<bool> {
        let plan = &self.source.plan;
        let Some(entry) = self.table.get(tag) else {
            return action.after(self.table.history.ending(tag)).map(|()| false);
        };
        match action {
            Action::Retry(_) if entry.retrying => {
                return Err(Failure::unknown(
                    "an earlier RETRY of this delivery is under way; call again",
                ));
            }
            _ if entry.retrying => return action.after(Ending::Retried).map(|()| false),
            Action::End(Ending::Acked) => {}
            _ if self.source.is_stream == Some(true) => {
                return Err(plan.not_on_streams("nack or ack deadline"));
            }
            _ => {}
        }
        match action {
            Action::End(ending) => self.end(tag, ending),
            Action::Retry(_) => entry.retrying = true,
            Action::Extend(extension) => {
                let (now, latest) = (
                    Instant::now(),
                    entry.received_at + plan.place.profile.settings.consumer_timeout,
                );
                if now + extension > latest {
                    let left = latest.saturating_duration_since(now).as_secs();
                    return Err(Failure::invalid(format!(
                        "deadline is past the broker's consumer timeout (consumer_timeout), which \
                         leaves {left}s"
                    )));
                }
                if let Some(old) = entry.deadline.replace(now + extension) {
                    self.deadlines.remove(&(old, tag));
                }
                self.deadlines.insert((now + extension, tag));
            }
        }
        Ok(true)
    }

    pub(super) fn end(&mut self, tag: u64, ending: Ending) {
        // A temporary queue's dead letters mean overflow, and a rejected message is discarded
        // anyway.
        let discarded = ending == Ending::Rejected && self.source.is_temporary();
        let Some(entry) = self.table.settle(tag, if discarded { Ending::Acked } else { ending })
        else {
            return;
        };
        if discarded {
            self.table.history.record(tag, ending);
        }
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, tag));
        }
        if let (Ending::Acked, Some(key), Some(duplicates)) =
            (ending, entry.duplicate_key, &self.source.deduplicator)
        {
            duplicates.record(key);
        }
    }

    pub(super) fn finish_retries(&mut self, (command, mut verdicts, copies): Retried) {
        command.action.count(copies.iter().filter(|(_, outcome)| outcome.is_ok()).count());
        for (at, outcome) in copies {
            let tag = command.tags[at];
            if outcome.is_ok() {
                self.end(tag, Ending::Retried);
            } else if let Some(entry) = self.table.get(tag) {
                entry.retrying = false;
                self.deadlines.extend(entry.deadline.map(|deadline| (deadline, tag)));
            }
            verdicts[at] = outcome;
        }
        self.waiting.push(Waiter::Call(command, verdicts));
    }

    pub(super) fn expire(&mut self) {
        let now = Instant::now();
        while let Some((_, tag)) =
            self.deadlines.first().copied().filter(|(deadline, _)| *deadline <= now)
        {
            self.deadlines.pop_first();
            if self.table.get(tag).is_some_and(|entry| !entry.retrying) {
                self.end(tag, Ending::Lost);
                METRICS.expired.inc();
            }
        }
    }

    /// Other replicas call the deliveries with an old address stale, and this makes it so. Where no
    /// call has ever been forwarded, their ids still work.
    pub(super) fn take_back_unreachable(&mut self) -> Result<()> {
        if !self.source.plan.consumer.gateway.consumers.has_peers.load(Ordering::Relaxed) {
            return Ok(());
        }
        if self.source.is_stream == Some(true) && self.table.handed() > 0 {
            return Err(Failure::unavailable("the connection to the other replicas was lost"));
        }
        for tag in self.table.handed_tags() {
            if self.table.get(tag).is_some_and(|entry| !entry.retrying) {
                self.end(tag, Ending::Lost);
            }
        }
        Ok(())
    }

    /// Sends what has been settled, and starts a round trip that all who wait can share.
    pub(super) fn send_frames(&mut self) {
        // Nobody could be answered any sooner, and what waits goes as fewer frames.
        if self.round_trip.is_some() {
            return;
        }
        self.table.take_frames().into_iter().for_each(|frame| self.subscription.settle(frame));
        if !self.waiting.is_empty() {
            self.confirming.append(&mut self.waiting);
            self.round_trip = Some(self.subscription.round_trip());
        }
    }

    pub(super) fn answer_confirmed(&mut self) {
        for waiter in self.confirming.drain(..) {
            match waiter {
                Waiter::Call(command, verdicts) => _ = command.verdicts.send(verdicts),
                Waiter::Delivery(response, room) => {
                    self.source.plan.consumer.output.send(*response, room)
                }
            }
        }
    }

    /// A channel that still works sees its last retries and settlements through.
    pub(super) async fn answer_last_waiters(&mut self, detached: &Detached) {
        if let Detached::Finished(_) = detached {
            let _ = timeout(LAST_ROUND_TRIP, async {
                while let Some(retried) = self.retries.next().await {
                    self.finish_retries(retried);
                }
                self.send_frames();
                while let Some(round_trip) = self.round_trip.take()
                    && round_trip.await.is_ok()
                {
                    self.answer_confirmed();
                    self.send_frames();
                }
            })
            .await;
        }
        let unknown = Failure::unknown(
            "the channel was lost before the broker answered; the message may come again",
        );
        for waiter in self.confirming.drain(..).chain(self.waiting.drain(..)) {
            let Waiter::Call(command, mut verdicts) = waiter else { continue };
            for (tag, verdict) in
                command.tags.iter().zip(&mut verdicts).filter(|(_, verdict)| verdict.is_ok())
            {
                self.table.history.record(*tag, Ending::Lost);
                *verdict = Err(unknown.clone());
            }
            let _ = command.verdicts.send(verdicts);
        }
    }
}
