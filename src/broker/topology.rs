//! Declaring, inspecting and deleting, each call on a connection that it may lose.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use lapin::{
    Channel, ExchangeKind,
    options::{
        ExchangeDeclareOptions, ExchangeDeleteOptions, QueueDeclareOptions, QueueDeleteOptions,
    },
};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use super::{
    Link, UNSENT_WAIT,
    link::detached,
    pool::{Lease, Role},
    shares::Shares,
    values::{short, to_table},
};
use crate::{
    model::{
        Failure, Quoted, Result, fields,
        topology::{Binding, DELIVERY_LIMIT, Exchange, NO_DELIVERY_LIMIT, QUEUE_TYPE, Queue},
    },
    pb::{QueueStats, Reason, binding::Destination},
};

pub const STREAM_OFFSET: &str = "x-stream-offset";
const CONNECTIONS: usize = 8;
/// Each refusal leaves a line in the broker's log, so it is not asked for at every declaration.
const DEFAULT_TYPE_MEMORY: Duration = Duration::from_secs(60);
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct TopologyChannels {
    turns: Arc<Semaphore>,
    shares: Shares<{ CONNECTIONS - 2 }>,
    idle: Mutex<Vec<Lease>>,
    /// When a queue of no stated type last refused a delivery limit.
    defaults_to_classic: Mutex<Option<Instant>>,
}

impl Default for TopologyChannels {
    fn default() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(CONNECTIONS)),
            shares: Shares::default(),
            idle: Mutex::default(),
            defaults_to_classic: Mutex::default(),
        }
    }
}

impl TopologyChannels {
    /// Also bounds lapin's record of what each channel has declared.
    pub fn forget_idle(&self) {
        self.idle.lock().clear();
    }
}

fn stats(queue: lapin::Queue) -> QueueStats {
    QueueStats { ready_messages: queue.message_count().into(), consumers: queue.consumer_count() }
}

impl Link {
    /// Held during a caller's topology call, so that a crowd of them queues behind its own kind.
    /// In an outage each fails after its own wait, and not one after the other.
    pub async fn topology_place(&self, owner: &str) -> Option<OwnedSemaphorePermit> {
        let mut states = self.states();
        tokio::select! {
            biased;
            place = self.topology.shares.place_for(owner) => place,
            _ = states.wait_for(|state| !state.connected()) => None,
        }
    }

