//! Certificates, revocations and rules that change under open connections.

use std::{fs, os::unix::fs::symlink, time::SystemTime};

use rabbitgate::pb::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{support::*, traffic::Bystander};

/// Points the folder `current` at a new set of files in one step, as Kubernetes does.
fn mount(launch: &Launch, authorities: &str, cert: &str, key: &str) {
    let version = unique("version");
    fs::create_dir(launch.path(&version)).unwrap();
    for (name, pem) in [("ca.pem", authorities), ("cert", cert), ("key", key)] {
        fs::write(launch.path(&version).join(name), pem).unwrap();
    }
    symlink(version, launch.path("next")).unwrap();
    fs::rename(launch.path("next"), launch.path("current")).unwrap();
}

/// Whether a new connection works, with the server's and the client's certificate from these.
async fn connects(gateway: &Gateway, server_from: &Pki, client_from: &Pki) -> bool {
    let endpoint = tls_endpoint(gateway.port, server_from, Some(&client_from.client("client")));
    Client::new(endpoint).serving("").await.is_ok()
}

async fn wait_for_failed_reload(gateway: &Gateway) {
    eventually("a failed reload", async || gateway.metric("reload_failures_total").await > 0.0)
        .await;
}

/// A consumer of the new queue "jobs" that holds its only message.
async fn holding_a_job(t: &Fixture, client: &Client) -> (Consumer, Delivery) {
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.publish("jobs", "job").await;
    let mut consumer = client.consume(from_queue("jobs")).await;
    let job = consumer.next().await;
    (consumer, job)
}

async fn assert_job_returns_and_calls_fail(t: &Fixture, client: &Client) {
    t.amqp.wait_for_ready("jobs", 1).await;
    // If the first call only finds its connection closed, the second opens a new one.
    for _ in 0..2 {
        client.publish(to_queue("jobs", "refused")).await.unwrap_err();
    }
    assert_eq!(t.amqp.drain_bodies("jobs").await, ["job"]);
}

#[tokio::test]
async fn swapping_certificate_key_and_ca_changes_only_new_handshakes() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url()).settings(
        r#"server.tls = { cert = "current/cert", key = "current/key", client_ca = "current/ca.pem" }"#,
    );
    let (old, new) = (launch.pki.clone(), Pki::new());
    let (old_server, new_server) = (old.server(), new.server());
    mount(&launch, &old.ca_pem(), &old_server.pem, &old_server.key);
    let gateway = launch.start().await;
    let bystander = Bystander::of(&gateway).await;

    let both = old.ca_pem() + &new.ca_pem();
    mount(&gateway, &both, &new_server.pem, &old_server.key);
    wait_for_failed_reload(&gateway).await;
    assert!(connects(&gateway, &old, &old).await, "a bad pair keeps the old set");
    assert!(!connects(&gateway, &old, &new).await, "the CA of a bad set is not used either");

    mount(&gateway, &both, &new_server.pem, &new_server.key);
    eventually("the new set to be in use", async || connects(&gateway, &new, &new).await).await;
    assert!(!connects(&gateway, &old, &new).await, "the old server certificate is still in use");

    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn revoking_a_certificate_ends_its_connections() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url()).settings(r#"server.tls.crl = "crl.pem""#);
    launch.write("crl.pem", launch.pki.crl(&[]));
    let t = Fixture::of(launch.start().await, vhost).await;
    let bystander = Bystander::of(&t.gateway).await;
    let cert = t.gateway.pki.client("revoked");
    let client = t.gateway.client_with(&cert);
    let (mut consumer, _) = holding_a_job(&t, &client).await;

    t.gateway.write("crl.pem", t.gateway.pki.crl(&[&cert]));

    consumer.end().await.unwrap_err();
    assert_job_returns_and_calls_fail(&t, &client).await;
    let reissued = t.gateway.client_as("revoked");
    reissued.publish(to_queue("jobs", "with a new certificate")).await.unwrap();
    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn a_certificate_that_expires_ends_its_connections() {
    let t = Fixture::new().await;
    let bystander = Bystander::of(&t.gateway).await;
    let expiry = SystemTime::now() + secs(6);
    let client =
        t.gateway.client_with(&t.gateway.pki.issue_until(&["spiffe://test/expiring"], expiry));
    let (mut consumer, _) = holding_a_job(&t, &client).await;

    consumer.end().await.unwrap_err();
    // Certificates keep whole seconds.
    assert!(SystemTime::now() + secs(1) >= expiry, "it was cut off early");

    assert_job_returns_and_calls_fail(&t, &client).await;
    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn taking_away_a_rule_stops_calls_and_open_streams() {
    let mut t = Fixture::new().await;
    let bystander = Bystander::of(&t.gateway).await;
    let (mut consumer, _) = holding_a_job(&t, &t.client).await;
    t.amqp.declare("results", QueueType::Classic).await;
    let result = |body: &str| PublishStreamRequest { requests: vec![to_queue("results", body)] };
    let (requests, outgoing) = mpsc::channel(1);
    requests.send(result("allowed")).await.unwrap();
    let opened = t.client.publisher().publish_stream(ReceiverStream::new(outgoing)).await;
    let mut responses = opened.unwrap().into_inner();
    verdict(responses.message().await.unwrap().unwrap().results.remove(0)).unwrap();

    t.gateway.reconfigure(
        r#"clients = [{ identity = "spiffe://test/bystander", write = ["*"], read = ["*"] }]"#,
    );

    assert_fails(consumer.end().await, Reason::AccessDenied, "");
    assert_fails(t.client.get_queue("jobs").await, Reason::AccessDenied, "");
    // The stream may have ended already, or may refuse each message.
    let _ = requests.send(result("denied")).await;
    let refusal = match within(PATIENCE, "a refusal", responses.message()).await {
        Ok(response) => verdict(response.unwrap().results.remove(0)).unwrap_err().reason(),
        Err(status) => reason(&status),
    };
    assert_eq!(refusal, Reason::AccessDenied);
    assert_job_returns_and_calls_fail(&t, &t.client).await;
    assert_eq!(t.amqp.drain_bodies("results").await, ["allowed"]);
    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn a_settings_file_that_cannot_be_used_leaves_the_old_rules() {
    let t = Fixture::new().await;
    let (_consumer, job) = holding_a_job(&t, &t.client).await;

    t.gateway.write("rabbitgate.toml", "[[clients]\n");
    wait_for_failed_reload(&t.gateway).await;

    t.client.ack([&job]).await.unwrap();
    t.gateway.client_as("newcomer").publish(to_queue("jobs", "allowed")).await.unwrap();
}

#[tokio::test]
async fn a_broken_settings_file_does_not_bring_back_the_first_ca() {
    let mut t = Fixture::new().await;
    let (old, new) = (t.gateway.pki.clone(), Pki::new());
    t.gateway.write("new-ca.pem", new.ca_pem());
    t.gateway.reconfigure("server.tls.client_ca = 'new-ca.pem'");
    eventually("the new CA to be in use", async || connects(&t.gateway, &old, &new).await).await;

    t.gateway.reconfigure("server.no_such_setting = true");
    wait_for_failed_reload(&t.gateway).await;

    assert!(!connects(&t.gateway, &old, &old).await);
}
