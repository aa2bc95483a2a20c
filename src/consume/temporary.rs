//! The queue behind an exchange source.
//!
//! When full it drops its oldest, since refusing would fail the exchange's publishers for one slow
//! reader. What it drops is dead-lettered to a second, tiny queue, so that the reader can be told.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{exchange_watch, options::Origin, plan::Plan, stream::SourceHandle};
use crate::{
    broker::{Arrival, Message, Owner, Settlement, SubscriptionSpec},
    model::{
        Failure, Quoted, Result,
        fields::{self, Fields},
        json, names,
        topology::{self, Queue},
    },
    pb::Reason,
};

/// Drops are reported at most this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Enough that expired messages, which come here too, hardly push out the evidence.
const DROPS_KEPT: u32 = 1024;
/// Room for the largest message that RabbitMQ takes by default.
const DROPS_BYTES: usize = 128 << 20;
const DELETE_WAIT: Duration = Duration::from_secs(2);

pub(super) struct TemporaryQueue {
    plan: Arc<Plan>,
    handle: Arc<SourceHandle>,
    /// From before the first declaration until the deletion.
    may_exist: AtomicBool,
    bound: AtomicBool,
    has_marker: AtomicBool,
    may_have_missed: AtomicBool,
    watchers: parking_lot::Mutex<Vec<AbortOnDropHandle<()>>>,
}

fn drops_queue(queue: &str) -> String {
    queue.replacen("source", "dropped", 1)
}

impl TemporaryQueue {
    pub fn new_name() -> String {
        format!("{}source.{}", names::INTERNAL_PREFIX, names::random_id())
    }

    pub fn new(plan: Arc<Plan>, handle: Arc<SourceHandle>) -> Self {
        let (may_exist, bound, has_marker, may_have_missed, watchers) = Default::default();
        Self { plan, handle, may_exist, bound, has_marker, may_have_missed, watchers }
    }

    /// Durable, because RabbitMQ 4.3 has no other kind that outlives its connection.
    pub async fn declare(&self) -> Result<()> {
        let Plan { target, options, queue, context, .. } = &*self.plan;
        let Origin::Exchange { name: exchange, has_default_key, .. } = &options.origin else {
            return Ok(());
        };
        let (declarer, limits, drops) = (self.plan.declarer(), &context.limits, drops_queue(queue));
        if self.bound.load(Ordering::Relaxed) {
            match declarer.get_queue(queue).await {
                Err(failure) if failure.reason == Reason::NotFound => {
                    self.may_have_missed.store(true, Ordering::Relaxed)
                }
                // Its own node is down, while the others go on taking publishes.
                Err(failure)
                    if failure.reason == Reason::BrokerUnavailable
                        && target.vhost.connector.state().connected() =>
                {
                    self.may_have_missed.store(true, Ordering::Relaxed);
                    return Err(failure);
                }
                found => _ = found?,
            }
            if self.has_marker.load(Ordering::Relaxed)
                && exchange_watch::is_marker_gone(exchange, &declarer).await
            {
                self.may_have_missed.store(true, Ordering::Relaxed);
            }
        } else if *has_default_key
            && declarer.get_exchange(exchange).await.is_ok()
            && declarer.is_direct_exchange(exchange).await == Ok(true)
        {
            return Err(Failure::invalid(format!(
                "exchange.routing_keys is empty, and {} is a direct exchange, which has no key that \
     matches every message; name the keys",
                Quoted(exchange)
            )));
        }

        let bounded = |name: &str, messages: u32, bytes: usize, more: Fields| {
            let mut arguments = fields::table([
                (topology::QUEUE_TYPE, fields::text("classic")),
                (
                    topology::EXPIRES,
                    fields::integer(limits.temporary_queue_expiry.as_millis() as i64),
                ),
                (topology::MAX_LENGTH, fields::integer(messages.into())),
                (topology::MAX_LENGTH_BYTES, fields::integer(bytes as i64)),
            ]);
            arguments.extend(more);
            Queue::durable(name, arguments)
        };
        let reporting_drops = fields::table([
            (topology::DEAD_LETTER_EXCHANGE, fields::text("")),
            (topology::DEAD_LETTER_KEY, fields::text(&drops)),
        ]);
        self.may_exist.store(true, Ordering::Relaxed);
        declarer
            .declare_queue(
                &bounded(
                    &drops,
                    DROPS_KEPT,
                    limits.temporary_queue_bytes.0.max(DROPS_BYTES),
                    Fields::new(),
                ),
                false,
            )
            .await?;
        declarer
            .declare_queue(
                &bounded(
                    queue,
                    limits.temporary_queue_messages,
                    limits.temporary_queue_bytes.0,
                    reporting_drops,
                ),
                false,
            )
            .await?;
        let has_marker = exchange_watch::place_marker(exchange, &declarer).await;
        exchange_watch::bind(&self.plan, &declarer).await?;
        self.bound.store(true, Ordering::Relaxed);
        self.has_marker.store(has_marker, Ordering::Relaxed);
        let watch = exchange_watch::watch(self.plan.clone(), self.handle.clone(), has_marker);
        let watchers = [tokio::spawn(report_drops(self.plan.clone())), tokio::spawn(watch)];
        *self.watchers.lock() = watchers.map(AbortOnDropHandle::new).into();
        Ok(())
    }

    /// Since this was last asked.
    pub fn may_have_missed(&self) -> bool {
        self.may_have_missed.swap(false, Ordering::Relaxed)
    }

    pub async fn delete(self) {
        let _ = tokio::time::timeout(DELETE_WAIT, self.start_deleting()).await;
    }

    /// If the broker is away, the queues expire instead.
    fn start_deleting(&self) -> tokio::task::JoinHandle<()> {
        let exists = self.may_exist.swap(false, Ordering::Relaxed);
        let (declarer, queue) = (self.plan.declarer(), self.plan.queue.clone());
        tokio::spawn(async move {
            if exists && declarer.delete_queue(&queue, true).await.is_ok() {
                let _ = declarer.delete_queue(&drops_queue(&queue), true).await;
            }
        })
    }
}

impl Drop for TemporaryQueue {
    fn drop(&mut self) {
        if *self.may_exist.get_mut() && tokio::runtime::Handle::try_current().is_ok() {
            self.start_deleting();
        }
    }
}

async fn report_drops(plan: Arc<Plan>) {
    let owner = Owner::Identity(plan.stream.call.owner().clone());
    let spec = SubscriptionSpec::plain(drops_queue(&plan.queue), 1);
    loop {
        if let Ok(mut subscription) =
            plan.target.vhost.subscriber.subscribe(&owner, spec.clone()).await
        {
            while let Arrival::Delivery(dropped) = subscription.next().await {
                if was_pushed_out(&dropped.message) {
                    // One notice stands for all that were dropped before it.
                    let _ = plan.declarer().purge_queue(&spec.queue).await;
                    let failure = Failure::limit(
                        "the source's queue was full, and dropped its oldest \
                         (limits.temporary_queue_messages and _bytes)",
                    );
                    plan.report_missed(failure);
                    sleep(REPORT_INTERVAL).await;
                }
                subscription.settle(Settlement::Ack(dropped.tag));
            }
        }
        sleep(REPORT_INTERVAL).await;
    }
}

/// The end of a message's own time to live is no loss. Any other death here is the limit.
fn was_pushed_out(message: &Message) -> bool {
    message
        .header("x-death")
        .is_none_or(|deaths| json::from_field(&deaths)[0]["reason"] != "expired")
}
