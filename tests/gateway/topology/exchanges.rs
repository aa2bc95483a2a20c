//! Exchanges, and the bindings that route through them.

use rabbitgate::pb::{binding::Destination, field_value::Kind, *};
use serde_json::json;
use tonic::Status;

use crate::support::*;

/// The exchange "events" of that type, and the unbound queue "jobs".
async fn events(kind: &str) -> Fixture {
    let t = Fixture::new().await;
    t.client.declare_exchange(exchange_spec("events", kind)).await.unwrap();
    t.client.declare("jobs", QueueType::Classic).await;
    t
}

async fn is_routed(t: &Fixture, request: PublishRequest) -> bool {
    let Err(status) = t.client.publish(request).await else { return true };
    assert_eq!(reason(&status), Reason::Unroutable, "{status:?}");
    false
}

async fn unbind(t: &Fixture, binding: Binding) {
    t.client
        .topology()
        .unbind(UnbindRequest { binding: Some(binding), broker: None })
        .await
        .unwrap();
}

async fn delete(t: &Fixture, force: bool) -> Result<(), Status> {
    let request = DeleteExchangeRequest { name: "events".into(), force, broker: None };
    t.client.topology().delete_exchange(request).await.map(drop)
}

#[tokio::test]
async fn each_type_of_exchange_routes_in_its_own_way() {
    let keys = ["order.*", "order.placed", "other"];
    let cases = [("", 1), ("direct", 1), ("Topic", 2), ("FANOUT", 3)];
    let t = Fixture::new().await;
    t.client.declare("jobs", QueueType::Classic).await;

    for (kind, matching) in cases {
        let name = format!("events-{kind}");
        t.client.declare_exchange(exchange_spec(&name, kind)).await.unwrap();
        t.client.bind(queue_binding(&name, "order.*", "jobs")).await.unwrap();
        t.client.publish_batch(keys.map(|key| to_exchange(&name, key, key))).await;

        assert_eq!(t.amqp.drain_bodies("jobs").await, keys[..matching], "{kind}");
        assert_eq!(t.vhost.describe("exchanges", &name).await["durable"], true);
    }
}

#[tokio::test]
async fn a_headers_binding_matches_all_of_its_headers_or_any() {
    let t = events("headers").await;
    // The broker ignores an x- header in a binding unless it is told not to.
    let headers = fields([("colour", string("red")), ("x-size", Kind::Int64Value(9))]);
    let none = to_exchange("events", "", "x");
    let one = with_header(none.clone(), "colour", string("red"));
    let both = with_header(one.clone(), "x-size", Kind::Int64Value(9));

    for any in [false, true] {
        let header_match = Some(HeaderMatch { any, headers: headers.clone() });
        let binding = Binding { header_match, ..queue_binding("events", "", "jobs") };
        t.client.bind(binding.clone()).await.unwrap();

        assert!(!is_routed(&t, none.clone()).await);
        assert_eq!(is_routed(&t, one.clone()).await, any);
        assert!(is_routed(&t, both.clone()).await);

        unbind(&t, binding).await;
        assert!(!is_routed(&t, both.clone()).await);
    }
}

#[tokio::test]
async fn an_exchange_can_be_bound_to_another_and_unbound() {
    let t = events("fanout").await;
    t.client.bind(queue_binding("events", "", "jobs")).await.unwrap();
    let destination = Some(Destination::DestinationExchange("events".into()));
    let binding = Binding { destination, ..queue_binding("amq.direct", "key", "") };

    t.client.bind(binding.clone()).await.unwrap();
    assert!(is_routed(&t, to_exchange("amq.direct", "key", "bound")).await);

    unbind(&t, binding).await;
    assert!(!is_routed(&t, to_exchange("amq.direct", "key", "unbound")).await);
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["bound"]);
}

