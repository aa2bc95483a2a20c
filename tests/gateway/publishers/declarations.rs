//! The exchange, queue and bindings that a publisher declares.

use rabbitgate::pb::*;

use super::through;
use crate::{
    outbox::{OUTBOX, stored},
    profiles::{begin_outage, behind_relay},
    support::*,
};

const ORDERS: &str = "[publishers.orders]
    exchange = 'orders'
    routing_key = 'new'
    declare_exchange = {}
    declare_queue.name = 'incoming'
    bindings = [{ routing_key = 'new' }]";

#[tokio::test]
async fn a_publisher_declares_its_exchange_queue_and_binding() {
    let cases = [
        ("classic", "topic", false, true),
        ("quorum", "direct", true, false),
        ("stream", "fanout", true, true),
    ];
    let publishers = cases.map(|(name, kind, durable, auto_delete)| {
        format!(
            "[publishers.{name}]
            exchange = '{name}'
            routing_key = 'key'
            declare_exchange = {{ type = '{kind}', durable = {durable}, auto_delete = {auto_delete} }}
            declare_queue = {{ name = '{name}', type = '{name}' }}
            bindings = [{{ routing_key = 'key' }}]"
        )
    });
    let t = Fixture::with(&publishers.join("\n")).await;

    for (name, kind, durable, auto_delete) in cases {
        t.client.publish(through(name, "one")).await.unwrap();

        let exchange = t.vhost.describe("exchanges", name).await;
        assert_eq!(exchange["type"], kind);
        assert_eq!(exchange["durable"], durable);
        assert_eq!(exchange["auto_delete"], auto_delete);
        assert_eq!(t.vhost.describe("queues", name).await["type"], name);
    }
}

#[tokio::test]
async fn an_existing_exchange_is_used_as_it_is() {
    let mut t = Fixture::new().await;
    t.amqp.declare_exchange("orders", "topic").await;

    t.gateway.reconfigure(ORDERS);

    let publishes = async || t.client.publish(through("orders", "one")).await.is_ok();
    eventually("the reloaded publisher", publishes).await;
    assert_eq!(t.amqp.drain_bodies("incoming").await, ["one"]);
    assert_eq!(t.vhost.describe("exchanges", "orders").await["type"], "topic");
}

#[tokio::test]
async fn a_publisher_declares_nothing_unasked() {
    let t = Fixture::with("publishers.orders.exchange = 'orders'").await;

    assert_fails(t.client.publish(through("orders", "one")).await, Reason::NotFound, "orders");

    assert!(t.vhost.describe("exchanges", "orders").await.is_null());
}

#[tokio::test]
async fn header_bindings_match_any_or_all() {
    let publishers = ["any", "all"].map(|name| {
        format!(
            "[publishers.{name}]
            exchange = '{name}'
            declare_exchange.type = 'headers'
            declare_queue.name = '{name}'
            bindings = [{{ match = '{name}', headers = {{ colour = 'red', size = 'large' }} }}]"
        )
    });
    let t = Fixture::with(&publishers.join("\n")).await;
    let red = |name: &str| with_header(through(name, "one"), "colour", string("red"));

    t.client.publish(red("any")).await.unwrap();
    assert_fails(t.client.publish(through("any", "one")).await, Reason::Unroutable, "");
    t.client.publish(with_header(red("all"), "size", string("large"))).await.unwrap();
    assert_fails(t.client.publish(red("all")).await, Reason::Unroutable, "");
}

#[tokio::test]
async fn declarations_are_made_again_after_a_reconnect_before_anything_is_sent() {
    let (t, relay) = behind_relay(&format!("{OUTBOX}\n{ORDERS}")).await;
    t.client.publish(through("orders", "before")).await.unwrap();

    for request in [through("orders", "after"), stored(through("orders", "after"))] {
        begin_outage(&t, &relay).await;
        t.amqp.delete("incoming").await;
        t.amqp.channel.exchange_delete("orders".into(), Default::default()).await.unwrap();
        relay.restore();

        t.client.publish(request).await.unwrap();
        let exists = async || !t.vhost.describe("queues", "incoming").await.is_null();
        eventually("the queue", exists).await;
        assert_eq!(t.amqp.get("incoming").await.data, b"after");
        t.gateway.wait_for_metric("outbox_messages", 0.0).await;
    }
}
