//! One lane: a confirm channel that never waits for one confirm before sending the next.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use lapin::{Confirmation, ErrorKind, options::BasicPublishOptions};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{
    Job, MAX_LANES, UNSENT_WAIT,
    in_flight::{Confirm, Fate, InFlight},
};
use crate::{
    broker::{
        Link, Message, errors,
        pool::{Lease, Role},
        values::short,
    },
    model::{Failure, Quoted, Result, Window},
    pb::Reason,
    telemetry::METRICS,
};

const TICK: Duration = Duration::from_millis(50);
const IDLE_LIFETIME: Duration = Duration::from_secs(20);
/// After an alarm, confirms for what the broker had already read get this long to arrive.
const ALARM_GRACE: Duration = Duration::from_millis(500);
/// A channel with an overdue confirm is given up once its other publishes are this old.
const BYSTANDER_GRACE: Duration = Duration::from_secs(1);
/// After the broker's topic permissions refuse a key, new keys go on trial for this long.
const KEY_DOUBT: Duration = Duration::from_secs(60);
/// No broker is set to refuse a body this small.
const SURE_SIZE: usize = 64 << 10;
/// The most that a header frame holds besides its headers: ten short strings and the numbers.
const PROPERTIES_ROOM: usize = 2700;

struct Sent {
    job: Job,
    confirm: Progress,
}

enum Progress {
    Awaited(BoxFuture<'static, lapin::Result<Confirmation>>),
    Arrived(Box<Confirmation>),
    Lost(Failure),
}

impl AsRef<Message> for Sent {
    fn as_ref(&self) -> &Message {
        self.job.as_ref()
    }
}

enum Channel {
    Closed,
    Opening(BoxFuture<'static, Result<Lease>>),
    Open(Open),
}

struct Open {
    lease: Arc<Lease>,
    /// Whether the exchange has taken a publish on this channel.
    proven: bool,
    proven_keys: Window<String, ()>,
    /// A publish that might close the channel goes alone, so that the error is known to be its own.
    trial: Option<Trial>,
    /// A confirm is overdue, so nothing more is sent here.
    retiring: bool,
    lost: BoxFuture<'static, Failure>,
}

struct Trial {
    survived: BoxFuture<'static, Result<()>>,
    size: usize,
    key: String,
}

struct Lane {
    link: Arc<Link>,
    channel: Channel,
    waiting: VecDeque<Job>,
    in_flight: InFlight<Sent>,
    blocked_since: Option<Instant>,
}

pub(super) async fn run(link: Arc<Link>, exchange: String, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let mut lane = Lane {
        link,
        channel: Channel::Closed,
        waiting: VecDeque::new(),
        in_flight: InFlight::default(),
        blocked_since: None,
    };
    let (mut arrivals, mut timer, mut idle) = (Vec::new(), pin!(sleep(TICK)), false);
    loop {
        tokio::select! {
                    biased;
                    () = &mut timer => {
                        lane.tick();
                        let was_idle = std::mem::replace(&mut idle, lane.waiting.is_empty() && lane.in_flight.is_empty());
                        if idle {
                            let mut lanes = lane.link.lanes.by_exchange.lock();
                            let unwanted = was_idle || !matches!(lane.channel, Channel::Open(_)) || lanes.len() > MAX_LANES / 2;
                            // Jobs are queued under this lock, so none can be left behind.
                            if unwanted && jobs.is_empty() {
                                lanes.remove(&exchange);
                                return;
                            }
                        }
                        timer.as_mut().reset(Instant::now() + if idle { IDLE_LIFETIME } else { TICK });
                    }
                    count = jobs.recv_many(&mut arrivals, 1024) => {
                        if count == 0 {
                            return;
                        }
                        // Callers that are ready to run get to share the write.
        tokio::task::yield_now().await;
        lane.waiting.extend(arrivals.drain(..).chain(std::iter::from_fn(|| jobs.try_recv().ok())));
                        if std::mem::take(&mut idle) {
                            timer.as_mut().reset(Instant::now() + TICK);
                        }
                        let _ = lane.advance(&mut Context::from_waker(Waker::noop()));
                    }
                    () = poll_fn(|cx| lane.advance(cx)) => {}
                }
    }
}

impl Lane {
    /// Does all that can be done now. Ready where the channel has changed, and is worth another look.
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.link.state().blocked() {
            let alarm = self.link.alarm();
            self.refuse_waiting(&alarm, |_| true);
        }
        match &mut self.channel {
            Channel::Closed if self.waiting.is_empty() => return Poll::Pending,
            Channel::Closed => self.channel = Channel::Opening(open(self.link.clone()).boxed()),
            Channel::Opening(opening) => match std::task::ready!(opening.poll_unpin(cx)) {
                Ok(lease) => {
                    let connection = lease.connection().clone();
                    let lost = async move { connection.lost().await }.boxed();
                    self.channel = Channel::Open(Open {
                        lease: lease.into(),
                        proven: false,
                        proven_keys: Window::default(),
                        trial: None,
                        retiring: false,
                        lost,
                    });
                }
                Err(failure) => {
                    self.channel = Channel::Closed;
                    self.refuse_waiting(&failure, |_| true);
                }
            },
            Channel::Open(_) => {
                let cause = std::task::ready!(self.work(cx));
                self.lose_channel(cause);
            }
        }
        Poll::Ready(())
    }