#[tokio::test]
async fn every_setting_reaches_the_broker() {
    let t = Fixture::new().await;
    let spec = ExchangeSpec {
        transient: true,
        auto_delete: true,
        internal: true,
        alternate_exchange: Some("amq.fanout".into()),
        arguments: fields([("x-owner", string("orders"))]),
        ..exchange_spec("events", "topic")
    };

    t.client.declare_exchange(spec).await.unwrap();

    let exchange = t.vhost.describe("exchanges", "events").await;
    let seen =
        ["type", "durable", "auto_delete", "internal", "arguments"].map(|key| &exchange[key]);
    let arguments = json!({ "alternate-exchange": "amq.fanout", "x-owner": "orders" });
    assert_eq!(json!(seen), json!(["topic", false, true, true, arguments]));
}

#[tokio::test]
async fn a_mismatched_declare_names_the_setting_unless_any_exchange_will_do() {
    let t = events("topic").await;
    t.client.declare_exchange(exchange_spec("events", "topic")).await.unwrap();
    let fanout = exchange_spec("events", "fanout");

    assert_fails(t.client.declare_exchange(fanout.clone()).await, Reason::Conflict, "type");

    let lenient = DeclareExchangeRequest { exchange: Some(fanout), if_missing: true, broker: None };
    t.client.topology().declare_exchange(lenient).await.unwrap();
    assert_eq!(t.vhost.describe("exchanges", "events").await["type"], "topic");
}

#[tokio::test]
async fn an_exchange_with_bindings_is_deleted_only_by_force() {
    let t = events("direct").await;
    t.client.bind(queue_binding("events", "key", "jobs")).await.unwrap();
    assert!(is_routed(&t, to_exchange("events", "key", "x")).await);

    assert_fails(delete(&t, false).await, Reason::Conflict, "events");
    delete(&t, true).await.unwrap();

    let result = t.client.publish(to_exchange("events", "key", "x")).await;
    assert_fails(result, Reason::NotFound, "events");
}

#[tokio::test]
async fn a_bad_exchange_or_binding_names_what_is_wrong() {
    let t = events("direct").await;
    let nowhere = Binding { destination: None, ..queue_binding("events", "", "") };
    let bindings = [
        (queue_binding("missing", "", "jobs"), Reason::NotFound, "missing"),
        (queue_binding("events", "", "missing"), Reason::NotFound, "missing"),
        (queue_binding("", "", "jobs"), Reason::InvalidRequest, "binding.exchange"),
        (queue_binding("events", "", ""), Reason::InvalidRequest, "binding.queue"),
        (queue_binding("events", &"k".repeat(256), "jobs"), Reason::InvalidRequest, "255"),
        (nowhere, Reason::InvalidRequest, "destination"),
    ];

    for (binding, why, mentions) in bindings {
        assert_fails(t.client.bind(binding).await, why, mentions);
    }
    let result = t.client.declare_exchange(exchange_spec("other", "roundabout")).await;
    assert_fails(result, Reason::InvalidRequest, "roundabout");
}

#[tokio::test]
async fn a_plugins_type_of_exchange_works_once_the_profile_lists_it() {
    let mut node = Node::stopped().await;
    node.write("extra.plugins", "rabbitmq_consistent_hash_exchange");
    node.boot().await;
    let vhost = node.vhost().await;
    let settings = r#"brokers.default.exchange_types = ["x-consistent-hash"]"#;
    let t = Fixture::of(Gateway::on(&vhost.url()).settings(settings).start().await, vhost).await;
    t.client.declare("jobs", QueueType::Classic).await;

    t.client.declare_exchange(exchange_spec("shards", "x-consistent-hash")).await.unwrap();
    // To this type, a binding's key is its weight.
    t.client.bind(queue_binding("shards", "1", "jobs")).await.unwrap();

    assert!(is_routed(&t, to_exchange("shards", "any key", "x")).await);
    let unlisted = t.client.declare_exchange(exchange_spec("other", "x-random")).await;
    assert_fails(unlisted, Reason::InvalidRequest, "exchange_types");
}
