//! `outbox`: the parked messages of the replica that answers.

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{
    connection::{BrokerChoice, Gateway},
    error::{Exit, Result},
    record::{FieldNames, Record},
    table::Table,
    terminal,
};
use crate::{
    model::reason_name,
    pb::{self, outbox_service_client::OutboxServiceClient},
};

const COLUMNS: [&str; 9] = [
    "id",
    "parked_at",
    "owner",
    "exchange",
    "routing_key",
    "message_id",
    "bytes",
    "reason",
    "detail",
];

#[derive(Args)]
#[command(after_help = "Example:\n  rabbitgate outbox list\n  rabbitgate outbox retry 17")]
pub struct Outbox {
    #[command(subcommand)]
    action: Action,
    /// The delayed and retried messages parked in the broker, in place of this replica's stored ones
    #[arg(long, global = true)]
    delayed: bool,
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    choice: BrokerChoice,
}

#[derive(Subcommand)]
enum Action {
    /// List the parked messages, oldest first, with why each was parked
    #[command(after_help = "Example:\n  rabbitgate outbox list --format jsonl")]
    List(Table),
    /// Write a parked message as a record, as consume does. It stays parked
    #[command(
        after_help = "Example:\n  rabbitgate outbox get 17 | rabbitgate publish --records --queue orders"
    )]
    Get {
        /// From the list
        id: u64,
        /// Write the body as body_base64. A body that is not UTF-8 needs it
        #[arg(long)]
        base64: bool,
    },
    /// Put parked messages back in the outbox, to be sent again
    #[command(after_help = "Example:\n  rabbitgate outbox retry 17 18")]
    Retry(Ids),
    /// Delete parked messages for good
    #[command(after_help = "Example:\n  rabbitgate outbox drop 17")]
    Drop(Ids),
}

#[derive(Args)]
struct Ids {
    /// From the list. The first failure stops the command
    #[arg(required = true, value_name = "ID")]
    ids: Vec<u64>,
}

impl Outbox {
    pub async fn run(self) -> Result<()> {
        if self.choice.chosen().is_some() && !self.delayed {
            return Err(Exit::Usage.because("--broker and --vhost need --delayed"));
        }
        let delayed = self.delayed.then(|| self.choice.chosen().unwrap_or_default());
        let connection = self.gateway.connect().await?;
        let mut client =
            OutboxServiceClient::new(connection.unary()).max_decoding_message_size(usize::MAX);
        match self.action {
            Action::List(table) => {
                let mut request =
                    pb::ListParkedRequest { page_size: 1000, page_token: String::new(), delayed };
                let mut rows = Vec::new();
                loop {
                    let page = client.list_parked(request.clone()).await?.into_inner();
                    rows.extend(page.parked.into_iter().map(row));
                    if page.next_page_token.is_empty() {
                        return table.print(COLUMNS, rows);
                    }
                    request.page_token = page.next_page_token;
                }
            }
            Action::Get { id, base64 } => {
                let response =
                    client.get_parked(pb::GetParkedRequest { id, delayed }).await?.into_inner();
                let pb::ParkedMessage { exchange, routing_key, .. } =
                    response.parked.unwrap_or_default();
                let record = Record::of_message(
                    exchange,
                    routing_key,
                    response.message.unwrap_or_default(),
                    base64,
                )?;
                terminal::print(record.line(&FieldNames::default()))
            }
            Action::Retry(Ids { ids }) => {
                for id in ids {
                    client
                        .retry_parked(pb::RetryParkedRequest { id, delayed: delayed.clone() })
                        .await?;
                    terminal::say(format!("retrying {id}"))?;
                }
                Ok(())
            }
            Action::Drop(Ids { ids }) => {
                for id in ids {
                    client
                        .drop_parked(pb::DropParkedRequest { id, delayed: delayed.clone() })
                        .await?;
                    terminal::say(format!("dropped {id}"))?;
                }
                Ok(())
            }
        }
    }
}

fn row(parked: pb::ParkedMessage) -> [Value; 9] {
    let failure = parked.failure.unwrap_or_default();
    [
        // JavaScript would round a larger number, such as a delayed message's id.
        if parked.id < 1 << 53 { json!(parked.id) } else { json!(parked.id.to_string()) },
        json!(parked.parked_at.map(|time| prost_types::Timestamp { nanos: 0, ..time }.to_string())),
        json!(parked.owner),
        json!(parked.exchange),
        json!(parked.routing_key),
        json!(parked.message_id),
        json!(parked.body_bytes),
        json!(reason_name(failure.reason())),
        json!(failure.message),
    ]
}