    /// Sends and confirms. Ready, with the cause, once the channel is gone.
    fn work(&mut self, cx: &mut Context<'_>) -> Poll<Failure> {
        let Self { link, channel: Channel::Open(open), waiting, in_flight, .. } = self else {
            return Poll::Pending;
        };
        loop {
            if let Some(trial) = &mut open.trial
                && let Poll::Ready(outcome) = trial.survived.poll_unpin(cx)
            {
                if let Err(cause) = outcome {
                    return Poll::Ready(cause);
                }
                link.lanes.proven_size.fetch_max(trial.size, Ordering::Relaxed);
                open.proven_keys.insert(std::mem::take(&mut trial.key), (), 1024);
                (open.proven, open.trial) = (true, None);
            }
            in_flight.judge_in_order(|sent| sent.poll(cx), judged(Instant::now()));
            if let Some(Sent { confirm: Progress::Lost(cause), .. }) = in_flight.items().next() {
                return Poll::Ready(cause.clone());
            }
            if in_flight.is_empty() && !open.lease.is_open() {
                return Poll::Ready(link.unreachable());
            }
            if !open.send(link, waiting, in_flight) {
                return open.lost.poll_unpin(cx);
            }
        }
    }

    fn lose_channel(&mut self, cause: Failure) {
        self.judge_all();
        let mut unconfirmed = self.in_flight.abandon();
        let precise = unconfirmed.iter().find_map(|sent| match &sent.confirm {
            Progress::Lost(failure) if !failure.is_transient() => Some(failure.clone()),
            _ => None,
        });
        let cause = precise.unwrap_or(cause);
        let about_key = cause.message.contains("access to topic");
        if about_key {
            *self.link.lanes.key_refused_at.lock() = Some(Instant::now());
        }
        let on_trial = matches!(&self.channel, Channel::Open(Open { trial: Some(_), .. }));
        if (on_trial || unconfirmed.len() == 1)
            && !cause.is_transient()
            && let Some(mut culprit) = unconfirmed.pop()
        {
            culprit.job.answer(Err(cause.clone()));
            if matches!(cause.reason, Reason::NotFound | Reason::AccessDenied) && !about_key {
                self.refuse_waiting(&cause, |job| job.since <= culprit.job.since);
            }
        }
        // Those before the culprit may have been routed, and nothing says which it was.
        let unknown = Failure::unknown(format!("sent, but not confirmed: {cause}"));
        unconfirmed.iter_mut().for_each(|sent| sent.job.answer(Err(unknown.clone())));
        if cause.reason == Reason::BrokerUnavailable {
            // Their sender may have topology to declare again first.
            self.refuse_waiting(&cause, |job| job.sending.fence.is_some());
        }
        self.channel = Channel::Closed;
    }

