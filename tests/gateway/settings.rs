//! Settings from the file and the environment, and the logs that they shape.

use std::fs;

use rabbitgate::pb::*;
use serde_json::Value;

use crate::support::*;

/// For a gateway that is not meant to start.
fn unstarted() -> Launch {
    Gateway::on(&format!("amqp://guest:guest@127.0.0.1:{}", Rabbit::shared().port))
}

#[track_caller]
fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "no mention of {word:?} in:\n{message}");
    }
}

#[tokio::test]
async fn without_tls_files_it_refuses_to_start_and_shows_the_lines_to_add() {
    let message = unstarted().without("server.tls").refusal().await;
    assert_mentions(&message, &["[server.tls]", "cert = ", "key = ", "client_ca = "]);
}

#[tokio::test]
async fn without_a_client_rule_it_refuses_to_start_and_shows_the_lines_to_add() {
    let message = unstarted().without("clients").refusal().await;
    assert_mentions(&message, &["[[clients]]", "identity = ", "write = "]);
}

#[tokio::test]
async fn a_bad_setting_is_named() {
    let cases = [
        ("server.lisen = '127.0.0.1:1'", "lisen"),
        ("brokers.default.hartbeat = '5s'", "hartbeat"),
        ("clients = [{ identity = 'x', wirte = ['*'] }]", "wirte"),
        ("clients = [{ identity = 'x', write = ['[open'] }]", "clients[0]"),
        ("clients = [{ write = ['*'] }]", "clients[0]: identity is missing"),
        ("server.listen = 'nowhere'", "listen"),
        ("server.drain_time = 'soon'", "drain_time"),
        ("limits.message_bytes = '5 parsecs'", "message_bytes"),
        ("limits.header_depth = 17", "header_depth"),
        ("brokers.default.urls = ['http://127.0.0.1']", "brokers.default"),
        ("server.tls.cert = 'absent.pem'", "absent.pem"),
        ("server.tls.key = 'ca.pem'", "ca.pem"),
    ];

    for (settings, name) in cases {
        assert_mentions(&unstarted().settings(settings).refusal().await, &[name]);
    }
    let misspelled = unstarted().env("RABBITGATE_SERVER__LISEN", "127.0.0.1:1");
    assert_mentions(&misspelled.refusal().await, &["lisen"]);
}

#[tokio::test]
async fn a_file_that_is_not_toml_is_refused_with_its_line() {
    let message = unstarted().file("rabbitgate.toml", "[server]\n\nlisten = \n").refusal().await;
    assert_mentions(&message, &["rabbitgate.toml", "line 3"]);
}

#[tokio::test]
async fn files_saved_on_windows_are_read() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    for name in ["rabbitgate.toml", "ca.pem", "server.pem", "server.key"] {
        let text = fs::read_to_string(launch.path(name)).unwrap();
        launch.write(name, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }

    let gateway = launch.start().await;

    assert!(gateway.client().serving("broker").await.unwrap());
}

#[tokio::test]
async fn the_environment_overrides_the_file() {
    let (vhost, port) = (Vhost::new().await, free_port());
    let gateway = unstarted()
        .settings("limits.message_bytes = 1000")
        .env("RABBITGATE_LIMITS__MESSAGE_BYTES", "10")
        .env("RABBITGATE_SERVER__LISTEN", &format!("127.0.0.1:{port}"))
        .env("RABBITGATE_BROKERS__DEFAULT__URLS", &vhost.url())
        // A client's variable, which a developer's shell has too.
        .env("RABBITGATE_ADDRESS", "localhost:1")
        .start()
        .await;
    let client = Client::new(tls_endpoint(port, &gateway.pki, Some(&gateway.pki.client("a"))));

    client.declare("jobs", QueueType::Classic).await;

    assert_eq!(vhost.describe("queues", "jobs").await["name"], "jobs");
    assert_fails(client.publish(to_queue("jobs", [0; 11])).await, Reason::TooLarge, "10");
}

