//! Delayed messages that their targets would not take, through the API and the command line.

use std::process::Output;

use rabbitgate::pb::{amqp_message::Body, *};
use serde_json::Value;
use tonic::{Response, Status};

use crate::{
    retries::{delayed, retry_after},
    sources::{pull_from, pull_one, with_jobs},
    support::*,
};

fn default_broker() -> Option<Broker> {
    Some(Broker::default())
}

/// One parked message for each of these missing queues, with the body "for NAME".
async fn with_parked(settings: &str, queues: &[&str]) -> Fixture {
    let t = Fixture::with(settings).await;
    for queue in queues {
        let request = to_queue(queue, format!("for {queue}"));
        t.client.publish(delayed(millis(50), request)).await.unwrap();
    }
    t.gateway.wait_for_metric("delayed_parked_total", queues.len() as f64).await;
    t
}

async fn page(client: &Client, page_size: u32, page_token: String) -> ListParkedResponse {
    let request = ListParkedRequest { page_size, page_token, delayed: default_broker() };
    client.outbox().list_parked(request).await.unwrap().into_inner()
}

/// In order of routing key, since those parked in one second have no order of their own.
async fn list(client: &Client) -> Vec<ParkedMessage> {
    let mut parked = page(client, 0, String::new()).await.parked;
    parked.sort_by_key(|one| one.routing_key.clone());
    parked
}

async fn get(client: &Client, id: u64) -> Result<GetParkedResponse, Status> {
    let request = GetParkedRequest { id, delayed: default_broker() };
    client.outbox().get_parked(request).await.map(Response::into_inner)
}

async fn retry(client: &Client, id: u64) -> Result<(), Status> {
    let request = RetryParkedRequest { id, delayed: default_broker() };
    client.outbox().retry_parked(request).await.map(drop)
}

async fn discard(client: &Client, id: u64) -> Result<(), Status> {
    let request = DropParkedRequest { id, delayed: default_broker() };
    client.outbox().drop_parked(request).await.map(drop)
}

/// Runs `rabbitgate outbox ARGUMENTS --delayed` as the fixture's client.
async fn outbox_command(gateway: &Gateway, arguments: &str) -> Output {
    let cert = gateway.pki.client("client");
    gateway.write("client.pem", &cert.pem);
    gateway.write("client.key", &cert.key);
    let mut command = rabbitgate_command();
    command.arg("outbox").args(arguments.split(' ')).arg("--delayed");
    command.env("RABBITGATE_ADDRESS", format!("localhost:{}", gateway.port)).envs([
        ("RABBITGATE_CA", gateway.path("ca.pem")),
        ("RABBITGATE_CERT", gateway.path("client.pem")),
        ("RABBITGATE_KEY", gateway.path("client.key")),
    ]);
    output_of(command).await
}

