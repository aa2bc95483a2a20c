//! One consumer on a channel of its own.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream::{self, BoxStream, SelectAll},
};
use lapin::{
    message::Delivery,
    options::{
        BasicAckOptions, BasicConsumeOptions, BasicNackOptions, BasicQosOptions, BasicRejectOptions,
    },
};
use tokio::time::{Instant, timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    broker::{
        Message,
        connection::{Connector, Lease, Owner, Pool, Role, Seat, detached},
        error,
        wire::values::{self, short},
    },
    model::{
        Failure, Fault, Result,
        fields::{self, Fields},
    },
    pb::Reason,
};

const TAG: &str = "rabbitgate";
pub const PRIORITY: &str = "x-priority";
/// A channel holds back a quorum queue's settlements once 32 of its commands are unapplied, and
/// loses them if it closes then. Fewer than this are always passed on at once.
const SETTLEMENTS_PASSED_ON: usize = 24;
const CLOSE_WAIT: Duration = Duration::from_secs(30);
/// Between two `basic.get` on an empty queue: this part of the wait so far, within these bounds.
const POLL_SHARE: u32 = 10;
const POLL_PAUSES: std::ops::Range<Duration> = Duration::from_millis(5)..Duration::from_millis(200);

#[derive(Clone)]
pub struct SubscriptionSpec {
    pub queue: String,
    pub prefetch: u16,
    pub exclusive: bool,
    pub arguments: Fields,
    /// Takes up to `prefetch` messages with `basic.get`. That makes no consumer, whose end would
    /// delete an auto-delete queue.
    pub by_get: bool,
}

