//! Stored messages that the broker will not take, and OutboxService.

use rabbitgate::pb::*;

use super::{OUTBOX, declare_full, publish_all, stored};
use crate::support::*;

async fn page(client: &Client, page_size: u32, page_token: &str) -> ListParkedResponse {
    let request = ListParkedRequest { page_size, page_token: page_token.into(), delayed: None };
    client.outbox().list_parked(request).await.unwrap().into_inner()
}

async fn wait_for_parked(client: &Client, count: usize) -> Vec<ParkedMessage> {
    let what = format!("{count} parked messages");
    eventually(&what, async || page(client, 0, "").await.parked.len() == count).await;
    page(client, 0, "").await.parked
}

/// Stores a message for a queue that does not exist, as the client's only parked one.
async fn park(client: &Client, queue: &str) -> u64 {
    client.publish(stored(to_queue(queue, "one"))).await.unwrap();
    wait_for_parked(client, 1).await[0].id
}

async fn assert_unknown(client: &Client, id: u64) {
    let mut outbox = client.outbox();
    assert_fails(
        outbox.get_parked(GetParkedRequest { id, delayed: None }).await,
        Reason::NotFound,
        "",
    );
    assert_fails(
        outbox.retry_parked(RetryParkedRequest { id, delayed: None }).await,
        Reason::NotFound,
        "",
    );
    assert_fails(
        outbox.drop_parked(DropParkedRequest { id, delayed: None }).await,
        Reason::NotFound,
        "",
    );
}

#[tokio::test]
async fn what_the_broker_will_not_take_is_parked_with_its_reason_and_holds_up_nothing() {
    let t = Fixture::with(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    declare_full(&t.amqp, "full").await;
    let failing = [
        ("", "nowhere", Reason::Unroutable),
        ("missing", "key", Reason::NotFound),
        ("", "full", Reason::Rejected),
    ];

    for (number, (exchange, key, _)) in numbers(0..3).into_iter().zip(failing) {
        let pair = [to_exchange(exchange, key, "stuck"), to_queue("jobs", number)];
        publish_all(&t.client, pair.map(stored)).await;
    }
    let allowed = PublishRequest { allow_unroutable: true, ..to_queue("nowhere", "unwanted") };
    t.client.publish(stored(allowed)).await.unwrap();

    t.gateway.wait_for_metric("outbox_messages", 0.0).await;
    t.amqp.wait_for_ready("jobs", 3).await;
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(0..3));
    let parked = wait_for_parked(&t.client, 3).await;
    for (exchange, key, why) in failing {
        let entry = parked.iter().find(|entry| entry.routing_key == key).unwrap();
        assert_eq!(entry.exchange, exchange);
        assert_eq!(entry.failure.as_ref().unwrap().reason(), why);
    }
    t.gateway.wait_for_metric("outbox_parked_messages", 3.0).await;
}

#[tokio::test]
async fn parked_messages_are_listed_in_pages_oldest_first() {
    let t = Fixture::with(OUTBOX).await;
    publish_all(&t.client, numbers(0..5).iter().map(|queue| stored(to_queue(queue, "x")))).await;
    wait_for_parked(&t.client, 5).await;

    let mut token = String::new();
    for expected in [0..2, 2..4, 4..5] {
        let listed = page(&t.client, 2, &token).await;
        let keys: Vec<_> = listed.parked.into_iter().map(|entry| entry.routing_key).collect();
        assert_eq!(keys, numbers(expected));
        token = listed.next_page_token;
    }
    assert_eq!(token, "");
}

#[tokio::test]
async fn a_parked_message_can_be_read_whole_after_a_crash() {
    let mut t = Fixture::with(OUTBOX).await;
    let request = with_header(to_queue("nowhere", "four"), "region", string("north"));
    let accepted = t.client.publish(stored(request.clone())).await.unwrap();
    wait_for_parked(&t.client, 1).await;

    t.gateway.restart().await;

    let client = t.gateway.client();
    let listed = wait_for_parked(&client, 1).await.remove(0);
    assert_eq!((listed.owner.as_str(), listed.body_bytes), ("spiffe://test/client", 4));
    assert_eq!(listed.message_id, accepted.message_id);
    assert!(listed.parked_at.is_some());
    let got = client
        .outbox()
        .get_parked(GetParkedRequest { id: listed.id, delayed: None })
        .await
        .unwrap();
    let GetParkedResponse { parked, message } = got.into_inner();
    let (message, sent) = (message.unwrap(), request.message.unwrap());
    assert_eq!(parked, Some(listed));
    assert_eq!((message.body, message.headers), (sent.body, sent.headers));
}

#[tokio::test]
async fn a_retried_message_is_parked_under_a_new_id_until_it_can_be_routed() {
    let t = Fixture::with(OUTBOX).await;
    let first = park(&t.client, "jobs").await;

    t.client.outbox().retry_parked(RetryParkedRequest { id: first, delayed: None }).await.unwrap();
    let second = wait_for_parked(&t.client, 1).await[0].id;
    assert_unknown(&t.client, first).await;

    t.amqp.declare("jobs", QueueType::Classic).await;
    t.client.outbox().retry_parked(RetryParkedRequest { id: second, delayed: None }).await.unwrap();
    assert_eq!(t.amqp.get("jobs").await.data, b"one");
    assert_unknown(&t.client, second).await;
}

#[tokio::test]
async fn a_dropped_message_is_gone_and_frees_its_space() {
    let t = Fixture::with(OUTBOX).await;
    let id = park(&t.client, "nowhere").await;
    assert!(t.gateway.metric("outbox_bytes").await > 0.0);

    t.client.outbox().drop_parked(DropParkedRequest { id, delayed: None }).await.unwrap();

    assert_unknown(&t.client, id).await;
    t.gateway.wait_for_metric("outbox_bytes", 0.0).await;
}

#[tokio::test]
async fn only_its_owner_and_the_outbox_grant_reach_a_parked_message() {
    let rules = "clients = [
        { identity = 'spiffe://test/*', write = ['*'] },
        { identity = 'spiffe://test/operator', outbox = true },
    ]";
    let t = Fixture::with(&format!("{OUTBOX}\n{rules}")).await;
    let (other, operator) = (t.gateway.client_as("other"), t.gateway.client_as("operator"));
    let id = park(&t.client, "nowhere").await;

    assert_ne!(park(&other, "elsewhere").await, id);
    assert_unknown(&other, id).await;

    wait_for_parked(&operator, 2).await;
    operator.outbox().get_parked(GetParkedRequest { id, delayed: None }).await.unwrap();
    operator.outbox().drop_parked(DropParkedRequest { id, delayed: None }).await.unwrap();
    assert_unknown(&t.client, id).await;
}
