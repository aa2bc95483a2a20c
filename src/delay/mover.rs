//! One virtual host's mover.
//!
//! It also consumes each wait queue, one message at a time. A policy's `expires` deletes a queue with
//! its messages unless it has a consumer, and the broker tells a consumer when its queue is deleted.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{parked, retry_route, turns::Turns};
use crate::{
    broker::{
        Arrival, Incoming, Message, Owner, Settlement, Subscription, SubscriptionSpec, Vhost,
    },
    model::{Failure, Result, json, time},
    pb::Reason,
    publish::{
        VhostPublisher, WaitQueues,
        wait_queues::{self, DUE, OVERDUE, Opened, PRECISION},
    },
    quota::{Budget, Permit},
    telemetry::LogLimit,
};

/// What the broker shows as the owner of its connections.
pub const OWNER: &str = "delays";
/// Some hosted brokers allow a channel no more than 1,000 in all.
const PREFETCH: u16 = 850;
const OVERDUE_PREFETCH: u16 = 128;
/// A target that leaves its copy unconfirmed is tried again this much later.
const STUCK_DELAY: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(1);
/// How long the head of a wait queue is kept, well inside any consumer timeout.
const LONGEST_HOLD: Duration = Duration::from_secs(20);

pub struct Mover {
    vhost: Arc<Vhost>,
    wait_queues: Arc<WaitQueues>,
    memory: Budget,
    stopping: CancellationToken,
    turns: Turns,
    parkings_logged: LogLimit,
}

