use rabbitgate::pb::{list_bindings_request::Resource, *};
use tonic::Status;

use super::ONLY_MINE;
use crate::support::*;

async fn with_listing() -> Fixture {
    let url = Rabbit::shared().management_url();
    Fixture::with(&format!("brokers.default.management_url = {url:?}\n{ONLY_MINE}")).await
}

/// Names that the client may use, with others between them in any order of listing.
const NAMES: [&str; 8] = ["a", "mine-1", "b", "mine-2", "mine-3", "y", "mine-4", "mine-5"];
const MINE: [&str; 5] = ["mine-1", "mine-2", "mine-3", "mine-4", "mine-5"];

/// Follows the tokens, where `fetch` gives a page of at most two names and the next token.
async fn all_pages(fetch: impl AsyncFn(String) -> (Vec<String>, String)) -> Vec<String> {
    let (mut names, mut token) = (Vec::new(), String::new());
    for _ in 0..100 {
        let (page, next) = fetch(token).await;
        assert!(page.len() <= 2, "{page:?}");
        names.extend(page);
        if next.is_empty() {
            names.sort();
            return names;
        }
        token = next;
    }
    panic!("the pages never end: {names:?}");
}

async fn bindings(client: &Client, resource: Resource) -> Result<Vec<Binding>, Status> {
    let request = ListBindingsRequest { resource: Some(resource), broker: None };
    let mut bindings = client.topology().list_bindings(request).await?.into_inner().bindings;
    bindings.retain(|binding| !binding.exchange.is_empty());
    Ok(bindings)
}

#[tokio::test]
async fn pages_hold_each_permitted_queue_once() {
    let t = with_listing().await;
    for name in NAMES {
        t.amqp.declare(name, QueueType::Classic).await;
    }
    let names = all_pages(async |page_token: String| {
        let request = ListQueuesRequest { page_size: 2, page_token, broker: None };
        let page = t.client.topology().list_queues(request).await.unwrap().into_inner();
        (
            page.entries.into_iter().map(|entry| entry.queue.unwrap().name).collect(),
            page.next_page_token,
        )
    });
    assert_eq!(names.await, MINE);
}

#[tokio::test]
async fn pages_hold_each_permitted_exchange_once() {
    let t = with_listing().await;
    for name in NAMES {
        t.amqp.declare_exchange(name, "topic").await;
    }
    let names = all_pages(async |page_token: String| {
        let request = ListExchangesRequest { page_size: 2, page_token, broker: None };
        let page = t.client.topology().list_exchanges(request).await.unwrap().into_inner();
        assert!(page.exchanges.iter().all(|exchange| exchange.r#type == "topic"));
        (page.exchanges.into_iter().map(|exchange| exchange.name).collect(), page.next_page_token)
    });
    assert_eq!(names.await, MINE);
}

#[tokio::test]
async fn a_listed_queue_has_its_settings_and_counts() {
    let t = with_listing().await;
    let spec = QueueSpec {
        message_ttl: proto_duration(secs(600)),
        max_length: Some(10),
        overflow: Overflow::RejectPublish.into(),
        ..queue_spec("mine/é 1", QueueType::Classic)
    };
    t.client.declare_queue(spec.clone()).await.unwrap();
    t.amqp.fill(&spec.name, 3).await;

    let listed = async || {
        let response = t.client.topology().list_queues(ListQueuesRequest::default()).await;
        response.unwrap().into_inner().entries.remove(0)
    };
    eventually("the broker's counts", async || listed().await.stats.unwrap().ready_messages == 3)
        .await;
    assert_eq!(listed().await.queue, Some(spec));
}

#[tokio::test]
async fn bindings_do_not_reveal_what_the_client_may_not_use() {
    let t = with_listing().await;
    for name in ["mine", "theirs"] {
        t.amqp.declare(name, QueueType::Classic).await;
        t.amqp.declare_exchange(name, "topic").await;
    }
    for (exchange, queue) in [("mine", "mine"), ("mine", "theirs"), ("theirs", "mine")] {
        t.amqp.bind(exchange, "order.*", queue).await;
    }

    for resource in [Resource::Queue, Resource::Exchange] {
        let listed = bindings(&t.client, resource("mine".into())).await.unwrap();
        assert_eq!(listed, [queue_binding("mine", "order.*", "mine")]);
        assert_fails(
            bindings(&t.client, resource("theirs".into())).await,
            Reason::AccessDenied,
            "theirs",
        );
    }
}

#[tokio::test]
async fn listing_without_a_management_url_names_the_setting() {
    let t = Fixture::new().await;
    let mut topology = t.client.topology();
    let results = [
        topology.list_queues(ListQueuesRequest::default()).await.map(drop),
        topology.list_exchanges(ListExchangesRequest::default()).await.map(drop),
        bindings(&t.client, Resource::Queue("jobs".into())).await.map(drop),
    ];
    for result in results {
        assert_fails(result, Reason::Unsupported, "management_url");
    }
}
