//! The broker's certificate: pinning it, and what is said when it is refused.

use std::{fs, time::SystemTime};

use rabbitgate::pb::*;

use super::{authority::DAY, self_signed};
use crate::{profiles::on_broker, replicas::Haproxy, support::*};

/// Starts a gateway whose profile `secure` has these TLS settings, and reaches the broker through
/// a listener that presents broker.pem.
async fn behind_tls(launch: Launch, vhost: &Vhost, tls: &str) -> (Gateway, Haproxy) {
    let pair = ["broker.pem", "broker.key"].map(|name| fs::read(launch.path(name)).unwrap());
    launch.write("pair.pem", pair.concat());
    let port = free_port();
    let terminator = format!(
        "listen tls\n bind 127.0.0.1:{port} ssl crt {}\n server rabbit 127.0.0.1:{}\n",
        launch.path("pair.pem").display(),
        vhost.rabbit.port
    );
    let haproxy = Haproxy::start(&launch.pki, port, &terminator).await;
    let url = vhost.url_via(port).replace("amqp:", "amqps:");
    let profile = format!("brokers.secure = {{ urls = ['{url}'], tls = {{ {tls} }} }}");
    (launch.settings(&profile).start().await, haproxy)
}

/// The caller and the log are both told.
async fn assert_no_handshake(gateway: &Gateway, words: &str) {
    let request = with_deadline(on_broker("secure", to_queue("jobs", "one")), secs(2));
    assert_fails(gateway.client().publish(request).await, Reason::BrokerUnavailable, words);
    gateway.wait_for_log(words).await;
}

#[tokio::test]
async fn a_self_signed_certificate_given_as_the_ca_is_pinned() {
    let vhost = Vhost::new().await;
    let (launch, amqp) = (Gateway::on(&vhost.url()), vhost.amqp().await);
    amqp.declare("jobs", QueueType::Classic).await;
    self_signed(&launch, "broker").await;
    let (gateway, _haproxy) = behind_tls(launch, &vhost, "ca = 'broker.pem'").await;

    gateway.client().publish(on_broker("secure", to_queue("jobs", "one"))).await.unwrap();

    assert_eq!(amqp.drain_bodies("jobs").await, ["one"]);
}

#[tokio::test]
async fn a_pin_does_not_cover_another_certificate_of_the_same_name() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    self_signed(&launch, "broker").await;
    self_signed(&launch, "pinned").await;

    let (gateway, _haproxy) = behind_tls(launch, &vhost, "ca = 'pinned.pem'").await;

    assert_no_handshake(&gateway, "is a CA's own, as `openssl req -x509` makes").await;
}

#[tokio::test]
async fn a_refused_broker_certificate_is_reported_with_the_cause_and_the_cure() {
    let (vhost, pki) = (Vhost::new().await, Pki::new());
    let expired = pki.issue_until(&["ip:127.0.0.1"], SystemTime::now() - DAY);
    let misnamed = pki.issue(&["dns:rabbit.test"]);
    let cases = [
        (Pki::new().server(), "ca.pem", "unknown CA; add the one that issued it to tls.ca"),
        (misnamed.clone(), "ca.pem", "give that name with tls.server_name"),
        (misnamed, "broker.pem", "give that name with tls.server_name"),
        (expired.clone(), "ca.pem", "has expired; renew it"),
        (expired, "broker.pem", "has expired; renew it"),
    ];

    for (cert, trusted, words) in cases {
        let launch = Gateway::on(&vhost.url()).trusting(&pki);
        let launch = launch.file("broker.pem", cert.pem).file("broker.key", cert.key);

        let (gateway, _haproxy) = behind_tls(launch, &vhost, &format!("ca = '{trusted}'")).await;

        assert_no_handshake(&gateway, words).await;
    }
}
