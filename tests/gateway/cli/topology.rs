use serde_json::{Value, json};

use super::Shell;
use crate::support::*;

async fn with_listing() -> (Fixture, Shell) {
    let url = Rabbit::shared().management_url();
    let t = Fixture::with(&format!("brokers.default.management_url = {url:?}")).await;
    let shell = Shell::for_gateway(&t.gateway);
    (t, shell)
}

#[tokio::test]
async fn a_queue_is_declared_counted_listed_purged_and_deleted() {
    let (t, shell) = with_listing().await;
    shell
        .ok("rabbitgate queue declare jobs --type classic --message-ttl 1h --max-priority 4")
        .await;
    let arguments = t.vhost.describe("queues", "jobs").await["arguments"].clone();
    assert_eq!(
        (&arguments["x-message-ttl"], &arguments["x-max-priority"]),
        (&json!(3_600_000), &json!(4))
    );
    shell.run("rabbitgate queue declare jobs --type quorum").await.exits(73, "CONFLICT");

    t.amqp.fill("jobs", 2).await;
    assert_eq!(
        shell.ok("rabbitgate queue get jobs").await,
        "NAME  READY  CONSUMERS\njobs  2      0\n"
    );
    let listed = shell.json_lines("rabbitgate queue list --format jsonl").await;
    assert_eq!(
        (listed.len(), &listed[0]["name"], &listed[0]["type"]),
        (1, &json!("jobs"), &json!("classic"))
    );

    shell.run("rabbitgate queue delete jobs").await.exits(73, "CONFLICT");
    assert!(shell.ok("rabbitgate queue purge jobs").await.ends_with("discarded: 2\n"));
    shell.ok("rabbitgate queue delete jobs").await;
    shell.run("rabbitgate queue get jobs").await.exits(66, "NOT_FOUND");
}

#[tokio::test]
async fn a_binding_routes_until_it_is_removed() {
    let (t, shell) = with_listing().await;
    shell
        .ok("rabbitgate queue declare pdfs; rabbitgate exchange declare reports --type headers")
        .await;
    assert!(shell.ok("rabbitgate exchange list").await.contains("\nreports "));

    shell.ok("rabbitgate bind -e reports -q pdfs -H format=pdf --any").await;
    let listed = shell.json_lines("rabbitgate bindings list -e reports --format jsonl").await;
    let arguments = json!({"format": "pdf", "x-match": "any"});
    assert_eq!((&listed[0]["queue"], &listed[0]["arguments"]), (&json!("pdfs"), &arguments));
    shell.ok("rabbitgate publish -e reports -H format=pdf routed").await;
    assert_eq!(t.amqp.drain_bodies("pdfs").await, ["routed"]);

    shell.ok("rabbitgate unbind -e reports -q pdfs -H format=pdf --any").await;
    shell.run("rabbitgate publish -e reports -H format=pdf lost").await.exits(67, "UNROUTABLE");
    shell.ok("rabbitgate exchange delete reports").await;
    assert_eq!(t.vhost.describe("exchanges", "reports").await, Value::Null);
}

#[tokio::test]
async fn names_in_listings_and_errors_are_escaped() {
    let (t, shell) = with_listing().await;
    t.amqp.declare_with("a\u{1b}[2J", amqp_table([])).await;
    assert!(shell.ok("rabbitgate queue list").await.contains(r"a\u001b[2J"));
    let outcome = shell.run("rabbitgate queue get 'b\u{1b}[2J'").await.exits(66, "[2J");
    assert!(!outcome.stderr.contains('\u{1b}'), "{:?}", outcome.stderr);
}