    async fn on_channel<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl for<'a> FnOnce(&'a Channel) -> BoxFuture<'a, lapin::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let acquire = || async {
            let turn = self.topology.turns.clone().acquire_owned().await;
            let idle = std::iter::from_fn(|| self.topology.idle.lock().pop()).find(Lease::is_open);
            match idle {
                Some(lease) => Ok((turn, lease)),
                None => Ok((turn, self.lease(Role::Topology).await?)),
            }
        };
        let (turn, lease) = self.patiently(Instant::now() + UNSENT_WAIT, acquire).await?;
        let link = self.clone();
        detached(async move {
            let outcome = timeout(CALL_TIMEOUT, lease.call(call(&lease.channel)))
                .await
                .unwrap_or_else(|_| {
                    lease.connection().cut();
                    Err(Failure::unavailable(format!(
                        "the broker did not answer within {CALL_TIMEOUT:?}"
                    )))
                });
            let connected = lease.connection().is_open();
            if outcome.is_ok() {
                link.topology.idle.lock().push(lease);
            } else {
                drop(lease);
            }
            drop(turn);
            outcome.map_err(|failure| match failure.reason {
                Reason::BrokerUnavailable if !connected => {
                    Failure::unknown(format!("sent, but not answered: {failure}"))
                }
                _ => failure,
            })
        })
        .await
    }

    pub async fn get_queue(self: &Arc<Self>, name: &str) -> Result<QueueStats> {
        let (name, passive) =
            (short(name), QueueDeclareOptions { passive: true, ..Default::default() });
        self.on_channel(move |channel| {
            channel.queue_declare(name, passive, Default::default()).boxed()
        })
        .await
        .map(stats)
    }

    pub async fn declare_queue(
        self: &Arc<Self>,
        queue: &Queue,
        if_missing: bool,
    ) -> Result<QueueStats> {
        if if_missing {
            match self.get_queue(&queue.name).await {
                Err(failure) if failure.reason == Reason::NotFound => {}
                found => return found,
            }
        }
        let untyped = !queue.arguments.contains_key(QUEUE_TYPE);
        let known_classic = self
            .topology
            .defaults_to_classic
            .lock()
            .is_some_and(|at| at.elapsed() < DEFAULT_TYPE_MEMORY);
        let lift = queue.lift_delivery_limit && !(untyped && known_classic);
        let mut outcome = self.declare_queue_as(queue, lift).await;
        // Either it exists without the limit, or the virtual host's default type has no such thing.
        if let Err(failure) = &outcome
            && lift
            && failure.message.contains(DELIVERY_LIMIT)
        {
            if untyped && failure.reason == Reason::InvalidRequest {
                *self.topology.defaults_to_classic.lock() = Some(Instant::now());
            }
            outcome = self.declare_queue_as(queue, false).await;
        }
        match outcome {
            Err(failure) if if_missing && failure.reason == Reason::Conflict => {
                self.get_queue(&queue.name).await
            }
            outcome => outcome,
        }
    }

    async fn declare_queue_as(
        self: &Arc<Self>,
        queue: &Queue,
        without_delivery_limit: bool,
    ) -> Result<QueueStats> {
        let mut arguments = queue.arguments.clone();
        if without_delivery_limit {
            arguments.insert(DELIVERY_LIMIT.into(), fields::integer(NO_DELIVERY_LIMIT));
        }
        let options = QueueDeclareOptions {
            durable: queue.durable,
            auto_delete: queue.auto_delete,
            ..Default::default()
        };
        let name = short(&queue.name);
        self.on_channel(move |channel| {
            channel.queue_declare(name, options, to_table(arguments)).boxed()
        })
        .await
        .map(stats)
    }

    pub async fn purge_queue(self: &Arc<Self>, name: &str) -> Result<u64> {
        let name = short(name);
        self.on_channel(move |channel| channel.queue_purge(name, Default::default()).boxed())
            .await
            .map(u64::from)
    }

    pub async fn delete_queue(self: &Arc<Self>, name: &str, force: bool) -> Result<u64> {
        let needs_force = |kind: &str| {
            Failure::unsupported(format!(
                "queue {} is a {kind}, which cannot be checked safely for use; set force",
                Quoted(name)
            ))
        };
        // The broker would delete a stream whatever it holds.
        if !force {
            match self.is_stream(name).await {
                Ok(true) => return Err(needs_force("stream")),
                Err(failure) if failure.reason != Reason::NotFound => return Err(failure),
                _ => {}
            }
        }
        let (queue, options) = (
            short(name),
            QueueDeleteOptions { if_unused: !force, if_empty: !force, nowait: false },
        );
        match self.on_channel(move |channel| channel.queue_delete(queue, options).boxed()).await {
            Err(failure) if failure.reason == Reason::Unsupported => {
                Err(needs_force("quorum queue"))
            }
            Err(failure) if failure.reason == Reason::Conflict => {
                Err(failure.during("set force to delete it anyway"))
            }
            outcome => outcome.map(u64::from),
        }
    }

    /// AMQP cannot tell a queue's type, but only a stream accepts a consumer with an offset.
    pub async fn is_stream(self: &Arc<Self>, name: &str) -> Result<bool> {
        let (name, offset) =
            (short(name), to_table(fields::table([(STREAM_OFFSET, fields::text("next"))])));
        let consumed = self.on_channel(move |channel| {
            async move {
                channel.basic_qos(1, Default::default()).await?;
                let consumer =
                    channel.basic_consume(name, short(""), Default::default(), offset).await?;
                channel.close(200, short("OK")).await.map(|()| drop(consumer))
            }
            .boxed()
        });
        match consumed.await {
            Err(failure) if matches!(failure.reason, Reason::InvalidRequest | Reason::Conflict) => {
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    pub async fn declare_exchange(
        self: &Arc<Self>,
        exchange: &Exchange,
        if_missing: bool,
    ) -> Result<()> {
        let declare = |passive| {
            let Exchange { name, kind, durable, auto_delete, internal, arguments } =
                exchange.clone();
            let options =
                ExchangeDeclareOptions { passive, durable, auto_delete, internal, nowait: false };
            self.on_channel(move |channel| {
                channel
                    .exchange_declare(
                        short(name),
                        ExchangeKind::Custom(kind),
                        options,
                        to_table(arguments),
                    )
                    .boxed()
            })
        };
        if if_missing {
            match declare(true).await {
                Err(failure) if failure.reason == Reason::NotFound => {}
                found => return found,
            }
        }
        match declare(false).await {
            Err(failure) if if_missing && failure.reason == Reason::Conflict => Ok(()),
            outcome => outcome,
        }
    }

    pub async fn delete_exchange(self: &Arc<Self>, name: &str, force: bool) -> Result<()> {
        let (name, options) =
            (short(name), ExchangeDeleteOptions { if_unused: !force, nowait: false });
        match self.on_channel(move |channel| channel.exchange_delete(name, options).boxed()).await {
            Err(failure) if failure.reason == Reason::Conflict => {
                Err(failure.during("set force to delete it anyway"))
            }
            outcome => outcome,
        }
    }

    /// Makes the binding exist, or not.
    pub async fn set_binding(self: &Arc<Self>, binding: Binding, bound: bool) -> Result<()> {
        let (from, key, arguments) =
            (short(binding.exchange), short(binding.routing_key), to_table(binding.arguments));
        self.on_channel(move |channel| match (binding.destination, bound) {
            (Destination::Queue(to), true) => {
                channel.queue_bind(short(to), from, key, Default::default(), arguments).boxed()
            }
            (Destination::Queue(to), false) => {
                channel.queue_unbind(short(to), from, key, arguments).boxed()
            }
            (Destination::DestinationExchange(to), true) => {
                channel.exchange_bind(short(to), from, key, Default::default(), arguments).boxed()
            }
            (Destination::DestinationExchange(to), false) => {
                channel.exchange_unbind(short(to), from, key, Default::default(), arguments).boxed()
            }
        })
        .await
    }
}
