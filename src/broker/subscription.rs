//! One consumer on a channel of its own.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
};
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicNackOptions, BasicRejectOptions};

use super::{
    Link, Message, STREAM_OFFSET, error,
    link::detached,
    pool::{Lease, Role},
    values::{self, short},
};
use crate::model::{
    Failure, Result,
    fields::{self, Fields},
};
use crate::pb::Reason;

const TAG: &str = "rabbitgate";
/// A channel holds back a quorum queue's settlements once 32 of its commands are unapplied, and
/// loses them if it closes then. Fewer than this are always passed on at once.
const SETTLEMENTS_PASSED_ON: usize = 24;
/// A stream can hold a message that the broker fails to write out, which drops the connection of
/// each reader in turn. For this long after such a fault, each has a connection to itself.
const QUARANTINE: Duration = Duration::from_secs(600);
const CLOSE_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct SubscriptionSpec {
    pub queue: String,
    pub prefetch: u16,
    pub exclusive: bool,
    pub arguments: Fields,
}

impl SubscriptionSpec {
    pub fn plain(queue: impl Into<String>, prefetch: u16) -> Self {
        Self { queue: queue.into(), prefetch, exclusive: false, arguments: Fields::new() }
    }
}

pub struct Incoming {
    pub tag: u64,
    pub redelivered: bool,
    pub message: Message,
}

pub enum Arrival {
    Delivery(Box<Incoming>),
    /// By the broker, unless [`Subscription::cancel`] asked for it.
    Cancelled,
    Lost(Failure),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Settlement {
    Ack(u64),
    /// This tag, and every unsettled one below it.
    AckThrough(u64),
    Requeue(u64),
    Reject(u64),
}

pub struct Subscription {
    /// Taken only on the way to being closed.
    open: Option<Open>,
    lease: Arc<Lease>,
    prefetch: u16,
    lost: Shared<BoxFuture<'static, Failure>>,
}

struct Open {
    lease: Arc<Lease>,
    consumer: lapin::Consumer,
    queue: String,
    /// Set once we have cancelled: the settlements sent since, and whether any must not be lost.
    since_cancel: Option<(usize, bool)>,
    ended: bool,
}

impl Link {
    /// Takes note of why a subscription was lost.
    pub fn note_loss(&self, cause: &Failure) {
        if cause.message.contains("INTERNAL_ERROR") {
            *self.crashed_at.lock() = Some(tokio::time::Instant::now());
        }
    }

