//! One lane's task: the publishes that wait, and the channels that it opens for them.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::{Instant, sleep},
};

use super::{Job, MAX_LANES, MAX_LONE_LANES, UNSENT_WAIT, channel::Channel};
use crate::{
    broker::Link,
    model::{Failure, Result},
    pb::Reason,
};

const TICK: Duration = Duration::from_millis(50);
const IDLE_LIFETIME: Duration = Duration::from_secs(20);

enum State {
    Closed,
    Opening(BoxFuture<'static, Result<Box<Channel>>>),
    Open(Box<Channel>),
}

struct Lane {
    link: Arc<Link>,
    state: State,
    waiting: VecDeque<Job>,
    lone: Option<OwnedSemaphorePermit>,
}

pub(super) async fn run(link: Arc<Link>, exchange: String, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let mut lane = Lane { link, state: State::Closed, waiting: VecDeque::new(), lone: None };
    let (mut timer, mut idle) = (pin!(sleep(TICK)), false);
    loop {
        tokio::select! {
            biased;
            () = &mut timer => {
                lane.tick();
                let was_idle = std::mem::replace(&mut idle, lane.is_idle());
                if idle && lane.leave(&exchange, &jobs, was_idle) {
                    return;
                }
                timer.as_mut().reset(Instant::now() + if idle { IDLE_LIFETIME } else { TICK });
            }
            Some(job) = jobs.recv() => {
                // Callers that are ready to run get to share the write.
                tokio::task::yield_now().await;
                lane.waiting.push_back(job);
                lane.waiting.extend(std::iter::from_fn(|| jobs.try_recv().ok()));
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
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && !matches!(&self.state, State::Open(channel) if channel.is_busy())
    }

    /// Takes an idle lane out of the map, if it is not worth keeping.
    fn leave(&self, exchange: &str, jobs: &mpsc::UnboundedReceiver<Job>, long_idle: bool) -> bool {
        let mut lanes = self.link.lanes.by_exchange.lock();
        let worth_keeping =
            !long_idle && matches!(self.state, State::Open(_)) && lanes.len() <= MAX_LANES / 2;
        // Jobs are queued under this lock, so none can be left behind.
        !worth_keeping && jobs.is_empty() && lanes.remove(exchange).is_some()
    }

    /// Does all that can be done now. Ready where the state has changed.
    fn advance(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.link.state().blocked() {
            self.refuse_waiting(&self.link.alarm(), |_| true);
        }
        match &mut self.state {
            State::Closed if self.waiting.is_empty() => return Poll::Pending,
            State::Closed => {
                self.go_alone_if_needed();
                let opening = Channel::open(self.link.clone(), self.lone.is_some());
                self.state = State::Opening(opening.boxed());
            }
            State::Opening(opening) => match ready!(opening.poll_unpin(cx)) {
                Ok(channel) => self.state = State::Open(channel),
                Err(failure) => {
                    self.state = State::Closed;
                    self.refuse_waiting(&failure, |_| true);
                }
            },
            State::Open(channel) => {
                let cause = ready!(channel.work(&mut self.waiting, cx));
                self.give_up_channel(cause);
            }
        }
        Poll::Ready(())
    }

    fn go_alone_if_needed(&mut self) {
        if self.lone.is_some() || !self.waiting.iter().any(Job::endangers_connection) {
            return;
        }
        if let Ok(place) = self.link.lanes.lone.0.clone().try_acquire_owned() {
            self.lone = Some(place);
            return;
        }
        let failure = Failure::limit(format!(
            "{MAX_LONE_LANES} other exchanges have long routing keys that are not ASCII under way"
        ));
        self.refuse_waiting(&failure, Job::endangers_connection);
    }

    fn give_up_channel(&mut self, cause: Failure) {
        let State::Open(channel) = std::mem::replace(&mut self.state, State::Closed) else {
            return;
        };
        let (cause, refused_exchange_at) = channel.abandon(cause);
        if let Some(asked_at) = refused_exchange_at {
            self.refuse_waiting(&cause, |job| job.since <= asked_at);
        } else if cause.reason == Reason::BrokerUnavailable {
            // Their sender may have topology to declare again first.
            self.refuse_waiting(&cause, |job| job.sending.fence.is_some());
        }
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
            let connected = matches!(self.state, State::Open(_));
            self.refuse_waiting(&self.link.unreachable(), |job| {
                job.sending.deadline.is_some_and(|deadline| now >= deadline)
                    || (!connected && now >= job.since + UNSENT_WAIT)
            });
        }
        if let State::Open(channel) = &mut self.state
            && let Err(cause) = channel.tick(now)
        {
            self.give_up_channel(cause);
        }
    }
}
