//! Credentials, timing and recovery.

use rabbitgate::pb::*;

use super::{assert_reaches, begin_outage, behind_relay, connection_of};
use crate::support::*;

#[tokio::test]
async fn a_credentials_file_overrides_the_inline_login_and_is_read_at_every_attempt() {
    let vhost = Vhost::new().await;
    let user = vhost.user("first", [".*"; 3]).await;
    let relay = Relay::to(vhost.rabbit.port).await;
    let settings = "[brokers.default]
        user = 'nobody'
        password = 'wrong'
        credentials_file = 'login'
        credentials_user_key = 'mq.user'
        credentials_password_key = 'mq.secret'
        reconnect_interval = '100ms'";
    let login = |password| format!("mq.user = {user}\nmq.secret = {password}\n");
    let launch = Gateway::on(&vhost.url_via(relay.port)).settings(settings);
    let t = Fixture::of(launch.file("login", login("first")).start().await, vhost).await;
    connection_of(&t.vhost, &user).await;

    begin_outage(&t, &relay).await;
    t.vhost.rabbit.set_user(&user, "second").await;
    t.gateway.write("login", login("second"));
    relay.restore();

    assert_reaches(&t.client, None, &t.amqp).await;
}

#[tokio::test]
async fn the_profile_sets_the_heartbeat() {
    let vhost = Vhost::new().await;

    let launch = Gateway::on(&vhost.url()).settings("brokers.default.heartbeat = '7s'");
    let _gateway = launch.start().await;

    assert_eq!(connection_of(&vhost, "guest").await["timeout"], 7);
}

#[tokio::test]
async fn the_connection_timeout_and_reconnect_interval_pace_the_attempts() {
    let (t, relay) = behind_relay("brokers.default.connection_timeout = '300ms'").await;
    let attempts = async || t.gateway.metric("broker_reconnect_attempts_total").await;
    let before = attempts().await;

    relay.stall(Direction::Both);
    relay.cut();

    // With the default timeout, no connection would get past its first attempt in this time.
    let many = eventually("attempts", async || attempts().await >= before + 8.0);
    within(millis(4900), "eight attempts", many).await;
    relay.restore();
    assert_reaches(&t.client, None, &t.amqp).await;
    assert!(t.gateway.metric("broker_latest_reconnect_attempts").await > 0.0);
}

#[tokio::test]
async fn without_recovery_a_lost_connection_ends_consumers_and_no_call_waits() {
    let (t, relay) = behind_relay("brokers.default.recovery = false").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    begin_outage(&t, &relay).await;

    assert_fails(consumer.end().await, Reason::BrokerUnavailable, "");
    // With recovery it would wait five seconds.
    let refused = within(secs(3), "a refusal", t.client.publish(to_queue("jobs", "one"))).await;
    assert_fails(refused, Reason::BrokerUnavailable, "");
}