    fn judge_all(&mut self) {
        let mut cx = Context::from_waker(Waker::noop());
        self.in_flight.judge_all(|sent| sent.poll(&mut cx), judged(Instant::now()));
    }

    fn refuse_waiting(&mut self, failure: &Failure, refused: impl Fn(&Job) -> bool) {
        self.waiting.retain_mut(|job| {
            if refused(job) {
                job.answer(Err(failure.clone()));
            }
            job.verdict.is_some()
        });
    }

    fn tick(&mut self) {
        let now = Instant::now();
        if !self.waiting.is_empty() {
            let connected = matches!(self.channel, Channel::Open(_));
            self.refuse_waiting(&self.link.unreachable(), |job| {
                job.sending.deadline.is_some_and(|deadline| now >= deadline)
                    || (!connected && now >= job.since + UNSENT_WAIT)
            });
        }
        self.blocked_since = self.link.state().blocked().then(|| self.blocked_since.unwrap_or(now));
        let Some(oldest) = self.in_flight.items().next().map(|sent| sent.job.since) else { return };
        if now < oldest + 4 * TICK && self.blocked_since.is_none() {
            return;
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
        } else if let (Channel::Open(open), Ok(profile)) = (&mut self.channel, self.link.profile())
        {
            let limit = profile.settings.confirm_timeout;
            open.retiring |= self.in_flight.items().any(|sent| now >= sent.job.since + limit);
            if open.retiring
                && self
                    .in_flight
                    .items()
                    .all(|sent| now >= sent.job.since + BYSTANDER_GRACE.min(limit))
            {
                self.lose_channel(Failure::unknown(format!(
                    "the broker left a publish unconfirmed for {limit:?}"
                )));
            }
        }
    }
}

async fn open(link: Arc<Link>) -> Result<Lease> {
    link.patiently(Instant::now() + 2 * UNSENT_WAIT, || async {
        let lease = link.lease(Role::Publish).await?;
        lease.call(lease.channel.confirm_select(Default::default())).await?;
        Ok(lease)
    })
    .await
}

impl Open {
    /// Whether anything was sent.
    fn send(
        &mut self,
        link: &Link,
        waiting: &mut VecDeque<Job>,
        in_flight: &mut InFlight<Sent>,
    ) -> bool {
        if waiting.is_empty() || (self.retiring && !in_flight.is_empty()) {
            return false;
        }
        self.retiring = false;
        let (before, now) = (waiting.len(), Instant::now());
        let sure_size = link.lanes.proven_size.load(Ordering::Relaxed).max(SURE_SIZE);
        let doubts_keys = link.lanes.key_refused_at.lock().is_some_and(|at| now < at + KEY_DOUBT);
        let frame_max = self.lease.connection().amqp.configuration().frame_max() as usize;
        while let Some(job) = waiting
            .front()
            .filter(|_| self.trial.is_none() && self.lease.channel.status().connected())
        {
            let size = job.as_ref().body.len();
            let key = &job.as_ref().routing_key;
            let on_trial = !self.proven
                || size > sure_size
                || (doubts_keys && self.proven_keys.get(key).is_none());
            // One that is stuck for good must not hold the lane, so only recent ones are waited for.
            let alone =
                || in_flight.newest().is_none_or(|sent| now >= sent.job.since + BYSTANDER_GRACE);
            if (on_trial && !alone()) || in_flight.has_lookalike(job.as_ref()) {
                break;
            }
            let key = on_trial.then(|| key.clone());
            let Some(mut job) = waiting.pop_front() else { break };
            match self.check(&job, frame_max).and_then(|()| self.publish(&job)) {
                Err(failure) => job.answer(Err(failure)),
                Ok(confirm) => {
                    job.since = now;
                    in_flight.push(Sent { job, confirm });
                    self.trial = key.map(|key| Trial {
                        survived: self.lease.clone().round_trip(0).boxed(),
                        size,
                        key,
                    });
                }
            }
        }
        waiting.len() < before
    }

