//! Publishing to one exchange, as a state machine with no I/O: what may be sent now, what each
//! publish is told, and when the channel has to be replaced.
//!
//! `C` is whatever waits for one confirm. The caller passes in the functions that make and poll it.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use hashlink::LruCache;
use tokio::time::Instant;

use super::{
    Fence, Outgoing,
    in_flight::{Confirm, Fate, InFlight},
    request::Request,
};
use crate::{
    broker::Message,
    model::{Failure, Fault, Quoted, Result},
    pb::Reason,
    telemetry::METRICS,
};

/// RabbitMQ lets a channel get 400 messages ahead of a queue, less up to 200 not yet credited, and
/// then stops reading the whole connection. A channel with fewer than this unconfirmed cannot do so.
pub(super) const CREDIT_SAFE_WINDOW: usize = 128;
/// A confirm this late may be stuck, and those behind it are looked at too.
const LATE: Duration = Duration::from_millis(200);
/// After an alarm, confirms for what the broker had already read get this long to arrive.
const ALARM_GRACE: Duration = Duration::from_millis(500);
/// Before anything that may end the channel, publishes younger than this are waited for.
const BYSTANDER_GRACE: Duration = Duration::from_secs(1);
/// RabbitMQ 3.10 can go on refusing a channel's publishes for ever if it first used a quorum queue
/// during an election. So a channel that was refused is replaced, at most this often.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// After the broker's topic permissions refuse a key, each new key goes on trial for this long.
const KEY_DOUBT: Duration = Duration::from_secs(60);
const PROVEN_KEYS: usize = 1024;
/// No broker is set to refuse a body this small.
const SURE_SIZE: usize = 64 << 10;
/// What a header frame holds besides the properties.
const FRAME_BYTES: usize = 20;

pub(super) struct Pipeline<C> {
    waiting: VecDeque<Request>,
    channel: Option<Channel<C>>,
    /// The largest body that the broker has taken. It never announces its limit.
    proven_size: usize,
    doubts_keys_until: Option<Instant>,
}

/// What the pipeline has to know about a channel's connection.
pub(super) struct ChannelFacts {
    pub user: String,
    pub frame_max: usize,
    /// Other identities use the connection too, so nothing may stall or close it.
    pub is_shared: bool,
}

struct Channel<C> {
    facts: ChannelFacts,
    in_flight: InFlight<Sent<C>>,
    /// Whether the exchange has taken a publish here, and with which keys.
    proven: bool,
    proven_keys: LruCache<String, ()>,
    /// A publish that might close the channel, such as the first one to an exchange, goes on trial:
    /// nothing follows it until the channel is known to have survived. So an error is its own.
    trial: Option<Trial>,
    blocked_since: Option<Instant>,
    was_refused: bool,
    renewable_at: Instant,
    /// While set, nothing is sent, and the channel ends once nothing is in flight.
    emptying: Option<Emptying>,
}

struct Trial {
    size: usize,
    key: String,
}

enum Emptying {
    ToRenew { give_up_at: Instant },
    ConfirmOverdue,
}

struct Sent<C> {
    request: Request,
    /// The failure says why its confirm will never come.
    confirm: Result<C>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Progress {
    None,
    Sent,
    /// The last one sent is on trial, until [`Pipeline::trial_survived`].
    SentOnTrial,
}

impl<C> AsRef<Message> for Sent<C> {
    fn as_ref(&self) -> &Message {
        self.request.message()
    }
}

impl<C> Pipeline<C> {
    pub fn new() -> Self {
        Self {
            waiting: VecDeque::new(),
            channel: None,
            proven_size: SURE_SIZE,
            doubts_keys_until: None,
        }
    }

