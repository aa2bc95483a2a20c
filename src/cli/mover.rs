//! `move`.

use std::time::Duration;

use clap::Args;

use super::{
    connection::{Gateway, Unary},
    consume::{Intake, Sink, Taken},
    error::{Error, Exit, Result},
    publish::Template,
    safe_text::safe_line,
    terminal, values,
};
use crate::pb::{
    self, consume_request::Source, publish_result, publisher_service_client::PublisherServiceClient,
};

const PREFETCH: u16 = 500;
/// The largest message that the gateway takes by default, with room for its headers.
const RESPONSE_MIB: u32 = 24;

#[derive(Args)]
#[command(after_help = "\
Examples:
  rabbitgate move --from orders.dead --queue orders
  rabbitgate move --from orders.old --exchange events --count 100")]
pub struct Move {
    /// The queue to take them from
    #[arg(long, value_name = "QUEUE")]
    from: String,
    /// Move at most this many. Without it, as many as are ready at the start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop when no message has come for this long
    #[arg(short, long, default_value = "5s", value_parser = values::duration, value_name = "DURATION")]
    wait: Duration,
    #[command(flatten)]
    to: Template,
    #[command(flatten)]
    gateway: Gateway,
}

impl Move {
    pub async fn run(self) -> Result<()> {
        self.to.check_safe_for_moving()?;
        let (connection, broker) = (self.gateway.connect().await?, self.to.broker());
        // A fixed number, or messages that route back to their queue would move for ever.
        let request = pb::GetQueueRequest { name: self.from.clone(), broker: broker.clone() };
        let stats = connection.topology().get_queue(request).await?.into_inner().stats;
        let count = stats.unwrap_or_default().ready_messages.min(self.count.unwrap_or(u64::MAX));

        let client = PublisherServiceClient::new(connection.unary());
        let mut copier = Copier { client, template: self.to, moved: 0 };
        let intake = Intake {
            source: Some(Source::Queue(self.from)),
            broker,
            options: pb::ConsumeOptions::default(),
            count: Some(count),
            wait: Some(self.wait),
            prefetch: PREFETCH,
            max_mib: RESPONSE_MIB,
        };
        let outcome = if count > 0 { intake.run(&connection, &mut copier).await } else { Ok(()) };
        let printed = terminal::say(format!("{} moved", copier.moved));
        outcome.and(printed)
    }
}

struct Copier {
    client: PublisherServiceClient<Unary>,
    template: Template,
    moved: usize,
}

impl Copier {
    fn copy_of(&self, delivery: pb::Delivery) -> Result<pb::PublishRequest> {
        if let Some(failure) = delivery.failure {
            return Err(failure.into());
        }
        if let Some(field) = delivery.raw_fields.keys().next() {
            let field = safe_line(field);
            return Err(Exit::Data.because(format!("a message's {field} cannot be copied exactly")));
        }
        let message = delivery.message.unwrap_or_default();
        Ok(self.template.redirect(message, delivery.exchange, delivery.routing_key))
    }
}

impl Sink for Copier {
    async fn take(&mut self, deliveries: Vec<pb::Delivery>) -> Taken {
        let (mut taken, mut ack_ids, mut requests) = (Taken::default(), Vec::new(), Vec::new());
        for mut delivery in deliveries {
            ack_ids.push(std::mem::take(&mut delivery.ack_id));
            match self.copy_of(delivery) {
                Ok(request) => requests.push(request),
                Err(error) => {
                    taken.error = Some(error);
                    break;
                }
            }
        }
        let batch = pb::PublishBatchRequest { requests, return_partial_success: true };
        let results = match self.client.publish_batch(batch).await {
            Ok(response) => response.into_inner().results,
            Err(status) => return Taken { error: Some(status.into()), ..taken },
        };
        for (ack_id, result) in ack_ids.into_iter().zip(results) {
            match result.result {
                Some(publish_result::Result::Published(_)) => taken.ack_ids.push(ack_id),
                Some(publish_result::Result::Failure(failure)) => {
                    taken.error.get_or_insert_with(|| Error::from(failure));
                }
                None => {}
            }
        }
        self.moved += taken.ack_ids.len();
        taken
    }
}
