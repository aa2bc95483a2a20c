//! Listing, which AMQP cannot do, through RabbitMQ's management API.

use std::{sync::Arc, time::Duration};

use reqwest::StatusCode;
use serde::{Deserialize, de::DeserializeOwned};

use super::{Link, shares::Turns};
use crate::{
    model::{
        Failure, Quoted, Result,
        fields::Fields,
        json,
        topology::{self, Binding, Exchange, Queue},
    },
    pb::{QueueStats, Reason, binding::Destination},
};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE_BYTES: usize = 128 << 20;

/// Few, because each holds a whole list in memory, and keeps the broker busy.
pub(super) type ListingTurns = Turns<2>;

/// The columns of queues, exchanges and bindings together.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    name: String,
    r#type: String,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    messages_ready: Option<u64>,
    consumers: Option<u32>,
    source: String,
    destination: String,
    destination_type: String,
    routing_key: String,
    /// Older brokers write an empty table as an empty list.
    arguments: serde_json::Value,
}

const COLUMNS: &str = "columns=name,type,durable,auto_delete,internal,messages_ready,consumers,\
                       source,destination,destination_type,routing_key,arguments";

impl Row {
    fn arguments(&self) -> Fields {
        self.arguments.as_object().map(json::to_fields).unwrap_or_default()
    }
}

impl Link {
    /// Runs one of the lists below when its caller's turn comes.
    pub async fn list_in_turn<T>(&self, owner: &str, list: impl Future<Output = T>) -> T {
        self.listing.run(owner, list).await
    }

    pub async fn list_queues(self: &Arc<Self>) -> Result<Vec<(Queue, QueueStats)>> {
        let queue = |row: Row| {
            let mut arguments = row.arguments();
            arguments.insert(topology::QUEUE_TYPE.into(), crate::model::fields::text(row.r#type));
            let stats = QueueStats {
                ready_messages: row.messages_ready.unwrap_or(0),
                consumers: row.consumers.unwrap_or(0),
            };
            (
                Queue {
                    durable: row.durable,
                    auto_delete: row.auto_delete,
                    ..Queue::durable(row.name, arguments)
                },
                stats,
            )
        };
        Ok(self.fetch::<Vec<Row>>("queues", &[]).await?.into_iter().map(queue).collect())
    }

    pub async fn list_exchanges(self: &Arc<Self>) -> Result<Vec<Exchange>> {
        let exchange = |row: Row| Exchange {
            arguments: row.arguments(),
            name: row.name,
            kind: row.r#type,
            durable: row.durable,
            auto_delete: row.auto_delete,
            internal: row.internal,
        };
        Ok(self.fetch::<Vec<Row>>("exchanges", &[]).await?.into_iter().map(exchange).collect())
    }

    /// The bindings that lead to a queue, or from or to an exchange.
    pub async fn list_bindings(self: &Arc<Self>, of: &Destination) -> Result<Vec<Binding>> {
        let (kind, name, sides): (_, _, &[&[&str]]) = match of {
            Destination::Queue(name) => ("queues", name, &[&["bindings"]]),
            Destination::DestinationExchange(name) => {
                ("exchanges", name, &[&["bindings", "source"], &["bindings", "destination"]])
            }
        };
        if matches!(name.as_str(), "." | "..") {
            return Err(Failure::unsupported(format!("{} cannot be named in a URL", Quoted(name))));
        }
        // The bindings of something that does not exist are an empty list.
        self.fetch::<Row>(kind, &[name]).await?;
        let mut rows = Vec::new();
        for side in sides {
            let found = self.fetch::<Vec<Row>>(kind, &[&[name.as_str()], *side].concat()).await?;
            // An exchange bound to itself is on both sides.
            rows.extend(
                found
                    .into_iter()
                    .filter(|row| !(side.contains(&"destination") && row.source == *name)),
            );
        }
        let binding = |row: Row| Binding {
            arguments: row.arguments(),
            exchange: row.source,
            routing_key: row.routing_key,
            destination: match row.destination_type.as_str() {
                "queue" => Destination::Queue(row.destination),
                _ => Destination::DestinationExchange(row.destination),
            },
        };
        Ok(rows.into_iter().map(binding).collect())
    }

    async fn fetch<T: DeserializeOwned>(&self, kind: &str, path: &[&str]) -> Result<T> {
        let profile = self.profile()?;
        let Some((mut url, login)) = profile.management.clone() else {
            return Err(Failure::unsupported(format!(
                "listing needs brokers.{}.management_url",
                self.name
            )));
        };
        let login = login
            .map_or_else(|| profile.credentials(&profile.endpoints[0]), Ok)
            .map_err(|error| Failure::unavailable(error.0))?;
        let api = (!url.path().trim_end_matches('/').ends_with("/api")).then_some("api");
        if let Ok(mut segments) = url.path_segments_mut() {
            segments
                .pop_if_empty()
                .extend(api)
                .extend([kind, &profile.prefixed(&self.vhost)])
                .extend(path);
        }
        url.set_query(Some(COLUMNS));

        let tls = rustls::ClientConfig::clone(&profile.tls);
        let unreachable = |error: reqwest::Error| {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
                error.source()
            });
            Failure::unavailable(format!(
                "the management API cannot be reached: {}",
                causes.last().unwrap_or(&error)
            ))
        };
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none());
        let request = client.timeout(TIMEOUT).build().map_err(unreachable)?.get(url);
        let mut response = request
            .basic_auth(&login.user, Some(login.password.expose()))
            .send()
            .await
            .map_err(unreachable)?;
        let reason = match response.status() {
            StatusCode::OK => None,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Some(Reason::AccessDenied),
            StatusCode::NOT_FOUND => Some(Reason::NotFound),
            _ => Some(Reason::BrokerUnavailable),
        };
        if let Some(reason) = reason {
            let about = Quoted(path.first().unwrap_or(&kind));
            return Err(Failure::new(
                reason,
                format!("the management API answers {} for {about}", response.status()),
            ));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                return Err(Failure::limit(format!(
                    "the management API's list of {kind} is over {MAX_RESPONSE_BYTES} bytes"
                )));
            }
        }
        serde_json::from_slice(&body).map_err(|error| {
            Failure::unavailable(format!("management_url is not RabbitMQ's API: {error}"))
        })
    }
}
