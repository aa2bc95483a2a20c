//! Calls that reach a replica other than their consumer's.

use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable},
};
use rabbitgate::pb::*;
use serde_json::json;

use super::replica_of;
use crate::{
    retries::{another_user, retry_after},
    sources::{
        QUIET, ack_deadline, add_source, extend, no_source, pull_from, pull_one, queue_source,
        remove_all_sources, remove_source, source_keys, with_jobs,
    },
    support::*,
};

/// A fixture with that many jobs, and a second gateway on its host.
async fn two_replicas(jobs: usize) -> (Fixture, Gateway) {
    let t = with_jobs(jobs).await;
    let other = replica_of(&t.gateway, &t.vhost.url()).await;
    (t, other)
}

#[tokio::test]
async fn settlements_extensions_and_drain_work_on_another_replica() {
    let (t, other) = two_replicas(1).await;
    let elsewhere = other.client();
    let mut consumer = t.client.consume(from_queue_with("jobs", ack_deadline(secs(600)))).await;

    elsewhere.nack([&consumer.next().await], NackAction::Requeue).await.unwrap();
    retry_after(&elsewhere, [&consumer.next().await], millis(10)).await.unwrap();
    extend(&elsewhere, &consumer.next().await, millis(10)).await.unwrap();
    let last = consumer.next().await;
    assert_eq!((last.attempt, last.redelivered), (2, true));

    elsewhere.consumer().drain(DrainRequest { consumer_id: consumer.id.clone() }).await.unwrap();
    consumer.notice(NoticeKind::Draining).await;
    elsewhere.ack([&last]).await.unwrap();
    consumer.end().await.unwrap();

    elsewhere.ack([&last]).await.unwrap();
    assert_fails(elsewhere.nack([&last], NackAction::Requeue).await, Reason::Conflict, "");
    assert_eq!(t.amqp.ready("jobs").await, 0);
    assert!(other.metric("forwarded_calls_total").await >= 7.0);
}

#[tokio::test]
async fn the_source_calls_work_on_another_replica() {
    let (t, other) = two_replicas(0).await;
    t.amqp.declare("extra", QueueType::Classic).await;
    let (elsewhere, consumer) = (other.client(), t.client.consume(no_source()).await);

    for queue in ["jobs", "extra"] {
        add_source(&elsewhere, &consumer, queue_source(queue)).await.unwrap();
        t.amqp.wait_for_consumers(queue, 1).await;
    }
    let twice = add_source(&elsewhere, &consumer, queue_source("jobs")).await;
    assert_fails(twice, Reason::Conflict, "jobs");
    assert_eq!(source_keys(&elsewhere, &consumer).await, ["", "extra,jobs"]);

    remove_source(&elsewhere, &consumer, "extra").await.unwrap();
    t.amqp.wait_for_consumers("extra", 0).await;
    assert_eq!(remove_all_sources(&elsewhere, &consumer).await, ["jobs"]);
    t.amqp.wait_for_consumers("jobs", 0).await;
}

#[tokio::test]
async fn one_ack_settles_deliveries_of_several_replicas() {
    let (t, other) = two_replicas(2).await;
    let here = pull_one(&t.client, pull_from("jobs")).await;
    let there = pull_one(&other.client(), pull_from("jobs")).await;

    t.client.ack([&here, &there]).await.unwrap();

    for gateway in [&t.gateway, &other] {
        gateway.wait_for_metric(r#"settlements_total{action="ack"}"#, 1.0).await;
    }
}

#[tokio::test]
async fn a_forwarded_call_keeps_its_callers_identity() {
    let (t, other) = two_replicas(1).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let (held, stranger) = (consumer.next().await, other.client_as("stranger"));

    assert_fails(stranger.ack([&held]).await, Reason::AccessDenied, "");
    let added = add_source(&stranger, &consumer, queue_source("jobs")).await;
    assert_fails(added, Reason::AccessDenied, "");

    other.client().nack([&held], NackAction::Requeue).await.unwrap();
    assert!(consumer.next().await.redelivered);
}

#[tokio::test]
async fn an_ack_for_a_replica_that_is_gone_is_stale() {
    let (mut t, other) = two_replicas(1).await;
    let held = pull_one(&t.client, pull_from("jobs")).await;

    t.gateway.process.kill();
    t.amqp.wait_for_ready("jobs", 1).await;

    assert_fails(other.client().ack([&held]).await, Reason::StaleAck, "");
}

#[tokio::test]
async fn a_replica_without_the_broker_says_that_it_is_the_wrong_one() {
    let t = with_jobs(1).await;
    let relay = Relay::to(t.vhost.rabbit.port).await;
    let other = replica_of(&t.gateway, &t.vhost.url_via(relay.port)).await;
    relay.refuse();
    other.wait_for_health("broker", false).await;

    assert_only_the_owner_settles(&t, &other).await;
}

/// For a node that another test has booted.
pub async fn an_alarm_makes_forwarding_fail_fast(node: &Node) {
    let vhost = node.vhost().await;
    let t = Fixture::of(Gateway::on(&vhost.url()).start().await, vhost).await;
    let other = replica_of(&t.gateway, &t.vhost.url()).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 1).await;
    node.alarm(true).await;

    assert_only_the_owner_settles(&t, &other).await;

    node.alarm(false).await;
}

