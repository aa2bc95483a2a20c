//! Mutual TLS, and the identity in a certificate.

use std::time::SystemTime;

use rabbitgate::pb::*;
use tonic::{Code, transport::Endpoint};

use crate::support::*;

#[tokio::test]
async fn only_a_current_certificate_from_the_client_ca_gets_a_connection() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let (port, pki) = (t.gateway.port, &t.gateway.pki);
    let expired = pki.issue_until(&["spiffe://test/client"], SystemTime::now() - secs(3600));
    let plaintext = Endpoint::from_shared(format!("http://127.0.0.1:{port}")).unwrap();
    let strangers = [
        ("no certificate", Client::new(tls_endpoint(port, pki, None))),
        ("another CA", t.gateway.client_with(&Pki::new().client("client"))),
        ("expired", t.gateway.client_with(&expired)),
        ("no TLS", Client::new(plaintext)),
    ];

    for (who, client) in strangers {
        assert!(client.publish(to_queue("jobs", who)).await.is_err(), "{who} published");
        assert!(client.serving("").await.is_err(), "{who} got an answer");
    }

    t.client.publish(to_queue("jobs", "welcome")).await.unwrap();
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["welcome"]);
}

#[tokio::test]
async fn an_identity_with_no_rule_is_denied_everything_but_health() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let name = "spiffe://elsewhere/stranger";
    let stranger = t.gateway.client_with(&t.gateway.pki.issue(&[name]));

    let denial = stranger.publish(to_queue("jobs", "x")).await;

    assert_eq!(assert_fails(denial, Reason::AccessDenied, name).code(), Code::PermissionDenied);
    assert_fails(stranger.try_consume(from_queue("jobs")).await, Reason::AccessDenied, name);
    assert_fails(stranger.get_queue("jobs").await, Reason::AccessDenied, name);
    assert!(stranger.serving("liveness").await.unwrap());
    assert_eq!(t.amqp.ready("jobs").await, 0);
}

#[tokio::test]
async fn rules_match_any_san_and_the_common_name_only_where_there_is_none() {
    let t = Fixture::with(
        r#"clients = [
            { identity = "spiffe://shop/orders/*", write = ["jobs"] },
            { identity = "dns:*.shop.test", write = ["jobs"] },
            { identity = "cn:legacy", write = ["jobs"] },
        ]"#,
    )
    .await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let cases: [(&[&str], bool); 8] = [
        (&["spiffe://shop/orders/api"], true),
        (&["spiffe://shop/billing/api"], false),
        (&["spiffe://shop/billing/api", "dns:api.shop.test"], true),
        (&["dns:api.shop.test.elsewhere.test"], false),
        (&["cn:legacy"], true),
        (&["cn:legacy", "dns:elsewhere.test"], false),
        (&["cn:legacy", "ip:127.0.0.1"], false),
        (&["cn:spiffe://shop/orders/api"], false),
    ];

    for (names, allowed) in cases {
        let client = t.gateway.client_with(&t.gateway.pki.issue(names));
        let result = client.publish(to_queue("jobs", "x")).await;
        assert_eq!(result.is_ok(), allowed, "{names:?}: {result:?}");
    }
}

#[tokio::test]
async fn a_renewed_certificate_still_owns_its_deliveries() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.publish("jobs", "x").await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let delivery = consumer.next().await;

    let renewed = t.gateway.pki.issue(&["spiffe://test/client", "dns:added.test"]);

    t.gateway.client_with(&renewed).ack([&delivery]).await.unwrap();
}
