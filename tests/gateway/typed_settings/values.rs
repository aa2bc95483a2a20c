//! Spellings of a value in the settings file.

use super::{check, unstarted};
use crate::support::*;

#[tokio::test]
async fn a_capital_m_in_a_duration_is_refused_as_ambiguous() {
    for (key, text) in [
        ("server.drain_time", "5M"),
        ("server.max_connection_age", "1h 5M"),
        ("brokers.default.confirm_timeout", "5 M"),
        ("publishers.events.expiration", "5M"),
        ("subscriptions.all.defaults.ack_deadline", "5M30s"),
    ] {
        let checked = check(&unstarted(&format!("{key} = '{text}'")), &[]).await;

        checked.assert_refused(&[key, "ambiguous", "m for minutes"]);
    }
}

#[tokio::test]
async fn a_value_of_another_type_is_refused_with_what_to_write() {
    for (key, value, advice) in [
        ("publishers.events.routing_key", "1.10", "put it in quotes"),
        ("publishers.events.routing_key", "true", "put it in quotes"),
        ("publishers.events.routing_key", "2030-01-01", "put it in quotes"),
        ("publishers.events.correlation_id", "1e5", "put it in quotes"),
        ("publishers.events.persistent", "1", "delivery mode 1 is false"),
        ("publishers.events.mqtt_keys", "'yes'", "true or false, without quotes"),
        ("publishers.events.priority", "1.5", "a whole number from 0 to 255"),
        ("publishers.events.priority", "256", "a whole number from 0 to 255"),
        ("publishers.events.expiration", "60000", "with its unit"),
        ("brokers.default.password", "0x10", "put it in quotes"),
        ("brokers.default.heartbeat", "'1500ms'", "whole seconds"),
        ("limits.message_bytes", "1.5", "a whole number of bytes"),
    ] {
        let checked = check(&unstarted(&format!("{key} = {value}")), &[]).await;

        checked.assert_refused(&[key.rsplit('.').next().unwrap(), advice]);
    }
}

#[tokio::test]
async fn ordinary_spellings_are_accepted_for_what_they_mean() {
    let publisher = "publishers.events = { exchange = 'events', declare_queue.name = 'seen' }";
    for (key, written, meant) in [
        ("log.level", "INFO", "info"),
        ("log.level", "Warning", "warn"),
        ("log.format", "JSON", "json"),
        ("brokers.default.auth", "PLAIN", "plain"),
        ("publishers.events.declare_queue.type", "Quorum", "quorum"),
        ("publishers.events.guarantee", "CONFIRMED", "confirmed"),
        ("publishers.events.routing_key", "1.10", "1.10"),
        ("limits.message_bytes", "16Mi", "16MiB"),
        ("limits.message_bytes", "1.5MiB", "1536KiB"),
        ("limits.message_bytes", "1 MB", "1000000B"),
        ("server.drain_time", "5m", "5m"),
    ] {
        let launch = unstarted(publisher).settings(&format!("{key} = '{written}'"));

        let settings = toml::Value::Table(check(&launch, &[]).await.settings());

        let value = key.split('.').fold(&settings, |table, name| &table[name]);
        assert_eq!(value.as_str(), Some(meant), "{key} = {written}");
    }
}

#[tokio::test]
async fn it_listens_on_a_host_name() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    let (port, admin) = (launch.port, launch.admin_port);
    let settings =
        format!("server = {{ listen = 'localhost:{port}', admin_listen = 'localhost:{admin}' }}");

    let gateway = launch.settings(&settings).start().await;

    assert!(gateway.client().serving("broker").await.unwrap());
}
