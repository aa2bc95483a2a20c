//! A plain AMQP client, to set things up and to see what is really in the broker.

use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, ExchangeKind, PublisherConfirm,
    message::Delivery,
    options::{BasicConsumeOptions, BasicGetOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use rabbitgate::pb::QueueType;
use tokio_stream::StreamExt;

use super::{PATIENCE, eventually, numbers, within};

pub struct Amqp {
    /// In confirm mode.
    pub channel: Channel,
    #[allow(dead_code, reason = "only the benchmark opens more channels")]
    pub connection: Connection,
}

impl Amqp {
    pub async fn connect(url: &str) -> Self {
        let connection = Connection::connect(url, ConnectionProperties::default()).await.unwrap();
        let amqp = Self { channel: connection.create_channel().await.unwrap(), connection };
        amqp.channel.confirm_select(Default::default()).await.unwrap();
        amqp
    }

    pub async fn declare(&self, queue: &str, kind: QueueType) {
        let kind = match kind {
            QueueType::Quorum => "quorum",
            QueueType::Stream => "stream",
            QueueType::Classic | QueueType::Unspecified => "classic",
        };
        self.declare_with(queue, amqp_table([("x-queue-type", amqp_string(kind))])).await;
    }

    pub async fn declare_with(&self, queue: &str, arguments: FieldTable) {
        let options = QueueDeclareOptions::durable();
        self.channel.queue_declare(queue.into(), options, arguments).await.unwrap();
    }

    /// `kind` is `direct`, `fanout`, `topic` or `headers`.
    pub async fn declare_exchange(&self, name: &str, kind: &str) {
        let kind = ExchangeKind::Custom(kind.into());
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let arguments = FieldTable::default();
        self.channel.exchange_declare(name.into(), kind, options, arguments).await.unwrap();
    }

    pub async fn bind(&self, exchange: &str, routing_key: &str, queue: &str) {
        let (queue, exchange, key) = (queue.into(), exchange.into(), routing_key.into());
        let (options, arguments) = Default::default();
        self.channel.queue_bind(queue, exchange, key, options, arguments).await.unwrap();
    }

    pub async fn delete(&self, queue: &str) {
        self.channel.queue_delete(queue.into(), Default::default()).await.unwrap();
    }

    /// Persistent and confirmed.
    pub async fn publish(&self, queue: &str, body: impl AsRef<[u8]>) {
        self.publish_with("", queue, body, persistent()).await;
    }

    pub async fn publish_with(
        &self,
        exchange: &str,
        routing_key: &str,
        body: impl AsRef<[u8]>,
        properties: BasicProperties,
    ) {
        let confirm = self.send(exchange, routing_key, body.as_ref(), properties).await;
        assert!(confirm.await.unwrap().is_ack());
    }

    /// Publishes the bodies "0", "1" and so on.
    pub async fn fill(&self, queue: &str, count: usize) {
        let mut confirms = Vec::with_capacity(count);
        for body in numbers(0..count) {
            confirms.push(self.send("", queue, body.as_bytes(), persistent()).await);
        }
        for confirm in confirms {
            assert!(confirm.await.unwrap().is_ack());
        }
    }

    /// Waits for one message, and takes it for good.
    pub async fn get(&self, queue: &str) -> Delivery {
        let mut message = None;
        eventually(&format!("a message in {queue}"), async || {
            let options = BasicGetOptions { no_ack: true };
            message = self.channel.basic_get(queue.into(), options).await.unwrap();
            message.is_some()
        })
        .await;
        message.unwrap().delivery
    }

    /// Takes every ready message from a queue that nobody else is using.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let count = self.ready(queue).await;
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consume = self.channel.basic_consume(queue.into(), "".into(), options, amqp_table([]));
        let mut consumer = consume.await.unwrap();
        let mut messages = Vec::with_capacity(count);
        while messages.len() < count {
            messages.push(within(PATIENCE, "a message", consumer.next()).await.unwrap().unwrap());
        }
        self.channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        messages
    }

    /// [`Amqp::drain`], as text.
    pub async fn drain_bodies(&self, queue: &str) -> Vec<String> {
        let messages = self.drain(queue).await;
        messages.into_iter().map(|message| String::from_utf8(message.data).unwrap()).collect()
    }

    /// Messages that wait in the queue, not counting those that a consumer holds.
    pub async fn ready(&self, queue: &str) -> usize {
        self.inspect(queue).await.message_count() as usize
    }

    pub async fn consumers(&self, queue: &str) -> usize {
        self.inspect(queue).await.consumer_count() as usize
    }

    pub async fn wait_for_ready(&self, queue: &str, count: usize) {
        let what = format!("{count} ready messages in {queue}");
        eventually(&what, async || self.ready(queue).await == count).await;
    }

    pub async fn wait_for_consumers(&self, queue: &str, count: usize) {
        let what = format!("{count} consumers of {queue}");
        eventually(&what, async || self.consumers(queue).await == count).await;
    }

    async fn inspect(&self, queue: &str) -> lapin::Queue {
        let options = QueueDeclareOptions::durable().passive();
        self.channel.queue_declare(queue.into(), options, amqp_table([])).await.unwrap()
    }

    async fn send(
        &self,
        exchange: &str,
        routing_key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> PublisherConfirm {
        let (exchange, key) = (exchange.into(), routing_key.into());
        let options = Default::default();
        self.channel.basic_publish(exchange, key, options, body, properties).await.unwrap()
    }
}

fn persistent() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

pub fn amqp_string(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub fn amqp_table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}