#[tokio::test]
async fn the_environment_alone_is_enough_or_names_the_file() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    let path = |name| launch.path(name).display().to_string();
    let rule = "[{ identity = 'spiffe://test/*', configure = ['*'] }]";
    let alone = vec![
        ("RABBITGATE_SERVER__LISTEN", format!("127.0.0.1:{}", launch.port)),
        ("RABBITGATE_SERVER__ADMIN_LISTEN", "127.0.0.1:0".into()),
        ("RABBITGATE_SERVER__TLS__CERT", path("server.pem")),
        ("RABBITGATE_SERVER__TLS__KEY", path("server.key")),
        ("RABBITGATE_SERVER__TLS__CLIENT_CA", path("ca.pem")),
        ("RABBITGATE_BROKERS__DEFAULT__URLS", vhost.url()),
        ("RABBITGATE_CLIENTS", rule.into()),
        ("RABBITGATE_LOG__LEVEL", "error".into()),
    ];
    let named = vec![
        ("RABBITGATE_CONFIG", path("rabbitgate.toml")),
        ("RABBITGATE_LOG__LEVEL", "error".into()),
    ];

    for variables in [alone, named] {
        let _gateway = Process::spawn(rabbitgate_command().arg("serve").envs(variables));
        let cert = launch.pki.client("a");
        let client = Client::new(tls_endpoint(launch.port, &launch.pki, Some(&cert)));
        eventually("readiness", async || client.serving("").await.unwrap_or(false)).await;
        client.declare("jobs", QueueType::Classic).await;
    }
}

#[tokio::test]
async fn port_zero_takes_a_free_port_and_logs_it() {
    let vhost = Vhost::new().await;
    let gateway = Gateway::on(&vhost.url()).settings("server.listen = '127.0.0.1:0'").start().await;

    let listening = gateway.wait_for_log("listening").await;

    assert_eq!(listening["admin_listen"], format!("127.0.0.1:{}", gateway.admin_port));
    let address: std::net::SocketAddr = listening["listen"].as_str().unwrap().parse().unwrap();
    let endpoint = tls_endpoint(address.port(), &gateway.pki, Some(&gateway.pki.client("a")));
    assert!(Client::new(endpoint).serving("liveness").await.unwrap());
}

#[tokio::test]
async fn json_logs_are_one_flat_object_to_a_line() {
    let mut t = Fixture::with("log.level = 'debug'").await;
    t.client.declare("jobs", QueueType::Classic).await;
    assert!(t.gateway.stop().await.success());

    assert_eq!(t.gateway.wait_for_log("listening").await["level"], "INFO");
    for line in t.gateway.logs().lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        assert!(
            ["timestamp", "level", "message"].iter().all(|key| event[key].is_string()),
            "{line}"
        );
    }
}

#[tokio::test]
async fn logs_are_plain_text_by_default_and_obey_the_level() {
    let vhost = Vhost::new().await;
    let mut usual = Gateway::on(&vhost.url()).without("log").start().await;
    let mut quiet = Gateway::on(&vhost.url()).settings("log.level = 'error'").start().await;
    usual.stop().await;
    quiet.stop().await;

    let logs = usual.logs();
    assert_mentions(&logs, &["INFO", "listening", &format!("127.0.0.1:{}", usual.port)]);
    assert!(!logs.starts_with('{') && !logs.contains('\u{1b}'), "{logs}");
    assert_eq!(quiet.logs(), "");
}

#[tokio::test]
async fn it_runs_as_many_worker_threads_as_it_is_told() {
    let threads_with = async |workers: usize| {
        Fixture::with(&format!("server.threads = {workers}")).await.gateway.process.threads()
    };

    let (few, many) = (threads_with(1).await, threads_with(40).await);

    assert!(few < 20 && many > 40, "{few} and {many} threads");
}
