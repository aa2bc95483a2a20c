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

use super::{options::Origin, source::Plan};
use crate::{
    broker::{Arrival, Link, Message, Settlement, SubscriptionSpec},
    model::{
        Failure, Result,
        fields::{self, Fields},
        json, names,
        topology::{self, Binding, Queue},
    },
    pb::{Notice, NoticeKind, Reason, SourceKey},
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
    key: Option<SourceKey>,
    /// From before the first declaration until the deletion.
    may_exist: AtomicBool,
    bound: AtomicBool,
    made_again: AtomicBool,
    watcher: parking_lot::Mutex<Option<AbortOnDropHandle<()>>>,
}

fn drops_queue(queue: &str) -> String {
    queue.replacen("source", "dropped", 1)
}

impl TemporaryQueue {
    pub fn new_name() -> String {
        format!("{}source.{}", names::INTERNAL_PREFIX, names::random_id())
    }

    pub fn new(plan: Arc<Plan>, key: Option<SourceKey>) -> Self {
        Self {
            plan,
            key,
            may_exist: false.into(),
            bound: false.into(),
            made_again: false.into(),
            watcher: None.into(),
        }
    }

    /// Durable, because RabbitMQ 4.3 has no other kind that outlives its connection.
    pub async fn declare(&self) -> Result<()> {
        let Plan { place, options, queue, consumer, .. } = &*self.plan;
        let Origin::Exchange { name: exchange, routing_keys, arguments } = &options.origin else {
            return Ok(());
        };
        let (link, limits, drops) = (&place.link, &consumer.gateway.limits, drops_queue(queue));
        if self.bound.load(Ordering::Relaxed) {
            match link.get_queue(queue).await {
                Err(failure) if failure.reason == Reason::NotFound => {
                    self.made_again.store(true, Ordering::Relaxed)
                }
                // Its own node is down, while the others go on taking publishes.
                Err(failure)
                    if failure.reason == Reason::BrokerUnavailable && link.state().connected() =>
                {
                    self.made_again.store(true, Ordering::Relaxed);
                    return Err(failure);
                }
                found => _ = found?,
            }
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
        link.declare_queue(
            &bounded(
                &drops,
                DROPS_KEPT,
                limits.temporary_queue_bytes.0.max(DROPS_BYTES),
                Fields::new(),
            ),
            false,
        )
        .await?;
        link.declare_queue(
            &bounded(
                queue,
                limits.temporary_queue_messages,
                limits.temporary_queue_bytes.0,
                reporting_drops,
            ),
            false,
        )
        .await?;
        for key in routing_keys {
            link.set_binding(Binding::to_queue(exchange, queue, key, arguments.clone()), true)
                .await?;
        }
        self.bound.store(true, Ordering::Relaxed);
        *self.watcher.lock() = Some(AbortOnDropHandle::new(tokio::spawn(report_drops(
            self.plan.clone(),
            self.key.clone(),
        ))));
        Ok(())
    }

    /// Since this was last asked.
    pub fn was_made_again(&self) -> bool {
        self.made_again.swap(false, Ordering::Relaxed)
    }

    pub async fn delete(self) {
        let _ = tokio::time::timeout(DELETE_WAIT, self.start_deleting()).await;
    }

    /// If the broker is away, the queues expire instead.
    fn start_deleting(&self) -> tokio::task::JoinHandle<()> {
        let exists = self.may_exist.swap(false, Ordering::Relaxed);
        let (link, queue): (Arc<Link>, _) = (self.plan.place.link.clone(), self.plan.queue.clone());
        tokio::spawn(async move {
            if exists && link.delete_queue(&queue, true).await.is_ok() {
                let _ = link.delete_queue(&drops_queue(&queue), true).await;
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

async fn report_drops(plan: Arc<Plan>, source: Option<SourceKey>) {
    let spec = SubscriptionSpec::plain(drops_queue(&plan.queue), 1);
    loop {
        if let Ok(mut subscription) = plan.place.link.subscribe(spec.clone()).await {
            while let Arrival::Delivery(dropped) = subscription.next().await {
                if was_pushed_out(&dropped.message) {
                    // One notice stands for all that were dropped before it.
                    let _ = plan.place.link.purge_queue(&spec.queue).await;
                    let failure = Failure::limit(
                        "the source's queue was full, and dropped its oldest \
                         (limits.temporary_queue_messages and _bytes)",
                    );
                    let (kind, source, failure) =
                        (NoticeKind::Resumed.into(), source.clone(), Some(failure.into()));
                    plan.consumer.send_notice(Notice {
                        kind,
                        source,
                        failure,
                        messages_missed: true,
                        ..Notice::default()
                    });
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
