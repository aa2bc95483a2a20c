//! `bind`, `unbind` and `bindings`.

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{
    connection::{BrokerChoice, Gateway},
    error::Result,
    table::Table,
    terminal,
    values::{self, Field},
};
use crate::{
    model::{fields, json::from_fields},
    pb::{self, binding::Destination, list_bindings_request::Resource},
};

#[derive(Args)]
pub struct Binding {
    /// The exchange that messages come from
    #[arg(short, long, value_name = "NAME")]
    exchange: String,
    /// The queue that they go to
    #[arg(short, long, value_name = "NAME", required_unless_present = "to_exchange")]
    queue: Option<String>,
    /// The exchange that they go to
    #[arg(long, value_name = "NAME", conflicts_with = "queue")]
    to_exchange: Option<String>,
    /// The key, or the pattern for a topic exchange
    #[arg(short, long, value_name = "KEY")]
    routing_key: Option<String>,
    /// What a headers exchange must find, as NAME=TEXT or NAME:=JSON. Repeatable
    #[arg(short = 'H', long = "header", value_parser = values::field, value_name = "FIELD")]
    headers: Vec<Field>,
    /// Any one header is enough. Otherwise all must match
    #[arg(long, requires = "headers")]
    any: bool,
    /// Any other argument, in the same form. Repeatable
    #[arg(long = "argument", value_parser = values::field, value_name = "FIELD")]
    arguments: Vec<Field>,
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    choice: BrokerChoice,
}

impl Binding {
    pub async fn bind(self) -> Result<()> {
        let request = pb::BindRequest { binding: Some(self.spec()), broker: self.choice.chosen() };
        self.gateway.connect().await?.topology().bind(request).await?;
        terminal::say(format!("bound {} to {}", self.destination_name(), self.exchange))
    }

    pub async fn unbind(self) -> Result<()> {
        let request =
            pb::UnbindRequest { binding: Some(self.spec()), broker: self.choice.chosen() };
        let response = self.gateway.connect().await?.topology().unbind(request).await?;
        let (from, to) = (&self.exchange, self.destination_name());
        terminal::say(match response.get_ref().existed {
            Some(true) => format!("unbound {to} from {from}"),
            Some(false) => format!("there was no such binding from {from} to {to}"),
            None => format!(
                "no such binding leads from {from} to {to} now; the broker does not say whether one did"
            ),
        })
    }

    fn destination_name(&self) -> &str {
        self.queue.as_deref().or(self.to_exchange.as_deref()).unwrap_or_default()
    }

    fn spec(&self) -> pb::Binding {
        let queue = self.queue.clone().map(Destination::Queue);
        let header_match =
            pb::HeaderMatch { any: self.any, headers: self.headers.iter().cloned().collect() };
        pb::Binding {
            exchange: self.exchange.clone(),
            destination: queue.or(self.to_exchange.clone().map(Destination::DestinationExchange)),
            routing_key: self.routing_key.clone().unwrap_or_default(),
            header_match: (!self.headers.is_empty()).then_some(header_match),
            arguments: self.arguments.iter().cloned().collect(),
        }
    }
}

const LIST_EXAMPLE: &str = "Example:\n  rabbitgate bindings list --queue orders";

#[derive(Args)]
#[command(after_help = LIST_EXAMPLE)]
pub struct Bindings {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    gateway: Gateway,
    #[command(flatten)]
    choice: BrokerChoice,
}

#[derive(Subcommand)]
enum Action {
    /// List the bindings of a queue or an exchange. Needs the profile's management_url
    #[command(after_help = LIST_EXAMPLE)]
    List {
        /// Those of this queue
        #[arg(short, long, value_name = "NAME", required_unless_present = "exchange")]
        queue: Option<String>,
        /// Those of this exchange
        #[arg(short, long, value_name = "NAME", conflicts_with = "queue")]
        exchange: Option<String>,
        #[command(flatten)]
        table: Table,
    },
}

impl Bindings {
    pub async fn run(self) -> Result<()> {
        let Action::List { queue, exchange, table } = self.action;
        let resource = queue.map(Resource::Queue).or(exchange.map(Resource::Exchange));
        let request = pb::ListBindingsRequest { resource, broker: self.choice.chosen() };
        let response = self.gateway.connect().await?.topology().list_bindings(request).await?;
        let rows = response.into_inner().bindings.into_iter().map(row).collect();
        table.print(["exchange", "queue", "to_exchange", "routing_key", "arguments"], rows)
    }
}

fn row(binding: pb::Binding) -> [Value; 5] {
    let (queue, to_exchange) = match binding.destination {
        Some(Destination::Queue(name)) => (Some(name), None),
        Some(Destination::DestinationExchange(name)) => (None, Some(name)),
        None => (None, None),
    };
    let mut arguments = binding.arguments;
    if let Some(header_match) = binding.header_match {
        arguments
            .insert("x-match".into(), fields::text(if header_match.any { "any" } else { "all" }));
        arguments.extend(header_match.headers);
    }
    [
        json!(binding.exchange),
        json!(queue),
        json!(to_exchange),
        json!(binding.routing_key),
        from_fields(&arguments),
    ]
}