/// Asserts success, and gives standard output.
async fn outbox_ok(gateway: &Gateway, arguments: &str) -> String {
    let output = outbox_command(gateway, arguments).await;
    assert!(output.status.success(), "{arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_parked_message_is_listed_with_its_cause_and_can_be_read_again_and_again() {
    let t = with_parked("", &["late"]).await;

    let parked = list(&t.client).await;

    let [one] = &parked[..] else { panic!("expected one message, got {parked:?}") };
    assert_eq!((&*one.exchange, &*one.routing_key, one.body_bytes), ("", "late", 8));
    assert_eq!(one.owner, "spiffe://test/client");
    assert_eq!(one.failure.as_ref().unwrap().reason(), Reason::Unroutable);
    assert!(one.parked_at.is_some());
    // More often than the delivery limit that a quorum queue has by default.
    for _ in 0..25 {
        let read = get(&t.client, one.id).await.unwrap();
        assert_eq!(read.parked.as_ref(), Some(one));
        assert_eq!(read.message.unwrap().body, Some(Body::Data("for late".into())));
    }
    assert_eq!(list(&t.client).await, parked);
}

#[tokio::test]
async fn pages_list_each_parked_message_once() {
    let t = with_parked("", &["a", "b", "c"]).await;

    let first = page(&t.client, 2, String::new()).await;
    let last = page(&t.client, 2, first.next_page_token).await;

    assert_eq!((first.parked.len(), &*last.next_page_token), (2, ""));
    let mut keys: Vec<_> =
        first.parked.into_iter().chain(last.parked).map(|one| one.routing_key).collect();
    keys.sort();
    assert_eq!(keys, ["a", "b", "c"]);
}

#[tokio::test]
async fn retrying_or_dropping_a_parked_message_leaves_the_others_parked() {
    let t = with_parked("", &["dropped", "left", "retried"]).await;
    let [dropped, left, retried]: [ParkedMessage; 3] = list(&t.client).await.try_into().unwrap();
    for queue in ["dropped", "left", "retried"] {
        t.amqp.declare(queue, QueueType::Classic).await;
    }

    discard(&t.client, dropped.id).await.unwrap();
    retry(&t.client, retried.id).await.unwrap();

    assert_eq!(t.amqp.get("retried").await.data, b"for retried");
    assert_eq!(list(&t.client).await, [left]);
    assert_eq!((t.amqp.ready("dropped").await, t.amqp.ready("left").await), (0, 0));
    assert_fails(get(&t.client, dropped.id).await, Reason::NotFound, "parked");
    assert_fails(retry(&t.client, retried.id).await, Reason::NotFound, "parked");
}

#[tokio::test]
async fn a_parked_retry_returns_to_its_queue_with_its_attempt() {
    let t = with_jobs(1).await;
    let job = pull_one(&t.client, pull_from("jobs")).await;
    retry_after(&t.client, [&job], secs(3)).await.unwrap();
    t.amqp.delete("jobs").await;
    t.gateway.wait_for_metric("delayed_parked_total", 1.0).await;
    t.amqp.declare("jobs", QueueType::Classic).await;

    let parked = list(&t.client).await.remove(0);
    retry(&t.client, parked.id).await.unwrap();

    assert_eq!((&*parked.exchange, &*parked.routing_key), ("", "jobs"));
    let job = pull_one(&t.client, pull_from("jobs")).await;
    assert_eq!((body(&job), job.attempt), ("0", 2));
}

#[tokio::test]
async fn only_its_owner_and_an_operator_can_reach_a_parked_message() {
    let rules = "clients = [
        { identity = 'spiffe://test/operator', outbox = true, write = ['*'] },
        { identity = 'spiffe://test/client', write = ['*'] },
        { identity = 'spiffe://test/other', write = ['*'] },
    ]";
    let t = with_parked(rules, &["late"]).await;
    let (parked, other) = (list(&t.client).await, t.gateway.client_as("other"));

    assert_eq!(list(&other).await, []);
    assert_fails(get(&other, parked[0].id).await, Reason::NotFound, "parked");
    assert_fails(retry(&other, parked[0].id).await, Reason::NotFound, "parked");
    assert_fails(discard(&other, parked[0].id).await, Reason::NotFound, "parked");

    assert_eq!(list(&t.gateway.client_as("operator")).await, parked);
}

#[tokio::test]
async fn a_host_that_never_delayed_anything_has_nothing_parked() {
    let t = Fixture::new().await;

    assert_eq!(list(&t.client).await, []);
    assert_fails(get(&t.client, 1).await, Reason::NotFound, "parked");
}

#[tokio::test]
async fn the_command_line_lists_reads_retries_and_drops_them() {
    let t = with_parked("", &["kept", "dropped"]).await;

    let listed = outbox_ok(&t.gateway, "list --format jsonl").await;
    let rows: Vec<Value> = listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let [kept, dropped] = ["kept", "dropped"].map(|key| {
        let row = rows.iter().find(|row| row["routing_key"] == key).unwrap();
        assert_eq!(row["reason"], "UNROUTABLE");
        row["id"].as_str().unwrap().parse::<u64>().unwrap()
    });
    let record = outbox_ok(&t.gateway, &format!("get {kept}")).await;
    assert_eq!(serde_json::from_str::<Value>(&record).unwrap()["body"], "for kept");

    t.amqp.declare("kept", QueueType::Classic).await;
    outbox_ok(&t.gateway, &format!("drop {dropped}")).await;
    outbox_ok(&t.gateway, &format!("retry {kept}")).await;
    assert_eq!(t.amqp.get("kept").await.data, b"for kept");
    assert_eq!(outbox_ok(&t.gateway, "list --format jsonl").await, "");
    let gone = outbox_command(&t.gateway, &format!("get {dropped}")).await;
    assert_eq!(gone.status.code(), Some(66), "{gone:?}");
}