async fn assert_only_the_owner_settles(t: &Fixture, other: &Gateway) {
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let (held, elsewhere) = (consumer.next().await, other.client());
    let forwarded = within(secs(4), "a refusal", elsewhere.ack([&held])).await;
    assert_fails(forwarded, Reason::WrongReplica, "");
    t.client.ack([&held]).await.unwrap();
}

/// A forwarded call, as the broker's firehose shows it.
struct Traced {
    address: String,
    properties: FieldTable,
    body: Vec<u8>,
}

impl Traced {
    async fn next(amqp: &Amqp, queue: &str) -> Self {
        loop {
            let traced = amqp.get(queue).await;
            let about = traced.properties.headers().as_ref().unwrap().inner();
            if let AMQPValue::FieldTable(properties) = &about["properties"]
                && let Some(AMQPValue::FieldTable(headers)) = properties.inner().get("headers")
                && headers.contains_key("x-rabbitgate-call")
                && let AMQPValue::FieldArray(keys) = &about["routing_keys"]
                && let [AMQPValue::LongString(address)] = keys.as_slice()
            {
                let (address, properties) = (address.to_string(), properties.clone());
                return Self { address, properties, body: traced.data };
            }
        }
    }

    /// Sends it again, with the user id of `login`.
    async fn replay(&self, amqp: &Amqp, login: BasicProperties) {
        let copy = self.properties.inner().iter().fold(login, |copy, (name, value)| {
            match (name.as_str(), value) {
                ("headers", AMQPValue::FieldTable(headers)) => copy.with_headers(headers.clone()),
                ("reply_to", AMQPValue::LongString(to)) => {
                    copy.with_reply_to(to.to_string().into())
                }
                ("correlation_id", AMQPValue::LongString(id)) => {
                    copy.with_correlation_id(id.to_string().into())
                }
                _ => copy,
            }
        });
        amqp.publish_with("", &self.address, &self.body, copy).await;
    }
}

#[tokio::test]
async fn a_forwarded_call_is_obeyed_only_from_the_gateways_own_user() {
    let (t, other) = two_replicas(0).await;
    t.vhost.rabbit.put(&format!("vhosts/{}", t.vhost.name), json!({ "tracing": true })).await;
    t.amqp.declare("trace", QueueType::Classic).await;
    t.amqp.bind("amq.rabbitmq.trace", "publish.#", "trace").await;
    let mut consumer = t.client.consume(no_source()).await;
    add_source(&other.client(), &consumer, queue_source("jobs")).await.unwrap();
    let adding = Traced::next(&t.amqp, "trace").await;
    remove_source(&t.client, &consumer, "jobs").await.unwrap();
    consumer.notice(NoticeKind::SourceRemoved).await;
    t.amqp.publish("jobs", "one").await;

    let (stranger, logins) = another_user(&t.vhost).await;
    for login in logins {
        adding.replay(&stranger, login).await;
    }
    consumer.assert_idle(QUIET).await;
    assert_eq!(source_keys(&other.client(), &consumer).await, ["", ""]);

    adding.replay(&t.amqp, BasicProperties::default().with_user_id("guest".into())).await;
    assert_eq!(body(&consumer.next().await), "one");
}

#[tokio::test]
async fn a_delivery_whose_reply_address_has_gone_comes_again() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let steady = format!("brokers.steady.urls = ['{}']", vhost.url());
    let rule = "clients = [{ identity = '*', read = ['*'], brokers = ['*'] }]";
    let launch = Gateway::on(&vhost.url_via(relay.port)).settings(&steady).settings(rule);
    let t = Fixture::of(launch.start().await, vhost).await;
    let other = replica_of(&t.gateway, &t.vhost.url()).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.fill("jobs", 2).await;
    let broker = Some(Broker { name: "steady".into(), vhost: None });
    let mut consumer = t.client.consume(ConsumeRequest { broker, ..from_queue("jobs") }).await;
    let held = consumer.take(2).await;
    other.client().ack(&held[..1]).await.unwrap();

    relay.cut();

    let again = consumer.next().await;
    assert_eq!((body(&again), again.redelivered), ("1", true));
    assert_fails(other.client().ack(&held[1..]).await, Reason::StaleAck, "");
    other.client().ack([&again]).await.unwrap();
}
