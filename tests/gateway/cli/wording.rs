//! A command says only what is known, in the words that its user typed.

use super::{Shell, with_jobs};
use crate::support::*;

#[tokio::test]
async fn unbind_says_whether_there_was_such_a_binding() {
    let url = Rabbit::shared().management_url();
    let t = Fixture::with(&format!("brokers.default.management_url = {url:?}")).await;
    let shell = Shell::for_gateway(&t.gateway);
    shell.ok("rabbitgate queue declare jobs; rabbitgate bind -e amq.direct -q jobs -r paid").await;
    let unbind = |key: &str| format!("rabbitgate unbind -e amq.direct -q jobs -r {key}");
    let absent = "there was no such binding from amq.direct to jobs\n";

    assert_eq!(shell.ok(&unbind("typo")).await, absent);
    assert_eq!(shell.ok(&unbind("paid")).await, "unbound jobs from amq.direct\n");
    assert_eq!(shell.ok(&unbind("paid")).await, absent);
}

#[tokio::test]
async fn without_the_management_api_unbind_does_not_claim_to_have_removed_anything() {
    let (t, shell) = with_jobs().await;
    t.amqp.bind("amq.direct", "paid", "jobs").await;

    let said = shell.ok("rabbitgate unbind -e amq.direct -q jobs -r typo").await;

    assert!(said.contains("does not say whether") && !said.contains("unbound"), "{said}");
}

#[tokio::test]
async fn delete_says_whether_there_was_anything_to_delete() {
    let (t, shell) = with_jobs().await;
    t.amqp.declare_exchange("events", "topic").await;
    t.amqp.fill("jobs", 2).await;

    for (arguments, said) in [
        ("queue delete jobs --force", "deleted queue jobs; messages discarded: 2\n"),
        ("queue delete jobs --force", "there was no queue jobs\n"),
        ("queue delete jobs", "there was no queue jobs\n"),
        ("exchange delete events", "deleted exchange events\n"),
        ("exchange delete events", "there was no exchange events\n"),
        ("exchange delete events --force", "there was no exchange events\n"),
    ] {
        assert_eq!(shell.ok(&format!("rabbitgate {arguments}")).await, said);
    }
}

#[tokio::test]
async fn errors_name_flags_and_not_the_fields_of_the_api() {
    let (t, shell) = with_jobs().await;
    t.amqp.fill("jobs", 1).await;

    for (arguments, code, flag, api_field) in [
        ("queue declare q --max-length 1", 65, "--overflow must be set", "queue.overflow"),
        ("queue declare q --max-priority 256", 65, "--max-priority is 256", "max_priority"),
        ("queue declare q --type quorum --auto-delete", 65, "--auto-delete", "auto_delete"),
        ("queue delete jobs", 73, "set --force", "set force"),
        ("exchange declare e --type wrong", 65, "--type \"wrong\"", "exchange.type"),
        ("bind -e amq.headers -q jobs -H x-match=any", 65, "set --any", "header_match"),
        ("publish -q jobs --priority 256 x", 65, "--priority is 256", "properties"),
        ("publish -q jobs --delay 200h x", 65, "--delay is", ": delay"),
        ("publish -q jobs -H x-rabbitgate-a=1 x", 65, "--header", "message.headers"),
        ("consume -q jobs --charset wrong", 65, "--charset \"wrong\"", ": charset"),
        ("move --from jobs -q jobs --priority 256", 65, "--priority is 256", "properties"),
    ] {
        let said = shell.run(&format!("rabbitgate {arguments}")).await.exits(code, flag).stderr;
        assert!(!said.contains(api_field), "{said}");
    }
}

#[tokio::test]
async fn a_denial_names_the_part_of_the_rule_that_refused_it() {
    let t = Fixture::with(
        "clients = [
            { identity = '*', write = ['events'], routing_keys = ['north.*'] },
            { identity = '*', write = ['remote'], vhosts = ['elsewhere'] },
        ]",
    )
    .await;
    let shell = Shell::for_gateway(&t.gateway);

    for (arguments, obstacle) in [
        ("publish -e events -r south.a x", "the name is allowed, but `routing_keys` does not"),
        ("publish -e other -r north.a x", "`write` does not match the name"),
        ("publish -e remote x", "the name is allowed, but `brokers` or `vhosts` leaves out"),
        ("consume -q jobs", "`read` does not match the name"),
        ("queue declare jobs", "`configure` does not match the name"),
    ] {
        shell.run(&format!("rabbitgate {arguments}")).await.exits(77, obstacle);
    }
}

/// A shell with the files of `certs init` and `certs issue client`, which the gateway gets too.
/// Also gives what `certs issue` printed.
async fn with_development_certificates(launch: &Launch) -> (Shell, String) {
    let shell = Shell::for_port(launch.port);
    shell.ok("rabbitgate certs init").await;
    for name in ["ca.pem", "server.pem", "server.key"] {
        launch.write(name, shell.read(name));
    }
    let said = shell.ok("rabbitgate certs issue client").await;
    (shell, said)
}

#[tokio::test]
async fn the_rule_suggested_at_the_start_admits_a_client_from_certs_issue() {
    let vhost = Vhost::new().await;
    let refusal = Gateway::on(&vhost.url()).without("clients").refusal().await;
    let rule = refusal.split("\n\n").find(|part| part.starts_with("[[clients]]")).unwrap();
    let launch = Gateway::on(&vhost.url()).settings(rule);
    let (shell, _) = with_development_certificates(&launch).await;

    let _gateway = launch.start().await;

    shell.ok("rabbitgate queue declare orders; rabbitgate publish -q orders x").await;
}

#[tokio::test]
async fn certs_issue_and_a_denial_suggest_the_same_identity() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    let (shell, issued) = with_development_certificates(&launch).await;
    let _gateway = launch.start().await;
    let line = r#"identity = "spiffe://rabbitgate.dev/client""#;

    assert!(issued.contains(line), "{issued}");
    shell.run("rabbitgate queue declare orders").await.exits(77, line);
}