impl Mover {
    pub fn new(
        vhost: Arc<Vhost>,
        wait_queues: Arc<WaitQueues>,
        memory: Budget,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            vhost,
            wait_queues,
            memory,
            stopping,
            turns: Turns::default(),
            parkings_logged: LogLimit::default(),
        }
    }

    pub async fn run(self) {
        let connector = &self.vhost.connector;
        while let Some(subscribed) = self.stopping.run_until_cancelled(self.subscribe()).await {
            match subscribed {
                Ok(subscription) => self.move_due(subscription).await,
                Err(failure) if failure.is_transient() => {}
                Err(failure)
                    if failure.reason == Reason::NotFound && connector.profile().is_ok() => {}
                Err(failure) => {
                    tracing::warn!(broker = connector.key.broker, cause = %failure, "cannot consume {DUE}");
                    return self.wait_queues.forget(&self.vhost);
                }
            }
            self.wait_queues.forget(&self.vhost);
            self.stopping.run_until_cancelled(connector.pause()).await;
        }
    }

    async fn subscribe(&self) -> Result<Subscription> {
        self.wait_queues.declare(&self.vhost, &OWNER.into()).await?;
        let (owner, spec) = (Owner::Alone(OWNER.into()), SubscriptionSpec::plain(DUE, PREFETCH));
        let mut subscription = self.vhost.subscriber.subscribe(&owner, spec).await?;
        subscription.add_queue(OVERDUE.into(), OVERDUE_PREFETCH).await?;
        for queue in wait_queues::wait_queue_names() {
            subscription.add_queue(queue, 1).await?;
        }
        Ok(subscription)
    }

    async fn move_due(&self, mut subscription: Subscription) {
        let ending = self.stopping.child_token();
        let mut moves = FuturesUnordered::new();
        // While this waits for memory, nothing more is taken, and so the connection is not read.
        let mut admitting = None;
        while !ending.is_cancelled() || !moves.is_empty() {
            tokio::select! {
                biased;
                Some(settlement) = moves.next() => subscription.settle(settlement),
                () = ending.cancelled(), if !ending.is_cancelled() => {}
                Some((incoming, permit)) = OptionFuture::from(admitting.as_mut()) => {
                    admitting = None;
                    moves.push(self.settlement_of(incoming, permit, &ending));
                }
                arrival = subscription.next(), if admitting.is_none() && !ending.is_cancelled() => {
                    match arrival {
                        Arrival::Delivery(incoming) => admitting = Some(Box::pin(self.admit(incoming))),
                        Arrival::Cancelled => ending.cancel(),
                        Arrival::Lost(_) => break,
                    }
                }
            }
        }
        subscription.close().await;
    }

    /// The head of a wait queue is kept for long, so it must not take what due messages need.
    async fn admit(&self, incoming: Box<Incoming>) -> (Box<Incoming>, Permit) {
        let size =
            if is_head_of_wait_queue(&incoming.message) { 0 } else { incoming.message.size() };
        (incoming, self.memory.take(size).await)
    }

    async fn settlement_of(
        &self,
        incoming: Box<Incoming>,
        _permit: Permit,
        ending: &CancellationToken,
    ) -> Settlement {
        let Incoming { tag, message, .. } = *incoming;
        // It is kept until it has moved, because each return counts against a policy's delivery limit.
        while let Err(failure) = self.move_one(&message, ending).await {
            tracing::debug!(cause = %failure, "a due message has to wait");
            if ending.run_until_cancelled(sleep(PAUSE)).await.is_none() {
                return Settlement::Requeue(tag);
            }
        }
        Settlement::Ack(tag)
    }

    /// `Ok` once a copy is confirmed, wherever that is.
    async fn move_one(&self, envelope: &Message, ending: &CancellationToken) -> Result<()> {
        let user = self.vhost.connector.user()?;
        let opened = wait_queues::open(envelope, &user);
        let owner =
            opened.as_ref().map(|opened| opened.owner.as_str()).filter(|owner| !owner.is_empty());
        let publisher = VhostPublisher::new(self.vhost.clone(), &owner.unwrap_or(OWNER).into());

        let refusal = match &opened {
            None => Failure::denied("it was not sent by the gateway's user"),
            Some(Opened { message, due, .. }) => {
                if let Some(due) = *due {
                    let hold = self.hold_time(envelope, time::until(due));
                    if !hold.is_zero() {
                        ending
                            .run_until_cancelled(sleep(hold))
                            .await
                            .ok_or_else(Failure::shutting_down)?;
                    }
                    if !time::until(due).is_zero() {
                        return self.wait_again(&publisher, message, due).await;
                    }
                }
                match self.turns.run(message, retry_route::deliver(&publisher, message)).await {
                    Some(Err(failure)) if !failure.is_transient() => failure,
                    Some(Err(Failure { reason: Reason::OutcomeUnknown, .. })) | None => {
                        let later = (SystemTime::now() + STUCK_DELAY).into();
                        return self.wait_again(&publisher, message, later).await;
                    }
                    Some(outcome) => return outcome,
                }
            }
        };
        parked::park(&publisher, envelope, opened.as_ref(), &refusal, &self.parkings_logged).await
    }

    /// How long to keep a message here before it is sent on, or sent to wait again.
    fn hold_time(&self, envelope: &Message, remaining: Duration) -> Duration {
        // Timers and the calendar clock differ a little, and a moment too soon would cost a wait.
        let until_due =
            if remaining.is_zero() { remaining } else { remaining + Duration::from_millis(1) };
        if remaining <= PRECISION || is_head_of_wait_queue(envelope) {
            return until_due.min(LONGEST_HOLD);
        }
        let deaths =
            envelope.header("x-death").map(|deaths| json::from_field(&deaths)).unwrap_or_default();
        if deaths
            .as_array()
            .is_some_and(|deaths| deaths.iter().any(|death| death["reason"] == "maxlen"))
        {
            // Sent straight back, it would only push another out.
            self.wait_queues.note_overflow(&self.vhost);
            return until_due.min(PAUSE);
        }
        Duration::ZERO
    }

    async fn wait_again(
        &self,
        publisher: &VhostPublisher,
        message: &Message,
        due: prost_types::Timestamp,
    ) -> Result<()> {
        let outcome =
            publisher.send(self.wait_queues.envelope_again(publisher, message, due).await?).await;
        if outcome.as_ref().is_err_and(|failure| failure.reason == Reason::Unroutable) {
            self.wait_queues.forget(&self.vhost);
        }
        outcome
    }
}

/// Dead-lettering gives every other message the name of a due queue as its key.
fn is_head_of_wait_queue(envelope: &Message) -> bool {
    envelope.routing_key != DUE && envelope.routing_key != OVERDUE
}
