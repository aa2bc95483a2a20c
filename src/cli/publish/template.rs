//! The options that apply to every message of one `publish` or `move`.

use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::{
    cli::{
        connection::BrokerChoice,
        error::{Exit, Result},
        properties::Properties,
        record::Record,
        values::{self, Field},
    },
    model::{fields::COPY_HEADERS, json, properties, time},
    pb::{self, amqp_message::Body},
};

#[derive(Args)]
pub struct Template {
    /// Straight to this queue, through the default exchange
    #[arg(short, long, value_name = "NAME")]
    queue: Option<String>,
    /// To this exchange
    #[arg(short, long, value_name = "NAME", conflicts_with = "queue")]
    exchange: Option<String>,
    /// Through this publisher in the gateway's settings
    #[arg(short, long, value_name = "NAME", conflicts_with_all = ["queue", "exchange"])]
    publisher: Option<String>,
    /// The key that the exchange routes by
    #[arg(short, long, value_name = "KEY", conflicts_with = "queue")]
    routing_key: Option<String>,
    /// A header, as NAME=TEXT or NAME:=JSON. Repeatable
    #[arg(short = 'H', long = "header", value_parser = values::field, value_name = "FIELD")]
    headers: Vec<Field>,
    /// What success promises. Without it, confirmed, or what the publisher sets
    #[arg(long, value_enum, ignore_case = true)]
    guarantee: Option<Guarantee>,
    /// Succeed even if no queue takes the message
    #[arg(long)]
    allow_unroutable: bool,
    /// Route the message no earlier than this from now
    #[arg(long, value_parser = values::duration, value_name = "DURATION")]
    delay: Option<Duration>,
    #[command(flatten)]
    properties: Properties,
    #[command(flatten)]
    choice: BrokerChoice,
}

#[derive(Clone, Copy, ValueEnum)]
enum Guarantee {
    Confirmed = pb::Guarantee::Confirmed as isize,
    Stored = pb::Guarantee::Stored as isize,
    Buffered = pb::Guarantee::Buffered as isize,
}

impl Template {
    pub fn broker(&self) -> Option<pb::Broker> {
        self.choice.chosen()
    }

    pub fn check_has_target(&self) -> Result<()> {
        match self.queue.as_ref().or(self.exchange.as_ref()).or(self.publisher.as_ref()) {
            Some(_) => Ok(()),
            None => {
                Err(Exit::Usage.because("one of --queue, --exchange and --publisher is required"))
            }
        }
    }

    /// The original is gone once its copy is OK, so that OK has to mean that the copy is safe.
    pub fn check_safe_for_moving(&self) -> Result<()> {
        if self.allow_unroutable || matches!(self.guarantee, Some(Guarantee::Buffered)) {
            return Err(Exit::Usage
                .because("--allow-unroutable and --guarantee buffered could lose what is moved"));
        }
        if self.publisher.is_some() {
            return Err(
                Exit::Usage.because("--publisher may discard messages; use --queue or --exchange")
            );
        }
        self.check_has_target()
            .map_err(|_| Exit::Usage.because("--queue or --exchange is required"))
    }

    /// The record supplies whatever the options leave unset.
    pub fn request(&self, body: Body, record: Record) -> pb::PublishRequest {
        let message = pb::AmqpMessage {
            body: Some(body),
            properties: Some(record.properties.to_proto()),
            headers: json::to_fields(&record.headers),
        };
        self.redirect(message, record.exchange, record.routing_key)
    }

    /// A message and its route, with whatever the options change.
    pub fn redirect(
        &self,
        message: pb::AmqpMessage,
        exchange: String,
        routing_key: String,
    ) -> pb::PublishRequest {
        let exchange = match (&self.queue, &self.publisher) {
            (None, None) => self.exchange.clone().unwrap_or(exchange),
            _ => String::new(),
        };
        let (mut properties, own) =
            (self.properties.to_proto(), message.properties.unwrap_or_default());
        properties::fill(&mut properties, &own);
        properties.timestamp = properties.timestamp.or(own.timestamp);
        let mut headers = message.headers;
        if self.queue.is_some() {
            // On the default exchange these would name further queues.
            headers.retain(|name, _| !COPY_HEADERS.contains(&name.as_str()));
        }
        headers.extend(self.headers.iter().cloned());
        let message = pb::AmqpMessage { body: message.body, properties: Some(properties), headers };
        pb::PublishRequest {
            exchange,
            routing_key: self
                .queue
                .as_ref()
                .or(self.routing_key.as_ref())
                .cloned()
                .unwrap_or(routing_key),
            message: Some(message),
            guarantee: self.guarantee.map_or(0, |guarantee| guarantee as i32),
            allow_unroutable: self.allow_unroutable,
            delay: self.delay.map(time::to_proto),
            idempotency_key: String::new(),
            publisher: self.publisher.clone().unwrap_or_default(),
            broker: self.choice.chosen(),
        }
    }
}
