//! What a publisher supplies, and who may use it.

use lapin::{BasicProperties, types::AMQPValue};
use rabbitgate::pb::*;

use super::{through, with_witness, witnessed};
use crate::{
    outbox::OUTBOX,
    profiles::{begin_outage, behind_relay, profile},
    support::*,
};

const EVERYTHING: &str = "[publishers.events]
    exchange = 'events'
    routing_key = 'usual'
    content_type = 'text/csv'
    content_encoding = 'identity'
    persistent = false
    priority = 4
    correlation_id = 'batch-7'
    reply_to = 'answers'
    expiration = '90s'
    message_id = 'fixed'
    timestamp = true
    type = 'report'
    user_id = 'guest'
    app_id = 'shop'
    headers = { region = 'north', urgent = true }";

/// What [`EVERYTHING`] gives a message that was published just now.
fn configured(arrived: &BasicProperties) -> BasicProperties {
    let (stamp, now) = (arrived.timestamp().unwrap(), std::time::UNIX_EPOCH.elapsed().unwrap());
    assert!(now.abs_diff(secs(stamp)) < PATIENCE, "stamped {stamp} at {now:?}");
    BasicProperties::default()
        .with_content_type("text/csv".into())
        .with_content_encoding("identity".into())
        .with_delivery_mode(1)
        .with_priority(4)
        .with_correlation_id("batch-7".into())
        .with_reply_to("answers".into())
        .with_expiration("90000".into())
        .with_message_id("fixed".into())
        .with_timestamp(stamp)
        .with_type("report".into())
        .with_user_id("guest".into())
        .with_app_id("shop".into())
        .with_headers(headers("north"))
}

fn headers(region: &str) -> lapin::types::FieldTable {
    amqp_table([("region", amqp_string(region)), ("urgent", AMQPValue::Boolean(true))])
}

#[tokio::test]
async fn a_publisher_supplies_the_key_every_property_and_headers() {
    let t = with_witness(EVERYTHING).await;

    let message = witnessed(&t, through("events", "a,b")).await;

    assert_eq!((message.routing_key.as_str(), &message.data[..]), ("usual", &b"a,b"[..]));
    assert_eq!(message.properties, configured(&message.properties));
}

#[tokio::test]
async fn what_a_request_sets_comes_before_the_defaults() {
    let t = with_witness(EVERYTHING).await;
    let own = MessageProperties {
        priority: Some(0),
        delivery_mode: DeliveryMode::Persistent.into(),
        ..Default::default()
    };
    let request = PublishRequest { routing_key: "own".into(), ..through("events", "a,b") };
    let request = with_header(with_properties(request, own), "region", string("south"));

    let message = witnessed(&t, request).await;

    let expected = configured(&message.properties).with_priority(0).with_delivery_mode(2);
    assert_eq!(message.properties, expected.with_headers(headers("south")));
    assert_eq!(message.routing_key.as_str(), "own");
}

#[tokio::test]
async fn a_publisher_sets_the_guarantee_unless_the_request_does() {
    let publishers = "
        publishers.disk = { routing_key = 'jobs', guarantee = 'stored' }
        publishers.memory = { routing_key = 'jobs', guarantee = 'buffered' }";
    let (t, relay) = behind_relay(&format!("{OUTBOX}{publishers}")).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(&t, &relay).await;

    t.client.publish(through("disk", "one")).await.unwrap();
    t.gateway.wait_for_metric("outbox_messages", 1.0).await;
    t.client.publish(through("memory", "two")).await.unwrap();
    t.gateway.wait_for_metric("buffered_messages", 1.0).await;
    let guarantee = Guarantee::Confirmed.into();
    let confirmed = with_deadline(PublishRequest { guarantee, ..through("disk", "3") }, secs(1));
    assert_fails(t.client.publish(confirmed).await, Reason::BrokerUnavailable, "");

    relay.restore();
    t.amqp.wait_for_ready("jobs", 2).await;
}

#[tokio::test]
async fn a_publisher_chooses_the_broker_and_may_allow_unroutable_messages() {
    let other = Vhost::new().await;
    let publisher =
        "publishers.far = { broker = 'other', routing_key = 'jobs', allow_unroutable = true }";
    let t = Fixture::with(&(profile("other", &other.url()) + publisher)).await;
    let amqp = other.amqp().await;

    t.client.publish(through("far", "unwanted")).await.unwrap();
    amqp.declare("jobs", QueueType::Classic).await;
    t.client.publish(through("far", "wanted")).await.unwrap();

    assert_eq!(amqp.drain_bodies("jobs").await, ["wanted"]);
}

#[tokio::test]
async fn a_grant_opens_one_publisher_and_nothing_else() {
    let settings = "
        clients = [{ identity = '*', publishers = ['open*'] }]
        publishers.open.exchange = 'events'
        publishers.closed.exchange = 'events'";
    let t = with_witness(settings).await;

    assert_eq!(witnessed(&t, through("open", "one")).await.data, b"one");

    for (request, why, mentions) in [
        (through("closed", "two"), Reason::AccessDenied, "closed"),
        (to_exchange("events", "", "two"), Reason::AccessDenied, "events"),
        (through("open-ended", "two"), Reason::NotFound, "open-ended"),
    ] {
        assert_fails(t.client.publish(request).await, why, mentions);
    }
    assert_eq!(t.amqp.ready("seen").await, 0);
}
