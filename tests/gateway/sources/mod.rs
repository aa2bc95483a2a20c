//! Where deliveries come from, and the ways to receive them.

mod charsets;
mod deadlines;
mod deduplication;
mod dynamic;
mod exchanges;
mod pull;
mod streaming;
mod subscriptions;

use std::time::Duration;

use rabbitgate::pb::*;
use tonic::Status;

use crate::support::*;

/// Long enough for a delivery that should not come to show itself.
pub const QUIET: Duration = millis(300);

/// With a queue `jobs` that holds the bodies "0", "1" and so on.
pub async fn with_jobs(count: usize) -> Fixture {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", count).await;
    t
}

pub fn no_source() -> ConsumeRequest {
    ConsumeRequest { start_empty: true, ..Default::default() }
}

/// A source whose key is its queue's name.
pub fn queue_source(queue: &str) -> Source {
    let origin = Some(source::Origin::Queue(queue.into()));
    Source { key: queue.into(), origin, ..Default::default() }
}

pub async fn add_source(client: &Client, to: &Consumer, source: Source) -> Result<(), Status> {
    let request = AddSourceRequest { consumer_id: to.id.clone(), source: Some(source) };
    client.consumer().add_source(request).await.map(drop)
}

pub async fn remove_source(client: &Client, from: &Consumer, key: &str) -> Result<(), Status> {
    let request = RemoveSourceRequest { consumer_id: from.id.clone(), key: key.into() };
    client.consumer().remove_source(request).await.map(drop)
}

/// Returns the keys that were removed, sorted.
pub async fn remove_all_sources(client: &Client, from: &Consumer) -> Vec<String> {
    let request = RemoveAllSourcesRequest { consumer_id: from.id.clone() };
    let mut keys = client.consumer().remove_all_sources(request).await.unwrap().into_inner().keys;
    keys.sort();
    keys
}

/// The static keys and then the dynamic ones, each sorted and joined by commas.
pub async fn source_keys(client: &Client, of: &Consumer) -> [String; 2] {
    let request = ListSourcesRequest { consumer_id: of.id.clone() };
    let listed = client.consumer().list_sources(request).await.unwrap().into_inner();
    [listed.static_sources, listed.dynamic_sources].map(|sources| {
        let mut keys: Vec<_> = sources.into_iter().map(|source| source.key).collect();
        keys.sort();
        keys.join(",")
    })
}

pub async fn extend(client: &Client, delivery: &Delivery, by: Duration) -> Result<(), Status> {
    let (ack_ids, deadline) = (ack_ids([delivery]), proto_duration(by));
    let request = ExtendDeadlineRequest { ack_ids, deadline, ..Default::default() };
    client.consumer().extend_deadline(request).await.map(drop)
}

pub fn ack_deadline(deadline: Duration) -> ConsumeOptions {
    ConsumeOptions { ack_deadline: proto_duration(deadline), ..Default::default() }
}

pub fn pull_from(queue: &str) -> PullRequest {
    PullRequest { queue: queue.into(), ..Default::default() }
}

pub async fn pull(client: &Client, request: PullRequest) -> Result<Vec<Delivery>, Status> {
    Ok(client.consumer().pull(request).await?.into_inner().deliveries)
}

/// Waits for a delivery.
pub async fn pull_one(client: &Client, request: PullRequest) -> Delivery {
    let request = PullRequest { wait: proto_duration(secs(20)), ..request };
    pull(client, request).await.unwrap().pop().expect("a delivery")
}

fn key(key: &str, dynamic: bool) -> Option<SourceKey> {
    Some(SourceKey { key: key.into(), dynamic })
}

fn text(text: &str) -> amqp_message::Body {
    amqp_message::Body::Text(text.into())
}

fn body_form(delivery: &Delivery) -> amqp_message::Body {
    delivery.message.clone().unwrap().body.unwrap()
}

fn exchange(name: &str, routing_keys: &[&str]) -> ExchangeSource {
    let routing_keys = routing_keys.iter().map(|key| key.to_string()).collect();
    ExchangeSource { name: name.into(), routing_keys, header_match: None }
}

/// Waits until the host has that many temporary queues, and returns their names.
async fn temporary_queues(vhost: &Vhost, count: usize) -> Vec<String> {
    let mut names = Vec::new();
    eventually(&format!("{count} temporary queues"), async || {
        let queues = vhost.list("queues").await;
        names = queues.iter().map(|queue| queue["name"].as_str().unwrap().to_owned()).collect();
        names.retain(|name: &String| name.starts_with("rabbitgate.source."));
        names.len() == count
    })
    .await;
    names
}
