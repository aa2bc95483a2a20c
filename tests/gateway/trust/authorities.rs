//! Whom each CA in `client_ca` may vouch for, and for how long.

use rabbitgate::pb::*;

use super::{Authority, accepting, admits, assert_refused, client_of};
use crate::{support::*, traffic::Bystander};

#[tokio::test]
async fn removing_an_authority_ends_its_connections() {
    let (vhost, leaving) = (Vhost::new().await, Authority::named("leaving"));
    let launch = Gateway::on(&vhost.url());
    launch.write("ca.pem", [launch.pki.ca_pem(), leaving.pem()].concat());
    let t = Fixture::of(launch.start().await, vhost).await;
    let bystander = Bystander::of(&t.gateway).await;
    let client = client_of(&t.gateway, &leaving.client());
    t.amqp.declare("jobs", QueueType::Classic).await;
    client.publish(to_queue("jobs", "job")).await.unwrap();
    let mut consumer = client.consume(from_queue("jobs")).await;
    consumer.next().await;

    t.gateway.write("ca.pem", t.gateway.pki.ca_pem());

    consumer.end().await.unwrap_err();
    t.gateway.wait_for_log("is from an unknown CA").await;
    t.amqp.wait_for_ready("jobs", 1).await;
    // If the first call only finds its connection closed, the second opens a new one.
    for _ in 0..2 {
        client.publish(to_queue("jobs", "refused")).await.unwrap_err();
    }
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["job"]);
    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn a_spiffe_id_must_be_the_only_uri_in_its_certificate() {
    let (vhost, ca) = (Vhost::new().await, Authority::named("ca"));
    let gateway = accepting(&vhost, &[&ca]).start().await;
    let cases = [
        (["spiffe://test/a", "spiffe://test/b"], false),
        (["spiffe://test/a", "urn:test:b"], false),
        (["urn:test:a", "spiffe://test/b"], false),
        (["spiffe://test/a", "dns:b.test"], true),
        (["urn:test:a", "urn:test:b"], true),
    ];

    for (names, admitted) in cases {
        assert_eq!(admits(&gateway, &ca.issue(&names)).await, admitted, "{names:?}");
    }
    gateway.wait_for_log("which SPIFFE forbids; issue it again with one").await;
}

#[tokio::test]
async fn an_authority_that_names_a_trust_domain_vouches_only_for_that_one() {
    let (shop, bank) = (Authority::of_domain("shop"), Authority::of_domain("bank"));
    let vhost = Vhost::new().await;
    let gateway = accepting(&vhost, &[&shop, &bank]).start().await;
    let cases = [
        (&shop, "spiffe://shop/api", true),
        (&bank, "spiffe://bank/api", true),
        (&shop, "spiffe://bank/api", false),
        (&bank, "spiffe://shop/api", false),
        (&shop, "spiffe://shop.bank/api", false),
        (&shop, "dns:api.bank.test", false),
    ];

    for (authority, name, admitted) in cases {
        assert_eq!(admits(&gateway, &authority.issue(&[name])).await, admitted, "{name}");
    }
    gateway.wait_for_log("may not vouch for; have the CA of its own trust domain issue it").await;
}

#[tokio::test]
async fn an_intermediate_is_held_to_the_trust_domain_of_its_root() {
    let (vhost, shop) = (Vhost::new().await, Authority::of_domain("shop"));
    let (intermediate, _) = shop.intermediate("intermediate");

    let gateway = accepting(&vhost, &[&shop, &intermediate]).start().await;

    assert!(admits(&gateway, &intermediate.issue(&["spiffe://shop/api"])).await);
    assert_refused(&gateway, &intermediate.issue(&["spiffe://bank/api"]), "may not vouch").await;
}

#[tokio::test]
async fn a_further_name_that_the_authority_may_not_vouch_for_matches_no_rule() {
    let (shop, unlimited) = (Authority::of_domain("shop"), Authority::named("unlimited"));
    let vhost = Vhost::new().await;
    let launch = accepting(&vhost, &[&shop, &unlimited])
        .settings("clients = [{ identity = 'dns:admin.test', write = ['jobs'] }]");
    let t = Fixture::of(launch.start().await, vhost).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let names = ["spiffe://shop/api", "dns:admin.test"];
    let [denied, allowed] = [&shop, &unlimited].map(|ca| client_of(&t.gateway, &ca.issue(&names)));

    assert_fails(denied.publish(to_queue("jobs", "denied")).await, Reason::AccessDenied, names[0]);
    allowed.publish(to_queue("jobs", "allowed")).await.unwrap();

    assert_eq!(t.amqp.drain_bodies("jobs").await, ["allowed"]);
}

#[tokio::test]
async fn the_settings_can_limit_any_authority() {
    let (own, partner) = (Authority::named("own"), Authority::named("partner"));
    let vhost = Vhost::new().await;
    let limit = "[[server.tls.ca_limits]]\nca = 'partner.pem'\nidentities = ['spiffe://partner/*']";
    let launch = accepting(&vhost, &[&own, &partner]).file("partner.pem", partner.pem());

    let gateway = launch.settings(limit).start().await;

    assert!(admits(&gateway, &partner.issue(&["spiffe://partner/api"])).await);
    assert!(admits(&gateway, &own.client()).await);
    assert_refused(&gateway, &partner.client(), "server.tls.ca_limits").await;
}