    pub fn enqueue(&mut self, request: Request) {
        self.waiting.push_back(request);
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn unconfirmed(&self) -> usize {
        self.channel.as_ref().map_or(0, |channel| channel.in_flight.len())
    }

    /// When the oldest publish that has no confirm was sent.
    pub fn unconfirmed_since(&self) -> Option<Instant> {
        Some(self.channel.as_ref()?.in_flight.oldest()?.request.since)
    }

    /// Whether it knows something that a new pipeline would have to learn the hard way.
    pub fn doubts_keys(&self, now: Instant) -> bool {
        self.doubts_keys_until.is_some_and(|until| now < until)
    }

    pub fn opened(&mut self, facts: ChannelFacts, now: Instant) {
        self.channel = Some(Channel {
            facts,
            in_flight: InFlight::default(),
            proven: false,
            proven_keys: LruCache::new(PROVEN_KEYS),
            trial: None,
            blocked_since: None,
            was_refused: false,
            renewable_at: now + RENEWAL_INTERVAL,
            emptying: None,
        });
    }

    pub fn trial_survived(&mut self) {
        if let Some(channel) = &mut self.channel
            && let Some(Trial { size, key }) = channel.trial.take()
        {
            self.proven_size = self.proven_size.max(size);
            channel.proven_keys.insert(key, ());
            channel.proven = true;
        }
    }

    /// Answers the publishes that are confirmed. Fails once the channel is of no more use.
    pub fn take_confirms(
        &mut self,
        now: Instant,
        poll: impl FnMut(&mut C) -> Option<Result<Confirm>>,
    ) -> Result<()> {
        let Some(channel) = &mut self.channel else { return Ok(()) };
        channel.in_flight.judge_in_order(polling(poll), answering(&mut channel.was_refused, now));
        if let Some(Sent { confirm: Err(cause), .. }) = channel.in_flight.oldest() {
            return Err(cause.clone());
        }

        match channel.emptying {
            None if channel.was_refused
                && now >= channel.renewable_at
                && !self.waiting.is_empty() =>
            {
                channel.emptying = Some(Emptying::ToRenew { give_up_at: now + LATE });
            }
            Some(Emptying::ToRenew { give_up_at }) if now >= give_up_at => {
                (channel.emptying, channel.renewable_at) = (None, now + RENEWAL_INTERVAL);
            }
            _ => {}
        }
        match channel.emptying.is_some() && channel.in_flight.is_empty() {
            true => Err(Failure::unknown("the channel was replaced")),
            false => Ok(()),
        }
    }

    /// Passes to `send`, in order, each waiting publish that may go now.
    pub fn send(
        &mut self,
        now: Instant,
        mut send: impl FnMut(&Arc<Outgoing>) -> Result<C>,
    ) -> Progress {
        let (doubts_keys, mut progress) = (self.doubts_keys(now), Progress::None);
        let Some(channel) = &mut self.channel else { return progress };
        while channel.trial.is_none()
            && channel.emptying.is_none()
            && !(channel.facts.is_shared && channel.in_flight.len() >= CREDIT_SAFE_WINDOW)
            && let Some(message) = self.waiting.front().map(Request::message)
        {
            let on_trial = !channel.proven
                || message.body.len() > self.proven_size
                || (doubts_keys && channel.proven_keys.get(&message.routing_key).is_none());
            if (on_trial && !channel.has_only_old(now, BYSTANDER_GRACE))
                || channel.in_flight.has_lookalike(message)
            {
                break;
            }
            let trial = on_trial
                .then(|| Trial { size: message.body.len(), key: message.routing_key.clone() });
            let Some(mut request) = self.waiting.pop_front() else { break };

            progress = Progress::Sent;
            match channel.facts.check(&request).and_then(|()| send(&request.outgoing)) {
                Err(failure) => request.answer(Err(failure)),
                confirm => {
                    request.since = now;
                    channel.in_flight.push(Sent { request, confirm });
                    progress = if on_trial { Progress::SentOnTrial } else { progress };
                    channel.trial = trial;
                }
            }
        }
        progress
    }

    /// Fails the waiting publishes that `refused` picks. None of them was sent.
    pub fn refuse_waiting(
        &mut self,
        failure: impl Fn() -> Failure,
        refused: impl Fn(&Request) -> bool,
    ) {
        self.waiting.retain_mut(|request| {
            if refused(request) {
                request.answer(Err(failure()));
            }
            !request.is_answered()
        });
    }

    /// Answers what is confirmed out of turn, and what an alarm holds up. Fails once a confirm is so
    /// late that the channel has to go.
    pub fn tick(
        &mut self,
        now: Instant,
        is_blocked: bool,
        confirm_timeout: Duration,
        poll: impl FnMut(&mut C) -> Option<Result<Confirm>>,
    ) -> Result<()> {
        let is_late = self.unconfirmed_since().is_some_and(|since| now >= since + LATE);
        let Some(channel) = &mut self.channel else { return Ok(()) };
        channel.blocked_since = is_blocked.then(|| channel.blocked_since.unwrap_or(now));
        if !is_late && !is_blocked {
            return Ok(());
        }
        channel.in_flight.judge_all(polling(poll), answering(&mut channel.was_refused, now));

        if let Some(since) = channel.blocked_since {
            for Sent { request, .. } in channel.in_flight.items() {
                request.since = now;
                // Whoever set a fence would only send it again.
                if now >= since + ALARM_GRACE
                    && request.sending.fence.is_none()
                    && !request.is_answered()
                {
                    let cause = "sent, but not confirmed: the broker has a memory or disk alarm";
                    request.answer(Err(Failure::unknown(cause)));
                }
            }
        } else if channel
            .in_flight
            .oldest()
            .is_some_and(|sent| now >= sent.request.since + confirm_timeout)
        {
            channel.emptying = Some(Emptying::ConfirmOverdue);
            if channel.has_only_old(now, BYSTANDER_GRACE.min(confirm_timeout)) {
                let cause =
                    format!("the broker left a publish unconfirmed for {confirm_timeout:?}");
                return Err(Failure::unknown(cause));
            }
        }
        Ok(())
    }

    /// Answers everything that was in flight, and whatever waits only to fail the same way.
    pub fn closed(
        &mut self,
        cause: Failure,
        now: Instant,
        poll: impl FnMut(&mut C) -> Option<Result<Confirm>>,
    ) {
        let Some(mut channel) = self.channel.take() else { return };
        channel.in_flight.judge_all(polling(poll), answering(&mut channel.was_refused, now));
        let mut unconfirmed = channel.in_flight.abandon();

        let losses = unconfirmed.iter().filter_map(|sent| sent.confirm.as_ref().err());
        let mut cause =
            losses.into_iter().find(|loss| !loss.is_transient()).cloned().unwrap_or(cause);
        let suspects = if channel.trial.is_some() { 1 } else { unconfirmed.len() };
        let mut suspects = unconfirmed.iter().rev().take(suspects);
        if cause.fault == Some(Fault::Crashed)
            && suspects.any(|sent| sent.request.can_close_connection())
        {
            let denial = Failure::denied("the broker refused write access to topic with that key");
            cause = Failure { fault: Some(Fault::TopicPermission), ..denial };
        }
        let is_about_key = cause.fault == Some(Fault::TopicPermission);
        if is_about_key {
            self.doubts_keys_until = Some(now + KEY_DOUBT);
        }

        let culprit_is_known =
            !cause.is_transient() && (channel.trial.is_some() || unconfirmed.len() == 1);
        let mut culprit = unconfirmed.pop_if(|_| culprit_is_known);
        culprit.iter_mut().for_each(|sent| sent.request.answer(Err(cause.clone())));
        // Those before the culprit may have been routed, and nothing says which it was.
        let unknown =
            cause.clone().with_reason(Reason::OutcomeUnknown).during("sent, but not confirmed");
        unconfirmed.iter_mut().for_each(|sent| sent.request.answer(Err(unknown.clone())));

        let is_about_exchange =
            matches!(cause.reason, Reason::NotFound | Reason::AccessDenied) && !is_about_key;
        if let Some(culprit) = culprit.filter(|_| is_about_exchange) {
            self.refuse_waiting(|| cause.clone(), |request| request.since <= culprit.request.since);
        } else if cause.reason == Reason::BrokerUnavailable {
            // Their sender may have topology to declare again first.
            self.refuse_waiting(|| cause.clone(), |request| request.sending.fence.is_some());
        }
    }
}

impl<C> Channel<C> {
    fn has_only_old(&self, now: Instant, age: Duration) -> bool {
        self.in_flight.newest().is_none_or(|sent| now >= sent.request.since + age)
    }
}

impl ChannelFacts {
    /// Refuses what would close the channel or the connection, and takes the connection to tell.
    fn check(&self, request: &Request) -> Result<()> {
        request.sending.fence.as_ref().map_or(Ok(()), Fence::check)?;
        let (message, limit) = (request.message(), self.frame_max.saturating_sub(FRAME_BYTES));
        if message.header_bytes > limit && self.frame_max > 0 {
            let size = message.header_bytes;
            return Err(Failure::too_large(
                "message.headers",
                size,
                limit,
                "the broker's frame_max",
            ));
        }
        if self.is_shared && request.can_close_connection() {
            return Err(Failure::limit(
                "a long routing key that is not ASCII needs a broker connection of its own, and \
                 other identities have them all",
            ));
        }
        message.check_user(&self.user)
    }
}

fn polling<C>(
    mut poll: impl FnMut(&mut C) -> Option<Result<Confirm>>,
) -> impl FnMut(&mut Sent<C>) -> Option<Confirm> {
    move |sent| poll(sent.confirm.as_mut().ok()?)?.map_err(|loss| sent.confirm = Err(loss)).ok()
}

fn answering<C>(was_refused: &mut bool, now: Instant) -> impl FnMut(Sent<C>, Fate) {
    move |Sent { mut request, .. }, fate| {
        *was_refused |= fate == Fate::Refused;
        METRICS.confirm_seconds.observe((now - request.since).as_secs_f64());
        request.answer(verdict(request.message(), fate));
    }
}

fn verdict(message: &Message, fate: Fate) -> Result<()> {
    let (exchange, key) = (Quoted(&message.exchange), Quoted(&message.routing_key));
    Err(match fate {
        Fate::Routed => return Ok(()),
        Fate::Returned if exchange.0.is_empty() => {
            Failure::new(Reason::Unroutable, format!("there is no queue {key}"))
        }
        Fate::Returned => Failure::new(
            Reason::Unroutable,
            format!(
                "no queue is bound to exchange {exchange} for routing key {key}; bind one, or set \
                 allow_unroutable"
            ),
        ),
        Fate::Refused => Failure::new(
            Reason::Rejected,
            format!(
                "a queue refused the message for routing key {key}, as a full one does; others may \
                 have taken it"
            ),
        ),
    })
}

#[cfg(test)]
mod tests;
