//! Listing, which AMQP cannot do, through RabbitMQ's management API.

use std::{sync::Arc, time::Duration};

use hashlink::LruCache;
use parking_lot::Mutex;
use reqwest::{Method, StatusCode};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::Instant;

use crate::{
    broker::connection::{BROKER, Connector},
    config::tls_errors::tls_cause,
    model::{
        Failure, Quoted, Result,
        fields::Fields,
        json,
        topology::{self, Binding, Exchange, Queue},
    },
    pb::{QueueStats, Reason, binding::Destination},
    quota::{Limit, Permit, Pool},
};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE_BYTES: usize = 128 << 20;
const CONSUMER_TIMEOUT_MEMORY: Duration = Duration::from_secs(10);

/// Few, because each holds a whole list in memory, and keeps the broker busy.
const LISTS_AT_ONCE: Limit = Limit { amount: 2, of: "lists at once" };
const LISTS_PER_IDENTITY: Limit = Limit { amount: 1, of: "list at once" };

pub struct Management {
    connector: Arc<Connector>,
    turns: Pool,
    /// By queue, each with when it was asked for.
    consumer_timeouts: Mutex<LruCache<String, (Option<Duration>, Instant)>>,
}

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
    /// What the API calls a binding among those between the same two ends.
    properties_key: String,
    /// Older brokers write an empty table as an empty list.
    arguments: serde_json::Value,
    effective_policy_definition: serde_json::Value,
}

const COLUMNS: &str = "columns=name,type,durable,auto_delete,internal,messages_ready,consumers,\
                       source,destination,destination_type,routing_key,properties_key,arguments,effective_policy_definition";

impl Row {
    fn arguments(&self) -> Fields {
        self.arguments.as_object().map(json::to_fields).unwrap_or_default()
    }
}

impl Management {
    pub(in crate::broker) fn new(connector: Arc<Connector>) -> Self {
        Self {
            connector,
            consumer_timeouts: LruCache::new(4096).into(),
            turns: Pool::new(LISTS_AT_ONCE, LISTS_PER_IDENTITY),
        }
    }

    /// To be held during each of the calls below.
    pub async fn turn(&self, owner: &Arc<str>) -> Permit {
        self.turns.budget_of(owner).take(1).await
    }

    /// The lower of the queue's own and its policy's, if it has either.
    pub async fn consumer_timeout(&self, queue: &str) -> Result<Option<Duration>> {
        let known = self.consumer_timeouts.lock().get(queue).copied();
        if let Some((timeout, _)) = known.filter(|(_, at)| at.elapsed() < CONSUMER_TIMEOUT_MEMORY) {
            return Ok(timeout);
        }
        let row = self.fetch::<Row>("queues", &[queue]).await?;
        let settings = [
            &row.arguments[topology::CONSUMER_TIMEOUT],
            &row.effective_policy_definition["consumer-timeout"],
        ];
        let timeout = settings
            .into_iter()
            .filter_map(serde_json::Value::as_u64)
            .min()
            .map(Duration::from_millis);
        self.consumer_timeouts.lock().insert(queue.into(), (timeout, Instant::now()));
        Ok(timeout)
    }

    /// The API's names for the bindings that read like this one. AMQP removes only one whose
    /// integers have the very same widths, which a listing does not show.
    pub async fn find_bindings(&self, binding: &Binding) -> Result<Vec<String>> {
        let rows = self.fetch::<Vec<Row>>("bindings", &binding_path(binding)).await?;
        let arguments = json::from_fields(&binding.arguments);
        let is_alike = |row: &Row| {
            row.routing_key == binding.routing_key
                && json::from_fields(&row.arguments()) == arguments
        };
        Ok(rows.into_iter().filter(is_alike).map(|row| row.properties_key).collect())
    }

    pub async fn delete_binding(&self, binding: &Binding, name: &str) -> Result<()> {
        let path = [&binding_path(binding)[..], &[name]].concat();
        self.request(Method::DELETE, "bindings", &path).await.map(drop)
    }

    pub async fn list_queues(&self) -> Result<Vec<(Queue, QueueStats)>> {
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

    pub async fn list_exchanges(&self) -> Result<Vec<Exchange>> {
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
    pub async fn list_bindings(&self, of: &Destination) -> Result<Vec<Binding>> {
        let (kind, name, sides): (_, _, &[&[&str]]) = match of {
            Destination::Queue(name) => ("queues", name, &[&["bindings"]]),
            Destination::DestinationExchange(name) => {
                ("exchanges", name, &[&["bindings", "source"], &["bindings", "destination"]])
            }
        };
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
        let body = self.request(Method::GET, kind, path).await?;
        serde_json::from_slice(&body).map_err(|error| {
            Failure::unavailable(format!("management_url is not RabbitMQ's API: {error}"))
        })
    }

    async fn request(&self, method: Method, kind: &str, path: &[&str]) -> Result<Vec<u8>> {
        let (profile, key) = (self.connector.profile()?, &self.connector.key);
        let Some(management) = &profile.management else {
            return Err(Failure::unsupported(format!(
                "listing needs brokers.{}.management_url",
                key.broker
            )));
        };
        if let Some(name) = path.iter().find(|name| matches!(**name, "." | "..")) {
            return Err(Failure::unsupported(format!("{} cannot be named in a URL", Quoted(name))));
        }
        let login = match &management.login {
            Some(login) => login.clone(),
            None => profile.credentials(&profile.endpoints[0]).await?,
        };
        let mut url = management.url.clone();
        let api = (!url.path().trim_end_matches('/').ends_with("/api")).then_some("api");
        if let Ok(mut segments) = url.path_segments_mut() {
            segments
                .pop_if_empty()
                .extend(api)
                .extend([kind, &profile.prefixed(&key.vhost)])
                .extend(path);
        }
        url.set_query(Some(COLUMNS));

        let tls = rustls::ClientConfig::clone(&profile.tls);
        let unreachable = |error: reqwest::Error| {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
                error.source()
            });
            let root = || causes.last().unwrap_or(&error).to_string();
            let cause = tls_cause(&error).map_or_else(root, |tls| BROKER.explain(tls));
            Failure::unavailable(format!("the management API cannot be reached: {cause}"))
        };
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none());
        let request = client.timeout(TIMEOUT).build().map_err(unreachable)?.request(method, url);
        let mut response = request
            .basic_auth(&login.user, Some(login.password.expose()))
            .send()
            .await
            .map_err(unreachable)?;
        let reason = match response.status() {
            StatusCode::OK | StatusCode::NO_CONTENT => None,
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
        Ok(body)
    }
}

fn binding_path(binding: &Binding) -> [&str; 4] {
    match &binding.destination {
        Destination::Queue(name) => ["e", &binding.exchange, "q", name],
        Destination::DestinationExchange(name) => ["e", &binding.exchange, "e", name],
    }
}
