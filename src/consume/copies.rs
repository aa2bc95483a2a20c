//! The copies that stand in for a delivery: one that comes back later, or one in the dead-letter queue.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use prost::Message as _;
use tokio::time::sleep;

use super::{
    delivery::{NOTE_HEADER, note_of},
    plan::Plan,
    settlement::Ending,
    spill::Held,
};
use crate::{
    broker::Message,
    model::{
        Failure, Result,
        fields::{self, Fields},
        topology::Queue,
    },
    pb::{Reason, internal::RetryNote},
    publish::{
        VhostPublisher,
        wait_queues::{RETRY_EXCHANGE, RETRY_HEADER},
    },
    telemetry::{LogLine, METRICS},
};

const WORKER_WAS_LOST: &str = "its worker was lost, or its deadline passed, on its last attempt";
const PAUSE: Duration = Duration::from_secs(1);
pub const DELIVERY_COUNT: &str = "x-delivery-count";
/// The first two would route the copy to other queues; the broker sets the others afresh.
const NOT_COPIED: [&str; 4] = ["CC", "BCC", DELIVERY_COUNT, "x-acquired-count"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A client's RETRY, with its own delay if it gave one.
    Retry(Option<Duration>),
    /// Its workers were lost on every attempt.
    SetAside,
    /// The broker's delivery limit is near, and a copy's count starts again.
    Refresh,
    /// A client requeues it at the broker's delivery limit. Only a policy that the gateway cannot see
    /// decides whether the broker then drops it, so a copy is set aside as well.
    KeepAtLimit,
}

pub struct CopyOrder<M> {
    pub tag: u64,
    pub purpose: Purpose,
    pub message: M,
    pub attempt: u32,
    /// Since the broker delivered it.
    pub held_for: Duration,
    /// The broker would drop the job if it went back once more.
    pub is_at_delivery_limit: bool,
}

impl Purpose {
    /// How the delivery ends for its client, once the copy is confirmed.
    pub fn ending(self) -> Ending {
        match self {
            Self::Retry(_) => Ending::Retried,
            Self::KeepAtLimit => Ending::Requeued,
            Self::SetAside | Self::Refresh => Ending::Lost,
        }
    }
}

/// The count starts again in another queue, such as the dead-letter queue.
pub fn attempt_of(message: &Message, queue: &str, user: &str) -> u32 {
    note_of(message, user).filter(|note| note.queue == queue).map_or(1, |note| note.attempt.max(1))
}

/// `Ok` once the copy is confirmed, and the original may be settled.
pub async fn publish(plan: Arc<Plan>, order: CopyOrder<Held>) -> Result<()> {
    // A client's own Nack can fail and leave the job with it. The gateway has to keep trying.
    let must_succeed =
        order.is_at_delivery_limit && matches!(order.purpose, Purpose::Refresh | Purpose::SetAside);
    loop {
        match attempt(&plan, &order).await {
            Err(_) if must_succeed => sleep(PAUSE).await,
            outcome => return outcome,
        }
    }
}

async fn attempt(plan: &Plan, order: &CopyOrder<Held>) -> Result<()> {
    let (asked_at, policy, connector) =
        (SystemTime::now(), &plan.options.retry, &plan.target.vhost.connector);
    if connector.state().blocked() {
        if order.purpose == Purpose::SetAside {
            report(plan, None, WORKER_WAS_LOST, &Err(connector.alarm()));
        }
        return Err(connector.alarm());
    }
    let _memory = plan.stream.call.quota.in_flight.take(order.message.size()).await;
    let (message, user) = (order.message.load().await?.into_owned(), connector.user()?);
    let copier = Copier {
        publisher: VhostPublisher::new(plan.target.vhost.clone(), plan.stream.call.owner()),
        plan,
        user: &user,
    };

    let (delay, next_attempt) = match order.purpose {
        Purpose::Retry(delay) if order.attempt < policy.max_attempts => {
            (delay.unwrap_or_else(|| policy.delay_after(order.attempt)), order.attempt + 1)
        }
        Purpose::Refresh if plan.target.profile.settings.delays => (Duration::ZERO, order.attempt),
        Purpose::Retry(_) => return copier.set_aside(message, "its last attempt failed").await,
        Purpose::SetAside => return copier.set_aside(message, WORKER_WAS_LOST).await,
        Purpose::Refresh | Purpose::KeepAtLimit => {
            return copier.set_aside(message, "it reached the broker's delivery limit").await;
        }
    };
    // Its time to live goes on running while it is held and while it waits.
    let message = match message.expiration().map(|left| left.saturating_sub(order.held_for + delay))
    {
        Some(Duration::ZERO) => {
            return copier.set_aside(message, "it expires before its next attempt").await;
        }
        Some(left) => message.with_expiration(left),
        None => message,
    };
    let to_queue = fields::table([(RETRY_HEADER, fields::text(&plan.queue))]);
    let (copy, routing_key) = copier.noted(message, next_attempt, to_queue);
    let copy = copy.to(RETRY_EXCHANGE, routing_key, true);
    plan.context.wait_queues.hold(&copier.publisher, &copy, (asked_at + delay).into()).await
}

/// Counts and logs an attempt to set a job aside.
fn report(plan: &Plan, message_id: Option<&str>, why: &str, outcome: &Result<()>) {
    (if outcome.is_ok() { &METRICS.set_aside } else { &METRICS.set_aside_failures }).inc();
    let Some(LogLine { skipped }) = plan.copies_logged.next_line() else { return };
    let (identity, queue) = (&**plan.stream.call.owner(), &plan.queue);
    match outcome {
        Ok(()) => tracing::warn!(identity, queue, message_id, why, skipped, "set a job aside"),
        Err(cause) => tracing::error!(
            identity, queue, message_id, why, %cause, skipped,
            "cannot set a job aside, so it stays queued"
        ),
    }
}

struct Copier<'a> {
    plan: &'a Plan,
    publisher: VhostPublisher,
    user: &'a str,
}

impl Copier<'_> {
    /// The message as the gateway's own, with a note of what that hides, and its first routing key.
    fn noted(&self, message: Message, attempt: u32, mut headers: Fields) -> (Message, String) {
        let earlier = note_of(&message, self.user).unwrap_or_else(|| RetryNote {
            exchange: message.exchange.clone(),
            routing_key: message.routing_key.clone(),
            user_id: message.user_id().map(String::from),
            cc: message.header("CC"),
            raw_fields: message.raw_fields.clone(),
            ..RetryNote::default()
        });
        let note = RetryNote { queue: self.plan.queue.clone(), attempt, ..earlier };
        headers.insert(NOTE_HEADER.into(), fields::bytes(note.encode_to_vec()));
        (message.signed(self.user, &NOT_COPIED, headers), note.routing_key)
    }

    async fn set_aside(&self, message: Message, why: &str) -> Result<()> {
        let message_id = message.message_id().map(String::from);
        let outcome = self.send_to_dead_letter_queue(message).await;
        report(self.plan, message_id.as_deref(), why, &outcome);
        outcome
    }

    async fn send_to_dead_letter_queue(&self, message: Message) -> Result<()> {
        let (copy, _) = self.noted(message, 1, Fields::new());
        let copy = copy.kept_for_good().to("", self.plan.dead_letter_queue()?, true);
        match self.publisher.send(copy.clone()).await {
            Err(Failure { reason: Reason::Unroutable, .. }) => {}
            outcome => return outcome,
        }
        self.publisher
            .declarer()
            .declare_queue(&Queue::quorum(&copy.routing_key, Fields::new()), true)
            .await?;
        self.publisher.send(copy).await
    }
}
