//! The three verbs, and every way of routing around them.

use std::fmt::Debug;

use rabbitgate::pb::{binding::Destination, *};
use tonic::Status;

use crate::support::*;

/// The client has only this rule. A topic exchange and a queue exist under each of the names.
async fn under_rule(rule: &str, names: &[&str]) -> Fixture {
    let t = Fixture::with(&format!("[[clients]]\nidentity = 'spiffe://test/*'\n{rule}")).await;
    for name in names {
        t.amqp.declare(name, QueueType::Classic).await;
        t.amqp.declare_exchange(name, "topic").await;
    }
    t
}

/// Everything on names that start with "mine", and nothing on "secret".
async fn tenant() -> Fixture {
    let rule = "configure = ['mine*']\nwrite = ['mine*']\nread = ['mine*']";
    under_rule(rule, &["mine", "secret"]).await
}

#[track_caller]
fn assert_denied(result: Result<impl Debug, Status>, name: &str) {
    assert_fails(result, Reason::AccessDenied, name);
}

#[tokio::test]
async fn each_verb_allows_its_own_calls_and_no_others() {
    let rule = "configure = ['configure']\nwrite = ['write']\nread = ['read']";
    let names = ["configure", "write", "read", "none"];
    let t = under_rule(rule, &names).await;
    let mut topology = t.client.topology();

    for name in names {
        let purge = PurgeQueueRequest { name: name.into(), broker: None };
        let delete_queue = DeleteQueueRequest { name: name.into(), force: true, broker: None };
        let delete_exchange =
            DeleteExchangeRequest { name: name.into(), force: true, broker: None };
        let pull = PullRequest { queue: name.into(), ..Default::default() };
        let routed = PublishRequest { allow_unroutable: true, ..to_exchange(name, "", "x") };
        let queue = queue_spec(name, QueueType::Classic);
        assert_eq!(t.client.get_queue(name).await.is_ok(), name != "none");

        let calls = [
            ("write", t.client.publish(to_queue(name, "x")).await.err()),
            ("write", t.client.publish(routed).await.err()),
            ("read", t.client.try_consume(from_queue(name)).await.err()),
            ("read", t.client.consumer().pull(pull).await.err()),
            ("read", topology.purge_queue(purge).await.err()),
            ("configure", t.client.declare_queue(queue).await.err()),
            ("configure", t.client.declare_exchange(exchange_spec(name, "topic")).await.err()),
            ("configure", topology.delete_queue(delete_queue).await.err()),
            ("configure", topology.delete_exchange(delete_exchange).await.err()),
        ];
        for (index, (verb, failure)) in calls.into_iter().enumerate() {
            let expected = (verb != name).then_some(Reason::AccessDenied);
            assert_eq!(failure.as_ref().map(reason), expected, "call {index} on {name}");
        }
    }
}

#[tokio::test]
async fn a_denial_does_not_reveal_whether_the_name_exists() {
    let t = tenant().await;

    for name in ["secret", "absent"] {
        assert_denied(t.client.get_queue(name).await, name);
        assert_denied(t.client.try_consume(from_queue(name)).await, name);
        assert_denied(t.client.publish(to_exchange(name, "", "x")).await, name);
    }
}

#[tokio::test]
async fn each_message_of_a_batch_is_checked() {
    let t = tenant().await;

    let results = t.client.publish_batch(["mine", "secret"].map(|name| to_queue(name, "x"))).await;

    assert!(results[0].is_ok());
    assert_eq!(results[1].as_ref().unwrap_err().reason(), Reason::AccessDenied);
    assert_eq!(t.amqp.ready("secret").await, 0);
}

#[tokio::test]
async fn cc_and_bcc_cannot_reach_a_forbidden_queue() {
    let t = tenant().await;
    t.amqp.declare("mine.copy", QueueType::Classic).await;

    for header in ["CC", "BCC"] {
        let copied_to = |name| with_header(to_queue("mine", header), header, array([string(name)]));
        assert_denied(t.client.publish(copied_to("secret")).await, "secret");
        t.client.publish(copied_to("mine.copy")).await.unwrap();
    }

    assert_eq!(t.amqp.ready("secret").await, 0);
    assert_eq!(t.amqp.drain_bodies("mine").await, ["CC", "BCC"]);
    assert_eq!(t.amqp.drain_bodies("mine.copy").await, ["CC", "BCC"]);
}

