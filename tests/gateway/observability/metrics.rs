use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use rabbitgate::pb::*;

use super::ONLY_MINE;
use crate::support::*;

#[tokio::test]
async fn publishes_deliveries_and_settlements_are_counted() {
    let t = Fixture::with(ONLY_MINE).await;
    t.client.declare("mine", QueueType::Classic).await;
    t.client
        .publish_batch(["mine", "mine", "mine-missing", "theirs"].map(|queue| to_queue(queue, "x")))
        .await;
    for (series, value) in [
        (r#"publishes_total{outcome="ok"}"#, 2.0),
        (r#"publishes_total{outcome="unroutable"}"#, 1.0),
        (r#"publishes_total{outcome="access_denied"}"#, 1.0),
        ("denials_total", 1.0),
        ("client_connections", 1.0),
    ] {
        t.gateway.wait_for_metric(series, value).await;
    }
    assert!(t.gateway.metric("confirm_seconds_count").await >= 1.0);

    let mut consumer = t.client.consume(from_queue("mine")).await;
    let deliveries = consumer.take(2).await;
    for (series, value) in
        [("consumers", 1.0), ("deliveries_total", 2.0), ("unsettled_deliveries", 2.0)]
    {
        t.gateway.wait_for_metric(series, value).await;
    }

    t.client.ack([&deliveries[0]]).await.unwrap();
    t.client.nack([&deliveries[1]], NackAction::Reject).await.unwrap();
    drop(consumer);
    for (series, value) in [
        (r#"settlements_total{action="ack"}"#, 1.0),
        (r#"settlements_total{action="reject"}"#, 1.0),
        ("unsettled_deliveries", 0.0),
        ("consumers", 0.0),
    ] {
        t.gateway.wait_for_metric(series, value).await;
    }

    let page = t.gateway.http("/metrics").await.1;
    assert!(!page.contains("mine") && !page.contains("spiffe"), "a caller chose a label:\n{page}");
}

#[tokio::test]
async fn an_outage_shows_in_the_broker_and_outbox_metrics() {
    let vhost = Vhost::new().await;
    vhost.amqp().await.declare("jobs", QueueType::Classic).await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let gateway = Gateway::on(&vhost.url_via(relay.port))
        .settings(r#"server.data_dir = "data""#)
        .start()
        .await;
    let connected = r#"broker_connected{broker="default"}"#;
    gateway.wait_for_metric(connected, 1.0).await;

    relay.refuse();
    gateway.wait_for_metric(connected, 0.0).await;
    let stored = PublishRequest { guarantee: Guarantee::Stored.into(), ..to_queue("jobs", "x") };
    gateway.client().publish(stored).await.unwrap();
    gateway.wait_for_metric("outbox_messages", 1.0).await;
    for series in ["broker_reconnect_attempts_total", "outbox_bytes", "outbox_oldest_age_seconds"] {
        eventually(series, async || gateway.metric(series).await > 0.0).await;
    }

    relay.restore();
    for (series, value) in
        [(connected, 1.0), ("outbox_messages", 0.0), ("outbox_oldest_age_seconds", 0.0)]
    {
        gateway.wait_for_metric(series, value).await;
    }
    assert!(gateway.metric("broker_latest_reconnect_attempts").await >= 1.0);
}

#[tokio::test]
async fn certificate_expiry_follows_the_file() {
    let t = Fixture::new().await;
    let expiry = (SystemTime::now() + secs(3600)).duration_since(UNIX_EPOCH).unwrap().as_secs();
    let renewed = t.gateway.pki.issue_until(&["dns:localhost"], UNIX_EPOCH + secs(expiry));
    t.gateway.write("server.pem", renewed.pem);
    t.gateway.write("server.key", renewed.key);
    let series = r#"certificate_expiry_timestamp_seconds{certificate="server"}"#;
    t.gateway.wait_for_metric(series, expiry as f64).await;
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_')
}

fn metrics_named_under(path: &Path) -> BTreeSet<String> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.flat_map(|entry| metrics_named_under(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    words(&text).filter(|word| word.starts_with("rabbitgate_")).map(str::to_owned).collect()
}

/// A counter that has no labels yet appears only in its TYPE line, and there without `_total`.
fn series_name(line: &str) -> Option<String> {
    match line.strip_prefix("# TYPE ").and_then(|rest| rest.split_once(' ')) {
        Some((name, "counter")) => Some(format!("{name}_total")),
        Some((name, "gauge")) => Some(name.to_owned()),
        _ => words(line).next().map(str::to_owned),
    }
}

#[tokio::test]
async fn every_metric_in_the_dashboard_and_alerts_exists() {
    let vhost = Vhost::new().await;
    // One metric is served only with a revocation list.
    let launch = Gateway::on(&vhost.url()).settings("server.tls.crl = 'crl.pem'");
    launch.write("crl.pem", launch.pki.crl(&[]));
    let page = launch.start().await.http("/metrics").await.1;
    let exported: BTreeSet<_> = page.lines().filter_map(series_name).collect();
    let named = metrics_named_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy"));
    assert!(named.contains("rabbitgate_publishes_total"), "{named:?}");
    let missing: Vec<_> = named.difference(&exported).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