impl SubscriptionSpec {
    pub fn plain(queue: impl Into<String>, prefetch: u16) -> Self {
        Self {
            queue: queue.into(),
            prefetch,
            exclusive: false,
            arguments: Fields::new(),
            by_get: false,
        }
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

pub struct Subscriber {
    pub(in crate::broker) pool: Pool,
}

pub struct Subscription {
    /// Taken only on the way to being closed.
    open: Option<Open>,
    lease: Arc<Lease>,
    user: String,
    prefetch: u16,
    is_paused: bool,
    lost: Shared<BoxFuture<'static, Failure>>,
}

/// Gives `None` once, when it is cancelled, and then stays pending.
type Deliveries = BoxStream<'static, Option<lapin::Result<Delivery>>>;

struct Open {
    lease: Arc<Lease>,
    _seat: Seat,
    deliveries: SelectAll<Deliveries>,
    queue: String,
    by_get: bool,
    cancelled: CancellationToken,
    ended: bool,
    /// Acks and rejects since the last call that waited for the queue to take them.
    unflushed: usize,
}

impl Subscriber {
    pub(in crate::broker) fn new(connector: Arc<Connector>) -> Self {
        Self { pool: Pool::new(connector, Role::Consume) }
    }

    /// One attempt, safe to abandon.
    pub async fn subscribe(&self, owner: &Owner, spec: SubscriptionSpec) -> Result<Subscription> {
        let (seat, lease) = self.pool.lease(owner).await?;
        let (lease, cancelled) = (Arc::new(lease), CancellationToken::new());
        detached(async move {
            let connection = lease.connection.clone();
            connection.inbound.add_channel(lease.channel.id());
            let deliveries = match spec.by_get {
                true => by_get(lease.clone(), &spec, cancelled.clone()),
                false => consume(&lease, TAG, &spec).await.map_err(as_bystander)?,
            };
            let open = Open {
                lease: lease.clone(),
                _seat: seat,
                deliveries: stream::select_all([deliveries]),
                queue: spec.queue,
                by_get: spec.by_get,
                cancelled,
                ended: false,
                unflushed: 0,
            };
            Ok(Subscription {
                open: Some(open),
                lease,
                user: connection.user(),
                prefetch: spec.prefetch,
                is_paused: false,
                lost: async move { connection.lost().await }.boxed().shared(),
            })
        })
        .await
    }
}

async fn consume(lease: &Arc<Lease>, tag: &str, spec: &SubscriptionSpec) -> Result<Deliveries> {
    lease.clone().round_trip(spec.prefetch).await?;
    let options = BasicConsumeOptions { exclusive: spec.exclusive, ..Default::default() };
    let arguments = values::to_table(spec.arguments.clone());
    let consumer =
        lease.call(lease.channel.basic_consume(short(&spec.queue), short(tag), options, arguments));
    Ok(with_end_marked(consumer.await?))
}

fn by_get(lease: Arc<Lease>, spec: &SubscriptionSpec, cancelled: CancellationToken) -> Deliveries {
    let (queue, started_at) = (short(&spec.queue), Instant::now());
    let deliveries = stream::unfold(spec.prefetch, move |left| {
        let (lease, queue, cancelled) = (lease.clone(), queue.clone(), cancelled.clone());
        async move {
            while left > 0 && !cancelled.is_cancelled() {
                if let Some(got) =
                    lease.channel.basic_get(queue.clone(), Default::default()).await.transpose()
                {
                    return Some((got.map(|got| got.delivery), left - 1));
                }
                let pause =
                    (started_at.elapsed() / POLL_SHARE).clamp(POLL_PAUSES.start, POLL_PAUSES.end);
                let _ = timeout(pause, cancelled.cancelled()).await;
            }
            cancelled.cancelled().await;
            None
        }
    });
    with_end_marked(deliveries)
}

fn with_end_marked(
    deliveries: impl stream::Stream<Item = lapin::Result<Delivery>> + Send + 'static,
) -> Deliveries {
    deliveries.map(Some).chain(stream::iter([None])).chain(stream::pending()).boxed()
}

/// When another channel passes the broker's limit, this one only loses its connection.
fn as_bystander(failure: Failure) -> Failure {
    match failure.fault {
        Some(Fault::ChannelLimit(_)) => failure.with_reason(Reason::BrokerUnavailable),
        _ => failure,
    }
}

impl Subscription {
    /// The user that this connection logged in as.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// Consumes another queue on the same channel. The end of either counts as the end of both.
    pub async fn add_queue(&mut self, queue: String, prefetch: u16) -> Result<()> {
        let (lease, spec) = (self.lease.clone(), SubscriptionSpec::plain(queue, prefetch));
        let deliveries = detached(async move { consume(&lease, &spec.queue, &spec).await }).await?;
        if let Some(open) = &mut self.open {
            open.deliveries.push(deliveries);
        }
        Ok(())
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Arrival {
        let Some(open) = self.open.as_mut().filter(|open| !open.ended) else {
            // Without a consumer, nothing reports that the broker has closed the channel.
            while self.lease.is_open() {
                let _ = timeout(Duration::from_secs(1), self.lost.clone()).await;
            }
            let closed = "the broker closed the channel, as after its consumer timeout";
            return Arrival::Lost(match self.lease.connection.is_open() {
                true => Failure::new(Reason::ConsumerCancelled, closed),
                false => self.lost.clone().await,
            });
        };
        let item = tokio::select! {
            biased;
            item = open.deliveries.next() => item.flatten(),
            cause = async { self.lost.clone().await } => return Arrival::Lost(cause),
        };
        match item {
            Some(Ok(delivery)) => {
                self.lease.connection.inbound.taken(self.lease.channel.id());
                let (tag, redelivered) = (delivery.delivery_tag, delivery.redelivered);
                Arrival::Delivery(Box::new(Incoming { tag, redelivered, message: delivery.into() }))
            }
            Some(Err(error)) => Arrival::Lost(as_bystander(error::explain(&error))),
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
            // From RabbitMQ 4.3 a nack does not count against the delivery limit, and a reject does.
            Settlement::Requeue(tag) => channel
                .basic_nack(tag, BasicNackOptions { multiple: false, requeue: true })
                .now_or_never(),
            Settlement::Reject(tag) => {
                channel.basic_reject(tag, BasicRejectOptions { requeue: false }).now_or_never()
            }
        };
        // Closing the channel requeues too, so a requeue may be lost.
        if let Some(open) =
            self.open.as_mut().filter(|_| !matches!(settlement, Settlement::Requeue(_)))
        {
            open.unflushed += 1;
        }
    }

    pub fn round_trip(&self) -> BoxFuture<'static, Result<()>> {
        // A prefetch for each consumer would lift the limit on the whole channel again.
        let (lease, options) = (self.lease.clone(), BasicQosOptions { global: self.is_paused });
        let prefetch = if self.is_paused { 1 } else { self.prefetch };
        async move { lease.call(lease.channel.basic_qos(prefetch, options)).await.map_err(as_bystander) }.boxed()
    }

    /// From the next round trip on, a classic queue sends nothing while anything is unsettled. Unlike
    /// a cancel, this keeps a single active consumer's turn.
    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    /// Whether the gateway has cancelled it.
    pub fn was_cancelled(&self) -> bool {
        self.open.as_ref().is_none_or(|open| open.cancelled.is_cancelled())
    }

    /// Stops deliveries. Those on their way still arrive, and then [`Arrival::Cancelled`].
    pub fn cancel(&mut self) {
        let Some(open) = self.open.as_mut().filter(|open| !open.cancelled.is_cancelled()) else {
            return;
        };
        open.cancelled.cancel();
        if open.by_get {
            return;
        }
        open.unflushed = 0;
        let lease = self.lease.clone();
        let mut cancel = async move {
            lease.call(lease.channel.basic_cancel(short(TAG), Default::default())).await
        }
        .boxed();
        if (&mut cancel).now_or_never().is_none() {
            tokio::spawn(cancel);
        }
    }

    /// Closes the channel, which requeues what is unsettled in its order, without losing any ack.
    pub async fn close(mut self) {
        if let Some(open) = self.open.take() {
            let _ = timeout(CLOSE_WAIT, tokio::spawn(open.close())).await;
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
    /// It does not cancel first. That would pass a single active consumer's turn on, ahead of the
    /// messages that it still holds.
    async fn close(self) {
        let Self { lease, mut deliveries, queue, cancelled, .. } = self;
        let channel = &lease.channel;
        cancelled.cancel();
        lease.connection.inbound.remove_channel(channel.id());
        // Dropped before the close, lapin would cancel the consumers. Until then, what still comes is
        // thrown away, so that it takes no memory.
        let _discarding = AbortOnDropHandle::new(tokio::spawn(async move {
            while deliveries.next().await.is_some() {}
        }));

        // A cancel is the one call that waits for a quorum queue to take the settlements before it.
        let mut _throwaway = None;
        if self.unflushed > SETTLEMENTS_PASSED_ON && !self.by_get {
            let (tag, last_in_line) =
                ("rabbitgate-flush", fields::table([(PRIORITY, fields::integer(i32::MIN.into()))]));
            let spec =
                SubscriptionSpec { arguments: last_in_line, ..SubscriptionSpec::plain(queue, 1) };
            _throwaway = consume(&lease, tag, &spec).await.ok();
            let _ = lease.call(channel.basic_cancel(short(tag), Default::default())).await;
        }
        let _ = lease.call(channel.close(200, short("OK"))).await;
    }
}
