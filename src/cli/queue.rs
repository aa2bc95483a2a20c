//! `queue`.

use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use serde_json::{Value, json};

use super::{
    connection::{BrokerChoice, Gateway},
    error::Result,
    table::Table,
    terminal,
    values::{self, Field},
};
use crate::{model::time, pb};

#[derive(Args)]
#[command(after_help = "Example:\n  rabbitgate queue declare orders --type quorum")]
pub struct Queue {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    choice: BrokerChoice,
}

#[derive(Subcommand)]
enum Action {
    /// Create a durable queue, or check that it exists with these settings
    #[command(after_help = "\
Examples:
  rabbitgate queue declare orders --type quorum
  rabbitgate queue declare jobs --max-length 1000 --overflow reject-publish")]
    Declare(Box<Declare>),
    /// Count a queue's ready messages and its consumers
    #[command(after_help = "Example:\n  rabbitgate queue get orders --format jsonl")]
    Get {
        /// The queue
        name: String,
        #[command(flatten)]
        table: Table,
    },
    /// List the queues that this client may use. Needs the profile's management_url
    #[command(after_help = "Example:\n  rabbitgate queue list")]
    List(Table),
    /// Discard a queue's ready messages
    #[command(after_help = "Example:\n  rabbitgate queue purge orders")]
    Purge {
        /// The queue
        name: String,
    },
    /// Delete a queue that is empty and unused
    #[command(after_help = "Example:\n  rabbitgate queue delete orders --force")]
    Delete {
        /// The queue
        name: String,
        /// Even with messages or consumers. Quorum and stream queues always need it
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
struct Declare {
    /// The queue
    name: String,
    /// Without it, the virtual host's default
    #[arg(long = "type", value_enum, ignore_case = true, value_name = "TYPE")]
    kind: Option<Kind>,
    /// Gone after a broker restart
    #[arg(long)]
    transient: bool,
    /// Deleted when its last consumer leaves
    #[arg(long)]
    auto_delete: bool,
    /// How long a message may wait
    #[arg(long, value_parser = values::duration, value_name = "DURATION")]
    message_ttl: Option<Duration>,
    /// Deleted after being unused for this long
    #[arg(long, value_parser = values::duration, value_name = "DURATION")]
    expires: Option<Duration>,
    /// Most ready messages
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,
    /// Most bytes of ready messages
    #[arg(long, value_name = "N")]
    max_length_bytes: Option<u64>,
    /// What a full queue does
    #[arg(long, value_enum, ignore_case = true)]
    overflow: Option<Overflow>,
    /// The highest priority that it tells apart
    #[arg(long, value_name = "N")]
    max_priority: Option<u32>,
    /// Where rejected and expired messages go
    #[arg(long, value_name = "NAME")]
    dead_letter_exchange: Option<String>,
    /// The routing key that they go with
    #[arg(long, value_name = "KEY")]
    dead_letter_routing_key: Option<String>,
    /// Most redeliveries of a message in a quorum queue
    #[arg(long, value_name = "N")]
    delivery_limit: Option<u32>,
    /// Deliver to one consumer at a time
    #[arg(long)]
    single_active_consumer: bool,
    /// Any other x-argument, as NAME=TEXT or NAME:=JSON. Repeatable
    #[arg(long = "argument", value_parser = values::field, value_name = "FIELD")]
    arguments: Vec<Field>,
    /// Accept an existing queue whatever its settings
    #[arg(long)]
    if_missing: bool,
    /// Send only what is given here, to match another client's declaration
    #[arg(long)]
    exact: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Classic = pb::QueueType::Classic as isize,
    Quorum = pb::QueueType::Quorum as isize,
    Stream = pb::QueueType::Stream as isize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Overflow {
    RejectPublish = pb::Overflow::RejectPublish as isize,
    DropHead = pb::Overflow::DropHead as isize,
    RejectPublishDlx = pb::Overflow::RejectPublishDlx as isize,
}

impl Declare {
    fn request(self, broker: Option<pb::Broker>) -> pb::DeclareQueueRequest {
        let queue = pb::QueueSpec {
            name: self.name,
            r#type: self.kind.map_or(0, |kind| kind as i32),
            transient: self.transient,
            auto_delete: self.auto_delete,
            message_ttl: self.message_ttl.map(time::to_proto),
            expires: self.expires.map(time::to_proto),
            max_length: self.max_length,
            max_length_bytes: self.max_length_bytes,
            overflow: self.overflow.map_or(0, |overflow| overflow as i32),
            max_priority: self.max_priority,
            dead_letter_exchange: self.dead_letter_exchange,
            dead_letter_routing_key: self.dead_letter_routing_key,
            delivery_limit: self.delivery_limit,
            single_active_consumer: self.single_active_consumer,
            arguments: self.arguments.into_iter().collect(),
        };
        pb::DeclareQueueRequest {
            queue: Some(queue),
            broker,
            if_missing: self.if_missing,
            exact: self.exact,
        }
    }
}

impl Queue {
    pub async fn run(self) -> Result<()> {
        let mut client = self.gateway.connect().await?.topology();
        let broker = self.choice.chosen();
        match self.action {
            Action::Declare(declare) => {
                let done = format!("declared queue {}", declare.name);
                client.declare_queue(declare.request(broker)).await?;
                terminal::say(done)
            }
            Action::Get { name, table } => {
                let response =
                    client.get_queue(pb::GetQueueRequest { name: name.clone(), broker }).await?;
                let stats = response.into_inner().stats.unwrap_or_default();
                let row = [json!(name), json!(stats.ready_messages), json!(stats.consumers)];
                table.print(["name", "ready", "consumers"], vec![row])
            }
            Action::List(table) => {
                let mut request = pb::ListQueuesRequest { broker, ..Default::default() };
                let mut rows = Vec::new();
                loop {
                    let page = client.list_queues(request.clone()).await?.into_inner();
                    rows.extend(page.entries.into_iter().map(row));
                    if page.next_page_token.is_empty() {
                        return table
                            .print(["name", "type", "durable", "ready", "consumers"], rows);
                    }
                    request.page_token = page.next_page_token;
                }
            }
            Action::Purge { name } => {
                let response = client
                    .purge_queue(pb::PurgeQueueRequest { name: name.clone(), broker })
                    .await?;
                terminal::say(format!(
                    "purged queue {name}; messages discarded: {}",
                    response.get_ref().purged_messages
                ))
            }
            Action::Delete { name, force } => {
                let response = client
                    .delete_queue(pb::DeleteQueueRequest { name: name.clone(), force, broker })
                    .await?;
                let pb::DeleteQueueResponse { deleted_messages, existed } = response.into_inner();
                let discarded = format!("messages discarded: {deleted_messages}");
                terminal::say(match existed {
                    Some(true) => format!("deleted queue {name}; {discarded}"),
                    Some(false) => format!("there was no queue {name}"),
                    None => format!("there is no queue {name} now; {discarded}"),
                })
            }
        }
    }
}

fn row(entry: pb::list_queues_response::Entry) -> [Value; 5] {
    let (queue, stats) = (entry.queue.unwrap_or_default(), entry.stats.unwrap_or_default());
    let kind = queue.r#type().as_str_name().trim_start_matches("QUEUE_TYPE_").to_lowercase();
    [
        json!(queue.name),
        json!(kind),
        json!(!queue.transient),
        json!(stats.ready_messages),
        json!(stats.consumers),
    ]
}
