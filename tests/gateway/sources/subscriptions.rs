//! Static sources, from the settings.

use rabbitgate::pb::*;

use super::{
    QUIET, add_source, body_form, key, queue_source, remove_all_sources, remove_source,
    source_keys, text,
};
use crate::{profiles::profile, publishers::refusal_of, support::*};

const JOBS: &str = "subscriptions.work.sources.jobs.queue = 'jobs'\n";

fn subscribe(name: &str) -> ConsumeRequest {
    let source = Some(consume_request::Source::Subscription(name.into()));
    ConsumeRequest { source, ..Default::default() }
}

/// Declares the queues `jobs` and `extra`, and subscribes to `work`.
async fn subscribed(settings: &str) -> (Fixture, Consumer) {
    let t = Fixture::with(settings).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.declare("extra", QueueType::Classic).await;
    let consumer = t.client.consume(subscribe("work")).await;
    (t, consumer)
}

#[tokio::test]
async fn one_stream_carries_queues_and_exchanges_from_several_brokers() {
    let (other, listed) = (Vhost::new().await, Vhost::new().await);
    let far = listed.amqp().await;
    far.declare("jobs", QueueType::Classic).await;
    let settings = format!(
        "{}brokers.other.vhosts = ['{vhost}']
        [subscriptions.work.sources]
        near.queue = 'jobs'
        far = {{ queue = 'jobs', broker = 'other', vhost = '{vhost}' }}
        news = {{ exchange = 'amq.topic', routing_keys = ['news.*'] }}",
        profile("other", &other.url()),
        vhost = listed.name,
    );
    let (t, mut consumer) = subscribed(&settings).await;

    t.amqp.publish("jobs", "near").await;
    far.publish("jobs", "far").await;
    t.amqp.publish_with("amq.topic", "gossip.today", "gossip", Default::default()).await;
    t.amqp.publish_with("amq.topic", "news.today", "news", Default::default()).await;

    let deliveries = consumer.take(3).await;
    for delivery in &deliveries {
        assert_eq!(delivery.source, key(body(delivery), false));
    }
    t.client.ack(&deliveries).await.unwrap();
    assert_eq!(source_keys(&t.client, &consumer).await, ["far,near,news", ""]);
}

#[tokio::test]
async fn defaults_apply_to_static_and_dynamic_sources_alike() {
    let defaults = "subscriptions.work.defaults = { charset = 'latin1', prefetch = 1 }";
    let (t, mut consumer) = subscribed(&format!("{JOBS}{defaults}")).await;
    add_source(&t.client, &consumer, queue_source("extra")).await.unwrap();

    for queue in ["jobs", "extra"] {
        t.amqp.publish(queue, b"caf\xe9").await;
        t.amqp.publish(queue, "beyond the prefetch").await;
        assert_eq!(body_form(&consumer.next().await), text("café"));
    }

    consumer.assert_idle(QUIET).await;
}

#[tokio::test]
async fn a_sources_own_settings_replace_the_defaults() {
    let settings = "[subscriptions.work]
        defaults = { charset = 'latin1', prefetch = 1 }
        sources.jobs = { queue = 'jobs', charset = 'utf-8', auto_ack = true }";
    let (t, mut consumer) = subscribed(settings).await;

    // The second comes only once the first is acknowledged.
    for _ in 0..2 {
        t.amqp.publish("jobs", "café").await;
        assert_eq!(body_form(&consumer.next().await), text("café"));
    }
}

#[tokio::test]
async fn static_and_dynamic_keys_are_separate_and_a_static_source_stays() {
    let (t, mut consumer) = subscribed(JOBS).await;
    assert_fails(remove_source(&t.client, &consumer, "jobs").await, Reason::NotFound, "jobs");

    let namesake = Source { key: "jobs".into(), ..queue_source("extra") };
    add_source(&t.client, &consumer, namesake).await.unwrap();
    t.amqp.publish("extra", "one").await;
    let delivery = consumer.next().await;
    assert_eq!(delivery.source, key("jobs", true));
    t.client.ack([&delivery]).await.unwrap();
    assert_eq!(source_keys(&t.client, &consumer).await, ["jobs", "jobs"]);

    assert_eq!(remove_all_sources(&t.client, &consumer).await, ["jobs"]);
    t.amqp.wait_for_consumers("extra", 0).await;
    t.amqp.publish("jobs", "two").await;
    assert_eq!(consumer.next().await.source, key("jobs", false));
}

#[tokio::test]
async fn a_grant_opens_the_static_sources_and_no_others() {
    let rest = "subscriptions.private.sources.extra.queue = 'extra'
        clients = [{ identity = '*', subscriptions = ['work*'] }]";
    let (t, mut consumer) = subscribed(&format!("{JOBS}{rest}")).await;

    t.amqp.publish("jobs", "one").await;
    t.client.ack([&consumer.next().await]).await.unwrap();

    let dynamic = add_source(&t.client, &consumer, queue_source("extra")).await;
    assert_fails(dynamic, Reason::AccessDenied, "extra");
    assert_fails(t.client.try_consume(subscribe("private")).await, Reason::AccessDenied, "private");
    assert_fails(t.client.try_consume(subscribe("workshop")).await, Reason::NotFound, "workshop");
}

#[tokio::test]
async fn a_reload_brings_a_new_subscription() {
    let (mut t, _consumer) = subscribed(JOBS).await;

    t.gateway.reconfigure("subscriptions.later.sources.extra.queue = 'extra'");

    let opens = async || t.client.try_consume(subscribe("later")).await.is_ok();
    eventually("the new subscription", opens).await;
    assert_eq!(t.amqp.consumers("jobs").await, 1);
}

#[tokio::test]
async fn a_source_that_cannot_work_stops_the_start() {
    for wrong in ["exchange = 'events'", "charset = 'klingon'", "broker = 'unheard-of'"] {
        let said = refusal_of(&format!("{JOBS}subscriptions.work.sources.jobs.{wrong}")).await;

        assert!(said.contains("work") && said.contains("jobs"), "{said}");
    }
}
