//! The commands that need no client certificate.

use super::Shell;
use crate::support::*;

#[tokio::test]
async fn health_tells_serving_from_not_serving_from_unreachable() {
    let gateway =
        Gateway::on(&format!("amqp://guest:guest@127.0.0.1:{}", free_port())).start_unready().await;
    let shell = Shell::for_port(gateway.port);
    let health = |port: u16, service: &str| {
        format!("rabbitgate health --admin 127.0.0.1:{port} --service '{service}'")
    };

    assert_eq!(shell.ok(&health(gateway.admin_port, "liveness")).await, "SERVING\n");
    assert_eq!(
        shell.run(&health(gateway.admin_port, "")).await.exits(1, "").stdout,
        "NOT_SERVING\n"
    );
    shell.run(&health(gateway.admin_port, "nonsense")).await.exits(66, "nonsense");
    shell.run(&health(gateway.port, "")).await.exits(69, "mTLS port");
    shell.run(&health(free_port(), "")).await.exits(69, "nothing is listening");

    let listen = format!("RABBITGATE_SERVER__ADMIN_LISTEN=127.0.0.1:{}", gateway.admin_port);
    shell.ok(&format!("{listen} rabbitgate health --service liveness")).await;
}

#[tokio::test]
async fn config_check_shows_the_effective_settings_without_secrets() {
    let launch = Gateway::on("amqp://app:marker-password@127.0.0.1:5672");
    let shell = Shell::for_port(launch.port);
    let check =
        format!("rabbitgate config check --config '{}'", launch.path("rabbitgate.toml").display());

    let shown = shell.ok(&format!("RABBITGATE_SERVER__DRAIN_TIME=7s {check}")).await;
    let settings: toml::Table = shown.parse().unwrap();
    assert_eq!(settings["server"]["drain_time"].as_str(), Some("7s"));
    assert_eq!(settings["limits"]["default_prefetch"].as_integer(), Some(32));
    assert!(!shown.contains("marker-password"), "{shown}");

    launch.write("server.key", launch.pki.server().key);
    shell.run(&check).await.exits(78, "key");
    let _launch = launch.settings("server.lisen = 1");
    shell.run(&check).await.exits(78, "lisen");
}

#[tokio::test]
async fn completions_load_in_bash() {
    let shell = Shell::for_port(free_port());
    shell.ok("rabbitgate completions bash > script").await;
    assert!(
        shell
            .ok("bash -c 'source ./script && complete -p rabbitgate'")
            .await
            .contains("-F _rabbitgate")
    );
}
