//! A confirm channel that never waits for one confirm before sending the next.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::Instant;

use super::{
    Fence, Job, UNSENT_WAIT,
    in_flight::{Fate, InFlight},
    sent::Sent,
};
use crate::{
    broker::{
        Link,
        pool::{Lease, Role},
    },
    model::{Failure, Result, Window},
    pb::Reason,
};

/// A confirm this late may be stuck, and those behind it are looked at too.
const LATE: Duration = Duration::from_millis(200);
/// After an alarm, confirms for what the broker had already read get this long to arrive.
const ALARM_GRACE: Duration = Duration::from_millis(500);
/// Before anything that may end the channel, publishes younger than this are waited for.
const BYSTANDER_GRACE: Duration = Duration::from_secs(1);
/// RabbitMQ 3.10 can go on refusing a channel's publishes for ever if it first used a quorum queue
/// during an election. So a channel that was refused is replaced, at most this often.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// After the broker's topic permissions refuse a key, new keys go on trial for this long.
const KEY_DOUBT: Duration = Duration::from_secs(60);
/// No broker is set to refuse a body this small.
const SURE_SIZE: usize = 64 << 10;
/// The most that a header frame holds besides its headers: ten short strings and the numbers.
const PROPERTIES_ROOM: usize = 2700;

pub(super) struct Channel {
    link: Arc<Link>,
    lease: Arc<Lease>,
    /// Whether the connection is its own.
    alone: bool,
    lost: BoxFuture<'static, Failure>,
    in_flight: InFlight<Sent>,
    /// Whether the exchange has taken a publish here, and with which keys.
    proven: bool,
    proven_keys: Window<String, ()>,
    /// A publish that might close the channel goes alone, so the error is known to be its own.
    trial: Option<Trial>,
    blocked_since: Option<Instant>,
    was_refused: bool,
    renewable_at: Instant,
    /// While set, nothing is sent, and the channel ends once nothing is in flight.
    emptying: Option<Emptying>,
}

struct Trial {
    survived: BoxFuture<'static, Result<()>>,
    size: usize,
    key: String,
}

enum Emptying {
    ToRenew { until: Instant },
    ConfirmOverdue,
    ToGoAlone,
}

impl Channel {
    pub async fn open(link: Arc<Link>, alone: bool) -> Result<Box<Self>> {
        let role = if alone { Role::LonePublish } else { Role::Publish };
        let attempt = || async {
            let lease = link.lease(role).await?;
            lease.call(lease.channel.confirm_select(Default::default())).await.map(|()| lease)
        };
        let lease = link.patiently(Instant::now() + 2 * UNSENT_WAIT, attempt).await?;
        let connection = lease.connection().clone();
        Ok(Box::new(Self {
            link,
            lease: lease.into(),
            alone,
            lost: async move { connection.lost().await }.boxed(),
            in_flight: InFlight::default(),
            proven: false,
            proven_keys: Window::default(),
            trial: None,
            blocked_since: None,
            was_refused: false,
            renewable_at: Instant::now() + RENEWAL_INTERVAL,
            emptying: None,
        }))
    }

    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Sends and confirms. Ready, with the cause, once the channel is of no more use.
    pub fn work(&mut self, waiting: &mut VecDeque<Job>, cx: &mut Context<'_>) -> Poll<Failure> {
        loop {
            if let Some(trial) = &mut self.trial
                && let Poll::Ready(outcome) = trial.survived.poll_unpin(cx)
            {
                if let Err(cause) = outcome {
                    return Poll::Ready(cause);
                }
                self.link.lanes.proven_size.fetch_max(trial.size, Ordering::Relaxed);
                self.proven_keys.insert(std::mem::take(&mut trial.key), (), 1024);
                (self.proven, self.trial) = (true, None);
            }
            self.in_flight.judge_in_order(|sent| sent.poll(cx), judge(&mut self.was_refused));
            if let Some(cause) = self.in_flight.items().next().and_then(|sent| sent.loss()) {
                return Poll::Ready(cause.clone());
            }
            self.emptying.take_if(|emptying| matches!(emptying, Emptying::ToGoAlone));
            match waiting.front() {
                Some(job) if self.is_unfit_for(job) => {
                    self.emptying.get_or_insert(Emptying::ToGoAlone);
                }
                Some(_) => self.consider_renewal(),
                None => {}
            }
            match (self.is_busy(), self.emptying.is_some()) {
                (false, _) if !self.lease.is_open() => return Poll::Ready(self.link.unreachable()),
                (false, true) => {
                    return Poll::Ready(Failure::unknown("the channel was replaced"));
                }
                (_, false) if self.send(waiting) => {}
                _ => return self.lost.poll_unpin(cx),
            }
        }
    }

    fn is_unfit_for(&self, job: &Job) -> bool {
        !self.alone && job.endangers_connection()
    }

    fn consider_renewal(&mut self) {
        let now = Instant::now();
        match self.emptying {
            None if self.was_refused && now >= self.renewable_at => {
                self.emptying = Some(Emptying::ToRenew { until: now + LATE })
            }
            Some(Emptying::ToRenew { until }) if now >= until => {
                (self.emptying, self.renewable_at) = (None, now + RENEWAL_INTERVAL)
            }
            _ => {}
        }
    }