    /// What would close the channel or the connection, and depends on the connection to tell.
    fn check(&self, job: &Job, frame_max: usize) -> Result<()> {
        let (message, user) = (job.as_ref(), &self.lease.connection().user);
        if job.sending.fence.as_ref().is_some_and(super::Fence::is_raised) {
            return Err(Failure::unavailable("an earlier message has to be sent first"));
        }
        if message.header_bytes + PROPERTIES_ROOM > frame_max && frame_max > 0 {
            let limit = frame_max.saturating_sub(PROPERTIES_ROOM);
            return Err(Failure::too_large(
                "message.headers",
                message.header_bytes,
                limit,
                "the broker's frame_max",
            ));
        }
        message.check_user(user)
    }

    fn publish(&self, job: &Job) -> Result<Progress> {
        let (lease, outgoing) = (self.lease.clone(), job.outgoing.clone());
        let mut confirm = async move {
            let Message { exchange, routing_key, mandatory, body, properties, .. } =
                &outgoing.message;
            let options = BasicPublishOptions { mandatory: *mandatory, immediate: false };
            lease
                .channel
                .basic_publish(
                    short(exchange),
                    short(routing_key),
                    options,
                    body,
                    properties.clone(),
                )
                .await?
                .await
        }
        .boxed();
        // The first poll takes the tag and queues the frames, which is what keeps the order.
        match (&mut confirm).now_or_never() {
            None => Ok(Progress::Awaited(confirm)),
            Some(Ok(confirmation)) => Ok(Progress::Arrived(confirmation.into())),
            Some(Err(error)) if matches!(error.kind(), ErrorKind::SerialisationError(_)) => {
                Err(Failure::invalid(format!("the message cannot be written as AMQP: {error}")))
            }
            Some(Err(error)) => Ok(Progress::Lost(errors::explain(&error))),
        }
    }
}

impl Sent {
    fn poll(&mut self, cx: &mut Context<'_>) -> Option<Confirm> {
        let confirmation = match &mut self.confirm {
            Progress::Lost(_) => return None,
            Progress::Arrived(confirmation) => {
                std::mem::replace(&mut **confirmation, Confirmation::NotRequested)
            }
            Progress::Awaited(confirm) => match confirm.poll_unpin(cx) {
                Poll::Pending => return None,
                Poll::Ready(Ok(confirmation)) => confirmation,
                Poll::Ready(Err(error)) => {
                    self.confirm = Progress::Lost(errors::explain(&error));
                    return None;
                }
            },
        };
        let acked = confirmation.is_ack();
        let some_return = confirmation.take_message().map(|returned| {
            let returned = returned.delivery;
            Message::received(
                returned.exchange,
                returned.routing_key,
                returned.properties,
                returned.data,
            )
        });
        Some(Confirm { acked, some_return })
    }
}

fn judged(now: Instant) -> impl Fn(Sent, Fate) {
    move |Sent { mut job, .. }, fate| {
        METRICS.confirm_seconds.observe((now - job.since).as_secs_f64());
        let (exchange, key) = (Quoted(&job.as_ref().exchange), Quoted(&job.as_ref().routing_key));
        let verdict = match fate {
            Fate::Routed => Ok(()),
            Fate::Returned if exchange.0.is_empty() => {
                Err(Failure::new(Reason::Unroutable, format!("there is no queue {key}")))
            }
            Fate::Returned => Err(Failure::new(
                Reason::Unroutable,
                format!(
                    "no queue is bound to exchange {exchange} for routing key {key}; bind one, or set allow_unroutable"
                ),
            )),
            Fate::Refused => Err(Failure::new(
                Reason::Rejected,
                format!(
                    "a queue refused the message for routing key {key}, as a full one does; others may have taken it"
                ),
            )),
        };
        job.answer(verdict);
    }
}
