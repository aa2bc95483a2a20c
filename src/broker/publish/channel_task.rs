//! The task that drives one [`Pipeline`], and opens the channels that it needs.

use std::{
    collections::HashMap,
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep},
};

use super::{
    confirm::PendingConfirm,
    pipeline::{CREDIT_SAFE_WINDOW, ChannelFacts, Pipeline, Progress},
    request::Request,
};
use crate::{
    broker::connection::{Connector, Lease, Owner, Pool, Seat, UNSENT_WAIT},
    model::{Failure, Fault, Result},
    pb::Reason,
    quota::{Budget, Permit},
    telemetry::{Counted, LogLimit, LogLine, METRICS},
};

const TICK: Duration = Duration::from_millis(50);
const IDLE_LIFETIME: Duration = Duration::from_secs(20);
/// A confirm this late is reported as a stall.
const STALL: Duration = Duration::from_secs(2);

/// What one identity's channel tasks on one virtual host have in common.
pub(super) struct ChannelSet {
    /// By exchange. A task takes itself out under this lock, so no request can be left behind.
    pub queues: Mutex<HashMap<String, mpsc::UnboundedSender<Request>>>,
    owner: Owner,
    connector: Arc<Connector>,
    pool: Arc<Pool>,
    channels: Budget,
    /// Tasks that wait for a channel, and the signal that asks an idle one to give its own up.
    waiting_for_channel: AtomicUsize,
    channel_wanted: Notify,
}

pub(super) struct ChannelTask {
    set: Arc<ChannelSet>,
    exchange: String,
    pipeline: Pipeline<PendingConfirm>,
    state: State,
    stall: Option<Counted>,
}

enum State {
    Closed,
    Opening(BoxFuture<'static, Result<Box<OpenChannel>>>),
    Open(Box<OpenChannel>),
}

struct OpenChannel {
    lease: Arc<Lease>,
    seat: Seat,
    lost: BoxFuture<'static, Failure>,
    /// Answered if the channel survives the publish that is on trial.
    trial: Option<BoxFuture<'static, Result<()>>>,
    has_sent: bool,
    _permit: Permit,
}

impl ChannelSet {
    pub fn new(owner: Owner, connector: Arc<Connector>, pool: Arc<Pool>, channels: Budget) -> Self {
        let (queues, waiting_for_channel, channel_wanted) = Default::default();
        Self { queues, owner, connector, pool, channels, waiting_for_channel, channel_wanted }
    }

    async fn open_channel(self: Arc<Self>) -> Result<Box<OpenChannel>> {
        let permit = match self.channels.take_now(1) {
            Ok(permit) => permit,
            Err(_) => {
                self.waiting_for_channel.fetch_add(1, Relaxed);
                self.channel_wanted.notify_one();
                let permit = self.channels.take(1).await;
                self.waiting_for_channel.fetch_sub(1, Relaxed);
                permit
            }
        };
        let attempt = || async {
            let (seat, lease) = self.pool.lease(&self.owner).await?;
            lease.call(lease.channel.confirm_select(Default::default())).await?;
            Ok((seat, lease))
        };
        let (seat, lease) =
            self.connector.patiently(Instant::now() + 2 * UNSENT_WAIT, attempt).await?;
        let connection = lease.connection.clone();
        let lost = async move { connection.lost().await }.boxed();
        Ok(OpenChannel {
            lease: lease.into(),
            seat,
            lost,
            trial: None,
            has_sent: false,
            _permit: permit,
        }
        .into())
    }
}

impl ChannelTask {
    pub fn new(set: Arc<ChannelSet>, exchange: String) -> Self {
        Self { set, exchange, pipeline: Pipeline::new(), state: State::Closed, stall: None }
    }

    pub async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>) {
        let (set, mut timer, mut idle) = (self.set.clone(), pin!(sleep(TICK)), false);
        loop {
            tokio::select! {
                biased;
                () = &mut timer => {
                    self.tick();
                    let was_idle = std::mem::replace(&mut idle, self.is_idle());
                    if idle && (was_idle || !self.is_worth_keeping()) && self.leave(&requests) {
                        return;
                    }
                    timer.as_mut().reset(Instant::now() + if idle { IDLE_LIFETIME } else { TICK });
                }
                Some(request) = requests.recv() => {
                    // Callers that are ready to run get to share the write.
                    tokio::task::yield_now().await;
                    self.pipeline.enqueue(request);
                    while let Ok(request) = requests.try_recv() {
                        self.pipeline.enqueue(request);
                    }
                    if std::mem::take(&mut idle) {
                        timer.as_mut().reset(Instant::now() + TICK);
                    }
                    let _ = self.advance(&mut Context::from_waker(Waker::noop()));
                }
                () = poll_fn(|cx| self.advance(cx)) => {}
                () = async { set.channel_wanted.notified().await }, if idle => if self.leave(&requests) {
                    return;
                },
            }
        }
    }

    /// A channel that is being opened is seen through, so that its waiting is counted right.
    fn is_idle(&self) -> bool {
        !self.pipeline.has_waiting()
            && self.pipeline.unconfirmed() == 0
            && !matches!(self.state, State::Opening(_))
    }

    fn is_worth_keeping(&self) -> bool {
        match self.state {
            State::Open(_) => self.set.waiting_for_channel.load(Relaxed) == 0,
            _ => self.pipeline.doubts_keys(Instant::now()),
        }
    }

    fn leave(&self, requests: &mpsc::UnboundedReceiver<Request>) -> bool {
        let mut queues = self.set.queues.lock();
        requests.is_empty() && queues.remove(&self.exchange).is_some()
    }