    /// Whether anything left `waiting`.
    fn send(&mut self, waiting: &mut VecDeque<Job>) -> bool {
        let (before, now, lanes) = (waiting.len(), Instant::now(), &self.link.lanes);
        let sure_size = lanes.proven_size.load(Ordering::Relaxed).max(SURE_SIZE);
        let doubts_keys = lanes.key_refused_at.lock().is_some_and(|at| now < at + KEY_DOUBT);
        let frame_max = self.lease.connection().amqp.configuration().frame_max() as usize;
        while self.trial.is_none()
            && self.lease.channel.status().connected()
            && let Some(job) = waiting.front()
        {
            let (size, key) = (job.as_ref().body.len(), &job.as_ref().routing_key);
            let on_trial = !self.proven
                || size > sure_size
                || (doubts_keys && self.proven_keys.get(key).is_none());
            if (on_trial && !self.has_only_old(now, BYSTANDER_GRACE))
                || self.in_flight.has_lookalike(job.as_ref())
                || self.is_unfit_for(job)
            {
                break;
            }
            let key = on_trial.then(|| key.clone());
            let Some(mut job) = waiting.pop_front() else { break };
            if let Err(failure) = self.check(&job, frame_max) {
                job.answer(Err(failure));
            } else if let Some(sent) = Sent::new(&self.lease, job, now) {
                self.in_flight.push(sent);
                self.trial = key.map(|key| Trial {
                    survived: self.lease.clone().round_trip(0).boxed(),
                    size,
                    key,
                });
            }
        }
        waiting.len() < before
    }

    fn has_only_old(&self, now: Instant, age: Duration) -> bool {
        self.in_flight.newest().is_none_or(|sent| now >= sent.job.since + age)
    }

    /// What would close the channel or the connection, and takes the connection to tell.
    fn check(&self, job: &Job, frame_max: usize) -> Result<()> {
        let message = job.as_ref();
        if job.sending.fence.as_ref().is_some_and(Fence::is_raised) {
            return Err(Failure::unavailable("an earlier message has to be sent first"));
        }
        let limit = frame_max.saturating_sub(PROPERTIES_ROOM);
        if message.header_bytes > limit && frame_max > 0 {
            return Err(Failure::too_large(
                "message.headers",
                message.header_bytes,
                limit,
                "the broker's frame_max",
            ));
        }
        message.check_user(&self.lease.connection().user)
    }

    fn judge_all(&mut self) {
        let mut cx = Context::from_waker(Waker::noop());
        self.in_flight.judge_all(|sent| sent.poll(&mut cx), judge(&mut self.was_refused));
    }

    /// Answers what an alarm holds up. Fails once a confirm is so late that the channel has to go.
    pub fn tick(&mut self, now: Instant) -> Result<()> {
        self.blocked_since = self.link.state().blocked().then(|| self.blocked_since.unwrap_or(now));
        let is_late =
            self.in_flight.items().next().is_some_and(|sent| now >= sent.job.since + LATE);
        if !is_late && self.blocked_since.is_none() {
            return Ok(());
        }
        self.judge_all();

        if let Some(since) = self.blocked_since {
            for Sent { job, .. } in self.in_flight.items() {
                job.since = now;
                // Whoever set a fence would only send it again.
                if now >= since + ALARM_GRACE
                    && job.sending.fence.is_none()
                    && job.verdict.is_some()
                {
                    job.answer(Err(Failure::unknown(
                        "sent, but not confirmed: the broker has a memory or disk alarm",
                    )));
                }
            }
        } else if matches!(self.emptying, Some(Emptying::ToGoAlone))
            && self.has_only_old(now, UNSENT_WAIT)
        {
            return Err(Failure::unknown("the channel was replaced"));
        } else if let Ok(profile) = self.link.profile() {
            let limit = profile.settings.confirm_timeout;
            if self.in_flight.items().any(|sent| now >= sent.job.since + limit) {
                self.emptying = Some(Emptying::ConfirmOverdue);
                if self.has_only_old(now, BYSTANDER_GRACE.min(limit)) {
                    return Err(Failure::unknown(format!(
                        "the broker left a publish unconfirmed for {limit:?}"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Answers everything in flight. Returns the most precise cause, and if the broker refused the
    /// exchange itself, when that publish was sent.
    pub fn abandon(mut self, cause: Failure) -> (Failure, Option<Instant>) {
        self.judge_all();
        let mut unconfirmed = self.in_flight.abandon();
        let precise = unconfirmed.iter().filter_map(Sent::loss).find(|loss| !loss.is_transient());
        let mut cause = precise.cloned().unwrap_or(cause);
        let suspects = if self.trial.is_some() { 1 } else { unconfirmed.len() };
        if cause.message.ends_with("INTERNAL_ERROR")
            && unconfirmed.iter().rev().take(suspects).any(|sent| sent.job.endangers_connection())
        {
            cause = Failure::denied("the broker refused write access to topic with that key");
        }
        let about_key = cause.message.contains("access to topic");
        if about_key {
            *self.link.lanes.key_refused_at.lock() = Some(Instant::now());
        }

        let culprit_is_known =
            !cause.is_transient() && (self.trial.is_some() || unconfirmed.len() == 1);
        let mut culprit = unconfirmed.pop_if(|_| culprit_is_known);
        culprit.iter_mut().for_each(|sent| sent.job.answer(Err(cause.clone())));
        // Those before the culprit may have been routed, and nothing says which it was.
        let unknown = Failure::unknown(format!("sent, but not confirmed: {cause}"));
        unconfirmed.iter_mut().for_each(|sent| sent.job.answer(Err(unknown.clone())));

        let about_exchange =
            matches!(cause.reason, Reason::NotFound | Reason::AccessDenied) && !about_key;
        (cause, culprit.filter(|_| about_exchange).map(|sent| sent.job.since))
    }
}

fn judge(was_refused: &mut bool) -> impl FnMut(Sent, Fate) {
    let now = Instant::now();
    move |sent, fate| {
        *was_refused |= fate == Fate::Refused;
        sent.answer(fate, now);
    }
}