    /// One attempt, safe to abandon.
    pub async fn subscribe(self: &Arc<Self>, spec: SubscriptionSpec) -> Result<Subscription> {
        let after_crash = self.crashed_at.lock().is_some_and(|at| at.elapsed() < QUARANTINE);
        let role = if after_crash && spec.arguments.contains_key(STREAM_OFFSET) {
            Role::Suspect
        } else {
            Role::Consume
        };
        let lease = Arc::new(self.lease(role).await?);
        detached(async move {
            let SubscriptionSpec { queue, prefetch, exclusive, arguments } = spec;
            lease.clone().round_trip(prefetch).await?;
            let options = BasicConsumeOptions { exclusive, ..Default::default() };
            let consume = lease.channel.basic_consume(
                short(&queue),
                short(TAG),
                options,
                values::to_table(arguments),
            );
            let consumer = lease.call(consume).await?;
            let connection = lease.connection().clone();
            let open =
                Open { lease: lease.clone(), consumer, queue, since_cancel: None, ended: false };
            Ok(Subscription {
                open: Some(open),
                lease,
                prefetch,
                lost: async move { connection.lost().await }.boxed().shared(),
            })
        })
        .await
    }
}

impl Subscription {
    /// The user that this connection logged in as.
    pub fn user(&self) -> &str {
        &self.lease.connection().user
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Arrival {
        let Some(open) = self.open.as_mut().filter(|open| !open.ended) else {
            // Without a consumer, nothing reports that the broker has closed the channel.
            while self.lease.is_open() {
                let _ = tokio::time::timeout(Duration::from_secs(1), self.lost.clone()).await;
            }
            return Arrival::Lost(match self.lease.connection().is_open() {
                true => Failure::new(
                    Reason::ConsumerCancelled,
                    "the broker closed the channel, as after its consumer timeout",
                ),
                false => self.lost.clone().await,
            });
        };
        let item = tokio::select! {
            biased;
            item = open.consumer.next() => item,
            cause = async { self.lost.clone().await } => return Arrival::Lost(cause),
        };
        match item {
            Some(Ok(delivery)) => Arrival::Delivery(Box::new(Incoming {
                tag: delivery.delivery_tag,
                redelivered: delivery.redelivered,
                message: Message::from(delivery),
            })),
            Some(Err(error)) => Arrival::Lost(error::explain(&error)),
            None if !self.lease.is_open() => {
                Arrival::Lost(Failure::unavailable("the broker closed the connection"))
            }
            None => {
                open.ended = true;
                Arrival::Cancelled
            }
        }
    }

    /// Queues the frame. [`Self::round_trip`] shows that it arrived.
    pub fn settle(&mut self, settlement: Settlement) {
        let channel = &self.lease.channel;
        // Each of these queues its frame at its first poll.
        let _ = match settlement {
            Settlement::Ack(tag) => {
                channel.basic_ack(tag, BasicAckOptions { multiple: false }).now_or_never()
            }
            Settlement::AckThrough(tag) => {
                channel.basic_ack(tag, BasicAckOptions { multiple: true }).now_or_never()
            }
            // From RabbitMQ 4.3 a nack does not count against the delivery limit, and a reject
            // does.
            Settlement::Requeue(tag) => channel
                .basic_nack(tag, BasicNackOptions { multiple: false, requeue: true })
                .now_or_never(),
            Settlement::Reject(tag) => {
                channel.basic_reject(tag, BasicRejectOptions { requeue: false }).now_or_never()
            }
        };
        if let Some((count, matters)) =
            self.open.as_mut().and_then(|open| open.since_cancel.as_mut())
        {
            *count += 1;
            *matters |= !matches!(settlement, Settlement::Requeue(_));
        }
    }

    pub fn round_trip(&self) -> BoxFuture<'static, Result<()>> {
        self.lease.clone().round_trip(self.prefetch).boxed()
    }

    /// Stops deliveries. Those on their way still arrive, and then [`Arrival::Cancelled`].
    pub fn cancel(&mut self) {
        let Some(open) = self.open.as_mut().filter(|open| open.since_cancel.is_none()) else {
            return;
        };
        open.since_cancel = Some((0, false));
        let lease = self.lease.clone();
        let mut cancel = async move {
            lease.call(lease.channel.basic_cancel(short(TAG), Default::default())).await
        }
        .boxed();
        if (&mut cancel).now_or_never().is_none() {
            tokio::spawn(cancel);
        }
    }

    /// Closes the channel, which requeues what is unsettled, without losing any settlement.
    pub async fn close(mut self) {
        if let Some(open) = self.open.take() {
            let _ = tokio::time::timeout(CLOSE_WAIT, tokio::spawn(open.close())).await;
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let (Some(open), Ok(runtime)) = (self.open.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(open.close());
        }
    }
}

impl Open {
    async fn close(self) {
        let Self { lease, consumer, queue, since_cancel, .. } = self;
        let channel = &lease.channel;
        // A cancel is the one call that waits for a quorum queue to take the settlements before it.
        let mut throwaway = None;
        match since_cancel {
            None => _ = lease.call(channel.basic_cancel(short(TAG), Default::default())).await,
            Some((count, true)) if count > SETTLEMENTS_PASSED_ON => {
                let (tag, last_in_line) = (
                    short("rabbitgate-flush"),
                    fields::table([("x-priority", fields::integer(i32::MIN.into()))]),
                );
                let _ = lease.clone().round_trip(1).await;
                let consume = channel.basic_consume(
                    short(queue),
                    tag.clone(),
                    Default::default(),
                    values::to_table(last_in_line),
                );
                throwaway = lease.call(consume).await.ok();
                let _ = lease.call(channel.basic_cancel(tag, Default::default())).await;
            }
            Some(_) => {}
        }
        let _ = lease.call(channel.close(200, short("OK"))).await;
        // Dropped any earlier, lapin would cancel them behind the close.
        drop((consumer, throwaway));
    }
}