    /// Does all that can be done now. Ready where the state has changed.
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let connector = &self.set.connector;
        if connector.state().blocked() {
            self.pipeline.refuse_waiting(|| connector.alarm(), |_| true);
        }
        match &mut self.state {
            State::Closed if !self.pipeline.has_waiting() => return Poll::Pending,
            State::Closed => self.state = State::Opening(self.set.clone().open_channel().boxed()),
            State::Opening(opening) => match ready!(opening.poll_unpin(cx)) {
                Ok(channel) => {
                    let connection = &channel.lease.connection;
                    let facts = ChannelFacts {
                        user: connection.user(),
                        frame_max: connection.amqp.configuration().frame_max() as usize,
                        is_shared: channel.seat.is_shared(),
                    };
                    self.pipeline.opened(facts, Instant::now());
                    self.state = State::Open(channel);
                }
                Err(failure) => {
                    self.state = State::Closed;
                    self.pipeline.refuse_waiting(|| failure.clone(), |_| true);
                }
            },
            State::Open(channel) => {
                let Err(cause) = ready!(channel.work(&self.set, &mut self.pipeline, cx));
                self.close_channel(cause);
            }
        }
        Poll::Ready(())
    }

    fn close_channel(&mut self, cause: Failure) {
        self.state = State::Closed;
        // Another channel passed that limit, and this one only lost its connection.
        let is_bystander = matches!(cause.fault, Some(Fault::ChannelLimit(_)));
        let cause = if is_bystander { cause.with_reason(Reason::BrokerUnavailable) } else { cause };
        let mut cx = Context::from_waker(Waker::noop());
        self.pipeline.closed(cause, Instant::now(), |confirm| confirm.poll(&mut cx));
    }

    fn tick(&mut self) {
        let (now, connector) = (Instant::now(), &self.set.connector);
        let (state, profile) = (connector.state(), connector.profile());
        let confirm_timeout =
            profile.map_or(UNSENT_WAIT, |profile| profile.settings.confirm_timeout);
        // A broker that is there may still be slow to open a channel, or to make room on one.
        let has_broker = matches!(self.state, State::Open(_)) || state.connected();
        let longest_wait =
            if has_broker { 2 * confirm_timeout.max(UNSENT_WAIT) } else { UNSENT_WAIT };
        self.pipeline.refuse_waiting(
            || connector.unreachable(),
            |request| {
                now >= request
                    .sending
                    .deadline
                    .map_or(request.since + longest_wait, |by| by.min(request.since + longest_wait))
            },
        );

        let mut cx = Context::from_waker(Waker::noop());
        let ticked = self
            .pipeline
            .tick(now, state.blocked(), confirm_timeout, |confirm| confirm.poll(&mut cx));
        if let Err(cause) = ticked {
            // The broker may have stopped reading, so lapin would hold those messages for good.
            if let State::Open(channel) = &self.state
                && channel.seat.is_busy()
            {
                channel.lease.connection.cut();
            }
            self.close_channel(cause);
        }
        self.report_stall(now);
    }

    fn report_stall(&mut self, now: Instant) {
        if self.pipeline.unconfirmed_since().is_none_or(|since| now < since + STALL) {
            self.stall = None;
        } else if self.stall.is_none() {
            self.stall = Some(Counted::new(&METRICS.stalled_publish_channels, 1));
            let Some(LogLine { skipped }) =
                LogLimit::of(("stalled", self.set.owner.to_string())).next_line()
            else {
                return;
            };
            tracing::warn!(
                identity = %self.set.owner,
                broker = self.set.connector.key.broker,
                exchange = self.exchange,
                unconfirmed = self.pipeline.unconfirmed(),
                skipped,
                "publishing has stalled: a queue has not confirmed for {STALL:?}"
            );
        }
    }
}

impl OpenChannel {
    /// Sends and confirms. Ready, with the cause, once the channel is of no more use.
    fn work(
        &mut self,
        set: &ChannelSet,
        pipeline: &mut Pipeline<PendingConfirm>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<std::convert::Infallible>> {
        loop {
            if let Some(Poll::Ready(survived)) =
                self.trial.as_mut().map(|trial| trial.poll_unpin(cx))
            {
                self.trial = None;
                survived?;
                pipeline.trial_survived();
            }
            let now = Instant::now();
            pipeline.take_confirms(now, |confirm| confirm.poll(cx))?;
            self.seat.set_busy(pipeline.unconfirmed() > CREDIT_SAFE_WINDOW);

            let is_empty = pipeline.unconfirmed() == 0;
            if is_empty && !self.lease.is_open() {
                return Poll::Ready(Err(set.connector.unreachable()));
            }
            // With nothing in flight, moving cannot change the order.
            if is_empty
                && self.has_sent
                && pipeline.has_waiting()
                && set.pool.has_better_seat(&self.seat, &set.owner)
            {
                return Poll::Ready(Err(Failure::unknown("the channel was moved")));
            }
            let progress = match self.lease.channel.status().connected() {
                true => pipeline.send(now, |outgoing| PendingConfirm::send(&self.lease, outgoing)),
                false => Progress::None,
            };
            match progress {
                Progress::None => return self.lost.poll_unpin(cx).map(Err),
                Progress::Sent => {}
                Progress::SentOnTrial => {
                    self.trial = Some(self.lease.clone().round_trip(0).boxed())
                }
            }
            self.has_sent = true;
        }
    }
}
