//! Variables: which setting each one changes, and what is said of the rest.

use super::{check, unstarted};
use crate::support::*;

#[tokio::test]
async fn a_variable_with_one_underscore_for_a_dot_is_refused_with_its_right_name() {
    for (written, value, meant) in [
        ("RABBITGATE_SERVER_LISTEN", "127.0.0.1:0", "RABBITGATE_SERVER__LISTEN"),
        ("RABBITGATE_LOG_LEVEL", "debug", "RABBITGATE_LOG__LEVEL"),
        ("RABBITGATE_LIMITS_MESSAGE_BYTES", "10", "RABBITGATE_LIMITS__MESSAGE_BYTES"),
    ] {
        check(&unstarted(""), &[(written, value)]).await.assert_refused(&[written, meant]);
    }
}

#[tokio::test]
async fn a_variable_that_means_nothing_is_named_in_a_warning() {
    let vhost = Vhost::new().await;

    let gateway = Gateway::on(&vhost.url()).env("RABBITGATE_LISTEN", "127.0.0.1:0").start().await;

    assert_eq!(gateway.wait_for_log("RABBITGATE_LISTEN is not a setting").await["level"], "WARN");
}

#[tokio::test]
async fn the_variables_that_kubernetes_makes_for_a_service_are_harmless() {
    let launch = unstarted("");
    let links = [
        ("RABBITGATE_PORT", "tcp://127.0.0.1:50051"),
        ("RABBITGATE_PORT_50051_TCP", "tcp://127.0.0.1:50051"),
        ("RABBITGATE_PORT_50051_TCP_ADDR", "127.0.0.1"),
        ("RABBITGATE_PORT_50051_TCP_PORT", "50051"),
        ("RABBITGATE_PORT_50051_TCP_PROTO", "tcp"),
        ("RABBITGATE_SERVICE_HOST", "127.0.0.1"),
        ("RABBITGATE_SERVICE_PORT", "50051"),
        ("RABBITGATE_SERVICE_PORT_GRPC", "50051"),
        // A Service called rabbitgate-server gives names that start like settings.
        ("RABBITGATE_SERVER_PORT", "tcp://127.0.0.1:50051"),
        ("RABBITGATE_SERVER_SERVICE_HOST", "127.0.0.1"),
    ];

    let checked = check(&launch, &links).await;

    assert_eq!(checked.settings(), check(&launch, &[]).await.settings());
    assert_eq!(checked.said, "");
}

#[tokio::test]
async fn a_variable_changes_the_table_whose_name_has_dashes_or_capitals() {
    let launch = unstarted(
        "brokers.eu-west.hosts = ['127.0.0.1']\npublishers.OrderEvents.exchange = 'orders'",
    );
    let variables = [
        ("RABBITGATE_BROKERS__EU_WEST__HEARTBEAT", "7s"),
        ("RABBITGATE_PUBLISHERS__ORDEREVENTS__EXCHANGE", "changed"),
    ];

    let settings = check(&launch, &variables).await.settings();

    assert_eq!(settings["brokers"]["eu-west"]["heartbeat"].as_str(), Some("7s"));
    assert_eq!(settings["publishers"]["OrderEvents"]["exchange"].as_str(), Some("changed"));
    let tables = ["brokers", "publishers"].map(|kind| settings[kind].as_table().unwrap().len());
    assert_eq!(tables, [2, 1]);
}

#[tokio::test]
async fn a_variable_that_fits_two_tables_is_refused() {
    let launch = unstarted("publishers = { eu-west.exchange = 'a', eu_west.exchange = 'b' }");
    let variable = "RABBITGATE_PUBLISHERS__EU_WEST__EXCHANGE";

    check(&launch, &[(variable, "c")]).await.assert_refused(&[variable, "eu-west", "eu_west"]);
}

#[tokio::test]
async fn a_variable_for_text_keeps_its_spelling() {
    let launch = unstarted("publishers.events.exchange = 'events'");

    for text in ["1.10", "1e5", "007", "TRUE"] {
        let checked = check(&launch, &[("RABBITGATE_PUBLISHERS__EVENTS__ROUTING_KEY", text)]).await;

        assert_eq!(checked.settings()["publishers"]["events"]["routing_key"].as_str(), Some(text));
    }
}

#[tokio::test]
async fn a_variable_with_a_misleading_value_is_refused_by_name() {
    let launch = unstarted("publishers.events.exchange = 'events'");

    for (variable, value, advice) in [
        ("RABBITGATE_PUBLISHERS__EVENTS__PERSISTENT", "1", "delivery mode 1 is false"),
        ("RABBITGATE_SERVER__DRAIN_TIME", "5M", "ambiguous"),
    ] {
        check(&launch, &[(variable, value)]).await.assert_refused(&[variable, advice]);
    }
}