#[tokio::test]
async fn a_binding_needs_read_on_its_source_and_write_on_its_destination() {
    let t = tenant().await;
    let own = queue_binding("mine", "#", "mine");
    let destination = Some(Destination::DestinationExchange("secret".into()));
    let forbidden = [
        queue_binding("secret", "#", "mine"),
        queue_binding("mine", "#", "secret"),
        Binding { destination, ..own.clone() },
    ];

    for binding in forbidden {
        assert_denied(t.client.bind(binding.clone()).await, "secret");
        let unbind = UnbindRequest { binding: Some(binding), broker: None };
        assert_denied(t.client.topology().unbind(unbind).await, "secret");
    }
    t.client.bind(own).await.unwrap();
}

#[tokio::test]
async fn dead_letters_cannot_be_aimed_at_a_forbidden_exchange_or_queue() {
    let t = tenant().await;
    let aimed_at = |name, exchange: &str, key: &str| QueueSpec {
        dead_letter_exchange: Some(exchange.into()),
        dead_letter_routing_key: Some(key.into()),
        ..queue_spec(name, QueueType::Classic)
    };
    let arguments = fields([("x-dead-letter-exchange", string("secret"))]);
    let smuggled = QueueSpec { arguments, ..queue_spec("mine.a", QueueType::Classic) };

    assert_denied(t.client.declare_queue(aimed_at("mine.a", "secret", "key")).await, "secret");
    assert_denied(t.client.declare_queue(aimed_at("mine.a", "", "secret")).await, "secret");
    let result = t.client.declare_queue(smuggled).await;
    assert_fails(result, Reason::InvalidRequest, "x-dead-letter-exchange");

    t.client.declare_queue(aimed_at("mine.a", "mine", "key")).await.unwrap();
    t.client.declare_queue(aimed_at("mine.b", "", "mine")).await.unwrap();
}

#[tokio::test]
async fn an_alternate_exchange_cannot_be_a_forbidden_one() {
    let t = tenant().await;
    let falling_back_to = |name: &str| ExchangeSpec {
        alternate_exchange: Some(name.into()),
        ..exchange_spec("mine.front", "direct")
    };

    assert_denied(t.client.declare_exchange(falling_back_to("secret")).await, "secret");
    t.client.declare_exchange(falling_back_to("mine")).await.unwrap();
}

#[tokio::test]
async fn a_prefix_narrows_a_glob_to_queues_or_to_exchanges() {
    let t = under_rule("write = ['queue:jobs', 'exchange:events']", &["jobs", "events"]).await;
    t.amqp.bind("events", "#", "events").await;

    t.client.publish(to_queue("jobs", "x")).await.unwrap();
    t.client.publish(to_exchange("events", "key", "x")).await.unwrap();
    assert_denied(t.client.publish(to_exchange("jobs", "key", "x")).await, "jobs");
    assert_denied(t.client.publish(to_queue("events", "x")).await, "events");
}

#[tokio::test]
async fn routing_keys_narrow_publishes_copies_and_bindings() {
    let rule = "write = ['events']\nread = ['events']\nrouting_keys = ['eu.*']";
    let t = under_rule(rule, &["events"]).await;
    let allowed = to_exchange("events", "eu.order", "x");
    let copied = with_header(allowed.clone(), "CC", array([string("us.order")]));

    t.client.bind(queue_binding("events", "eu.order", "events")).await.unwrap();
    t.client.publish(allowed).await.unwrap();

    assert_denied(t.client.bind(queue_binding("events", "#", "events")).await, "#");
    assert_denied(t.client.publish(to_exchange("events", "us.order", "x")).await, "us.order");
    assert_denied(t.client.publish(copied).await, "us.order");
}

#[tokio::test]
async fn the_gateways_own_names_are_denied_whatever_the_rules_say() {
    let t = Fixture::new().await;
    let name = "rabbitgate.due";
    let spec = queue_spec("jobs", QueueType::Classic);
    let aimed = QueueSpec { dead_letter_exchange: Some(name.into()), ..spec };
    let copied = with_header(to_queue("jobs", "x"), "BCC", array([string(name)]));

    assert_denied(t.client.publish(to_queue(name, "x")).await, name);
    assert_denied(t.client.publish(to_exchange(name, "", "x")).await, name);
    assert_denied(t.client.publish(copied).await, name);
    assert_denied(t.client.try_consume(from_queue(name)).await, name);
    assert_denied(t.client.declare_queue(queue_spec(name, QueueType::Classic)).await, name);
    assert_denied(t.client.declare_queue(aimed).await, name);
    assert_denied(t.client.bind(queue_binding(name, "#", "jobs")).await, name);
}
