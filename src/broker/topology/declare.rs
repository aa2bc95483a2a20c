//! Declaring, inspecting and deleting over AMQP.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use lapin::{
    Channel, ExchangeKind,
    options::{
        ExchangeDeclareOptions, ExchangeDeleteOptions, QueueDeclareOptions, QueueDeleteOptions,
    },
};

use super::TopologyChannels;
use crate::{
    broker::wire::values::{short, to_table},
    model::{
        Failure, Fault, Quoted, Result, fields,
        topology::{
            Binding, CONSUMER_TIMEOUT, DELIVERY_LIMIT, Exchange, NO_DELIVERY_LIMIT, Queue,
            STREAM_OFFSET,
        },
    },
    pb::{QueueStats, QueueType, Reason, binding::Destination},
    quota::Budget,
};

/// One identity's topology calls on one virtual host.
#[derive(Clone)]
pub struct Declarer {
    channels: Arc<TopologyChannels>,
    turns: Budget,
}

fn stats(queue: lapin::Queue) -> QueueStats {
    QueueStats { ready_messages: queue.message_count().into(), consumers: queue.consumer_count() }
}

impl Declarer {
    pub(in crate::broker) fn new(channels: Arc<TopologyChannels>, owner: &Arc<str>) -> Self {
        Self { turns: channels.turns.budget_of(owner), channels }
    }

    async fn on_channel<T: Send + 'static>(
        &self,
        call: impl for<'a> FnOnce(&'a Channel) -> BoxFuture<'a, lapin::Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.channels.call(&self.turns, call).await
    }

    pub async fn get_queue(&self, name: &str) -> Result<QueueStats> {
        let (name, passive) =
            (short(name), QueueDeclareOptions { passive: true, ..Default::default() });
        self.on_channel(move |channel| {
            channel.queue_declare(name, passive, Default::default()).boxed()
        })
        .await
        .map(stats)
    }

    pub async fn declare_queue(&self, queue: &Queue, if_missing: bool) -> Result<QueueStats> {
        if if_missing {
            match self.get_queue(&queue.name).await {
                Err(failure) if failure.reason == Reason::NotFound => {}
                found => return found,
            }
        }
        let mut outcome = self.declare_queue_as(queue, false).await;
        let differs_in_limit = |failure: &Failure| failure.fault == Some(Fault::DeliveryLimit);
        if queue.may_have_no_delivery_limit && outcome.as_ref().is_err_and(differs_in_limit) {
            outcome = self.declare_queue_as(queue, true).await;
        }
        if outcome.is_ok() {
            let millis = queue
                .arguments
                .get(CONSUMER_TIMEOUT)
                .and_then(|millis| millis.as_integer()?.try_into().ok());
            self.channels.known_queues.declared(&queue.name, millis.map(Duration::from_millis));
        }
        match outcome {
            Err(failure) if if_missing && failure.reason == Reason::Conflict => {
                self.get_queue(&queue.name).await
            }
            outcome => outcome,
        }
    }

    async fn declare_queue_as(
        &self,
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

    pub async fn purge_queue(&self, name: &str) -> Result<u64> {
        let name = short(name);
        self.on_channel(move |channel| channel.queue_purge(name, Default::default()).boxed())
            .await
            .map(u64::from)
    }

    pub async fn delete_queue(&self, name: &str, force: bool) -> Result<u64> {
        let needs_force = |kind: &str| {
            Failure::unsupported(format!(
                "queue {} is a {kind}, which cannot be checked safely for use; set force",
                Quoted(name)
            ))
        };
        self.forget_queue(name);
        // The broker would delete a stream whatever it holds.
        if !force {
            match self.ask_queue_type(name).await {
                Ok(QueueType::Stream) => return Err(needs_force("stream")),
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

    /// The `x-consumer-timeout` with which this replica last declared it.
    pub fn declared_consumer_timeout(&self, name: &str) -> Option<Duration> {
        self.channels.known_queues.declared_consumer_timeout(name)
    }

    /// For when the queue may have been deleted, and may come back as another kind.
    pub fn forget_queue(&self, name: &str) {
        self.channels.known_queues.forget(name);
    }

    pub async fn queue_type(&self, name: &str) -> Result<QueueType> {
        let known = &self.channels.known_queues;
        match known.kind(name) {
            Some(kind) => Ok(kind),
            None => self.ask_queue_type(name).await.inspect(|kind| known.learn_kind(name, *kind)),
        }
    }

    /// AMQP has no call for this. But only a stream accepts a consumer with an offset, and the refusal
    /// names the type. It is unspecified where a long name has crowded that out.
    async fn ask_queue_type(&self, name: &str) -> Result<QueueType> {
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
            Ok(()) | Err(Failure { fault: Some(Fault::NoLocalReplica), .. }) => {
                Ok(QueueType::Stream)
            }
            Err(Failure { fault: Some(Fault::NotAStream(kind)), .. }) => Ok(kind),
            Err(Failure { reason: Reason::InvalidRequest | Reason::Conflict, .. }) => {
                Ok(QueueType::Unspecified)
            }
            Err(failure) => Err(failure),
        }
    }

    /// For a quorum queue, which refuses `basic.get` exactly when it has a single active consumer.
    /// Any other gives its first message, which goes back when the channel closes.
    pub async fn has_single_active_consumer(&self, name: &str) -> Result<bool> {
        let name = short(name);
        let got = self.on_channel(move |channel| {
            async move {
                channel.basic_get(name, Default::default()).await?;
                channel.close(200, short("OK")).await
            }
            .boxed()
        });
        match got.await {
            Err(failure) if failure.reason == Reason::Conflict => Ok(true),
            outcome => outcome.map(|()| false),
        }
    }

    /// For an exchange that exists. The broker compares a declaration's type before anything else.
    pub async fn is_direct_exchange(&self, name: &str) -> Result<bool> {
        match self.declare_exchange(&Exchange::durable(name, "direct"), false).await {
            Err(Failure { fault: Some(Fault::ExchangeType), .. }) => Ok(false),
            Ok(()) | Err(Failure { reason: Reason::Conflict, .. }) => Ok(true),
            Err(failure) => Err(failure),
        }
    }

    pub async fn declare_exchange(&self, exchange: &Exchange, if_missing: bool) -> Result<()> {
        if if_missing {
            match self.get_exchange(&exchange.name).await {
                Err(failure) if failure.reason == Reason::NotFound => {}
                found => return found,
            }
        }
        let Exchange { name, kind, durable, auto_delete, internal, arguments } = exchange.clone();
        let options =
            ExchangeDeclareOptions { durable, auto_delete, internal, ..Default::default() };
        let declared = self.on_channel(move |channel| {
            channel
                .exchange_declare(
                    short(name),
                    ExchangeKind::Custom(kind),
                    options,
                    to_table(arguments),
                )
                .boxed()
        });
        match declared.await {
            Err(failure) if if_missing && failure.reason == Reason::Conflict => Ok(()),
            outcome => outcome,
        }
    }

    /// NOT_FOUND if it does not exist.
    pub async fn get_exchange(&self, name: &str) -> Result<()> {
        let (name, passive) =
            (short(name), ExchangeDeclareOptions { passive: true, ..Default::default() });
        self.on_channel(move |channel| {
            channel
                .exchange_declare(name, ExchangeKind::Direct, passive, Default::default())
                .boxed()
        })
        .await
    }

    pub async fn delete_exchange(&self, name: &str, force: bool) -> Result<()> {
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
    pub async fn set_binding(&self, binding: Binding, bound: bool) -> Result<()> {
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
