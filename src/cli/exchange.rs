//! `exchange`.

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{
    connection::{BrokerChoice, Gateway},
    error::Result,
    table::Table,
    terminal,
    values::{self, Field},
};
use crate::pb;

const DECLARE_EXAMPLE: &str = "Example:\n  rabbitgate exchange declare events --type topic";

#[derive(Args)]
#[command(after_help = DECLARE_EXAMPLE)]
pub struct Exchange {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    choice: BrokerChoice,
}

#[derive(Subcommand)]
enum Action {
    /// Create a durable exchange, or check that it exists with these settings
    #[command(after_help = DECLARE_EXAMPLE)]
    Declare(Declare),
    /// List the exchanges that this client may use. Needs the profile's management_url
    #[command(after_help = "Example:\n  rabbitgate exchange list")]
    List(Table),
    /// Delete an exchange that has no bindings
    #[command(after_help = "Example:\n  rabbitgate exchange delete events --force")]
    Delete {
        /// The exchange
        name: String,
        /// Even with bindings
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
struct Declare {
    /// The exchange
    name: String,
    /// direct, fanout, topic, headers, or a plugin's type that the profile lists
    #[arg(long = "type", default_value = "direct", value_name = "TYPE")]
    kind: String,
    /// Gone after a broker restart
    #[arg(long)]
    transient: bool,
    /// Deleted when its last binding is
    #[arg(long)]
    auto_delete: bool,
    /// Takes messages only from other exchanges
    #[arg(long)]
    internal: bool,
    /// Takes what this exchange cannot route
    #[arg(long, value_name = "NAME")]
    alternate_exchange: Option<String>,
    /// Any other argument, as NAME=TEXT or NAME:=JSON. Repeatable
    #[arg(long = "argument", value_parser = values::field, value_name = "FIELD")]
    arguments: Vec<Field>,
    /// Accept an existing exchange whatever its settings
    #[arg(long)]
    if_missing: bool,
}

impl Declare {
    fn request(self, broker: Option<pb::Broker>) -> pb::DeclareExchangeRequest {
        let exchange = pb::ExchangeSpec {
            name: self.name,
            r#type: self.kind,
            transient: self.transient,
            auto_delete: self.auto_delete,
            internal: self.internal,
            alternate_exchange: self.alternate_exchange,
            arguments: self.arguments.into_iter().collect(),
        };
        pb::DeclareExchangeRequest { exchange: Some(exchange), broker, if_missing: self.if_missing }
    }
}

impl Exchange {
    pub async fn run(self) -> Result<()> {
        let mut client = self.gateway.connect().await?.topology();
        let broker = self.choice.chosen();
        match self.action {
            Action::Declare(declare) => {
                let done = format!("declared exchange {}", declare.name);
                client.declare_exchange(declare.request(broker)).await?;
                terminal::say(done)
            }
            Action::List(table) => {
                let mut request = pb::ListExchangesRequest { broker, ..Default::default() };
                let mut rows = Vec::new();
                loop {
                    let page = client.list_exchanges(request.clone()).await?.into_inner();
                    rows.extend(page.exchanges.iter().map(row));
                    if page.next_page_token.is_empty() {
                        return table
                            .print(["name", "type", "durable", "internal", "alternate"], rows);
                    }
                    request.page_token = page.next_page_token;
                }
            }
            Action::Delete { name, force } => {
                let request = pb::DeleteExchangeRequest { name: name.clone(), force, broker };
                terminal::say(match client.delete_exchange(request).await?.get_ref().existed {
                    Some(true) => format!("deleted exchange {name}"),
                    Some(false) => format!("there was no exchange {name}"),
                    None => format!("there is no exchange {name} now"),
                })
            }
        }
    }
}

fn row(exchange: &pb::ExchangeSpec) -> [Value; 5] {
    let pb::ExchangeSpec { name, r#type: kind, transient, internal, alternate_exchange, .. } =
        exchange;
    [json!(name), json!(kind), json!(!transient), json!(internal), json!(alternate_exchange)]
}
