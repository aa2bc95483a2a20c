//! `consume`.

mod output;
mod receipts;
mod session;

use std::time::Duration;

use clap::Args;

pub use self::session::{Sink, Taken};
use self::{output::Output, receipts::Receipts, session::Session};
use super::{
    connection::{BrokerChoice, Connection, Gateway},
    error::Result,
    values,
};
use crate::pb::{
    self, StreamPosition, consume_request::Source, consumer_service_client::ConsumerServiceClient,
    stream_offset::Position,
};

#[derive(Args)]
#[command(after_help = "\
Examples:
  rabbitgate consume --queue orders --count 1
  rabbitgate consume --exchange events --routing-key 'order.*' --format jsonl
  rabbitgate consume --queue orders --format jsonl --rename body=payload --wait 2s > orders.jsonl")]
pub struct Consume {
    /// From this queue
    #[arg(short, long, value_name = "NAME", required_unless_present_any = ["exchange", "subscription"])]
    queue: Option<String>,
    /// From this exchange, through a temporary queue
    #[arg(short, long, value_name = "NAME", conflicts_with = "queue")]
    exchange: Option<String>,
    /// From this subscription in the gateway's settings
    #[arg(short, long, value_name = "NAME", conflicts_with_all = ["queue", "exchange"])]
    subscription: Option<String>,
    /// A binding key for --exchange. Repeatable. Without it, all of a topic or fanout exchange
    #[arg(short, long = "routing-key", value_name = "KEY", conflicts_with_all = ["queue", "subscription"])]
    routing_keys: Vec<String>,
    /// Stop after this many messages
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop when no message has come for this long
    #[arg(short, long, value_parser = values::duration, value_name = "DURATION")]
    wait: Option<Duration>,
    /// Where to start in a stream queue: first, last, next, an offset, or an RFC 3339 time
    #[arg(long, value_parser = position)]
    offset: Option<Position>,
    /// Most messages taken and not yet acknowledged
    #[arg(long, default_value_t = 500, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: u16,
    /// The largest message to accept, in MiB
    #[arg(long, default_value_t = 32, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    max_mib: u32,
    /// Have the gateway convert bodies from this charset to UTF-8
    #[arg(long, value_name = "NAME")]
    charset: Option<String>,
    #[command(flatten)]
    output: output::Options,
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    choice: BrokerChoice,
}

fn position(text: &str) -> Result<Position, &'static str> {
    if let Some(named) =
        StreamPosition::from_str_name(&format!("STREAM_POSITION_{}", text.to_uppercase()))
    {
        return Ok(Position::Named(named.into()));
    }
    let time = |_| humantime::parse_rfc3339(text).map(|time| Position::Time(time.into()));
    let position = text.parse::<u64>().map(Position::Offset).or_else(time);
    position
        .map_err(|_| "expected first, last, next, a number, or a time such as 2030-01-31T12:00:00Z")
}

impl Consume {
    pub async fn run(self) -> Result<()> {
        let mut output = Output::new(&self.output)?;
        let intake = Intake {
            source: self.source(),
            broker: self.choice.chosen(),
            options: pb::ConsumeOptions {
                charset: self.charset,
                offset: self.offset.map(|position| pb::StreamOffset { position: Some(position) }),
                ..Default::default()
            },
            count: self.count,
            wait: self.wait,
            prefetch: self.prefetch,
            max_mib: self.max_mib,
        };
        intake.run(&self.gateway.connect().await?, &mut output).await
    }

    fn source(&self) -> Option<Source> {
        let exchange = self.exchange.clone().map(|name| {
            Source::Exchange(pb::ExchangeSource {
                name,
                routing_keys: self.routing_keys.clone(),
                header_match: None,
            })
        });
        exchange
            .or(self.queue.clone().map(Source::Queue))
            .or(self.subscription.clone().map(Source::Subscription))
    }
}

/// What to consume, and when to stop.
pub struct Intake {
    pub source: Option<Source>,
    pub broker: Option<pb::Broker>,
    pub options: pb::ConsumeOptions,
    pub count: Option<u64>,
    pub wait: Option<Duration>,
    pub prefetch: u16,
    pub max_mib: u32,
}

impl Intake {
    pub async fn run(self, connection: &Connection, sink: &mut impl Sink) -> Result<()> {
        let limit = self.count.unwrap_or(u64::MAX);
        let prefetch = limit.min(self.prefetch.into());
        // A subscription's sources have prefetches of their own, which holding back could exhaust.
        let is_subscription = matches!(self.source, Some(Source::Subscription(_)));
        let allowance = if is_subscription { u64::MAX } else { limit - prefetch };
        let max_response_bytes = self.max_mib << 20;
        let options = pb::ConsumeOptions {
            prefetch: prefetch as u32,
            auto_ack: Some(false),
            max_response_bytes,
            ..self.options
        };
        let (source, broker) = (self.source, self.broker);
        let request =
            pb::ConsumeRequest { source, options: Some(options), broker, ..Default::default() };

        let mut client = ConsumerServiceClient::new(connection.streaming())
            .max_decoding_message_size(max_response_bytes as usize);
        let deliveries = client.consume(request).await?.into_inner();
        let receipts = Receipts::new(ConsumerServiceClient::new(connection.unary()), allowance);
        Session::new(deliveries, sink, receipts)?.run(self.count, self.wait).await
    }
}
