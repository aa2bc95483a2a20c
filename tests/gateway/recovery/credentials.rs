//! The broker's password: changing it, and keeping it secret.

use rabbitgate::pb::*;

use crate::{relayed::force_reconnect, support::*};

const MARKER: &str = "s3cretmarker";

#[tokio::test]
async fn a_reconnect_uses_the_password_that_is_in_the_file_by_then() {
    let vhost = Vhost::new().await;
    let user = vhost.user("first", [".*"; 3]).await;
    let login = |password: &str| format!("username = {user}\npassword = {password}\n");
    let relay = Relay::to(vhost.rabbit.port).await;
    let launch = Gateway::on(&vhost.url_via(relay.port)).file("login", login("first"));
    let gateway = launch.settings(r#"brokers.default.credentials_file = "login""#).start().await;
    let t = Fixture::of(gateway, vhost).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    t.vhost.rabbit.set_user(&user, "second").await;
    t.gateway.write("login", login("second"));
    force_reconnect(&relay, &mut consumer).await;

    // The broker takes this property only from that user, so the URL's login is not in use.
    let properties = MessageProperties { user_id: Some(user.clone()), ..Default::default() };
    t.client.publish(with_properties(to_queue("jobs", "after"), properties)).await.unwrap();
    assert_eq!(body(&consumer.next().await), "after");
}

#[tokio::test]
async fn the_password_is_in_no_log_error_or_metric() {
    let vhost = Vhost::new().await;
    let user = vhost.user(MARKER, [".*"; 3]).await;
    let tracing_everything = |password: &str| {
        Gateway::on(&vhost.url_as(&user, password)).settings(r#"log.level = "trace""#)
    };
    let mut seen = Vec::new();

    let good = tracing_everything(MARKER).start().await;
    let bad = tracing_everything(&format!("wrong{MARKER}")).start_unready().await;
    for (mut gateway, why) in [(good, Reason::Unroutable), (bad, Reason::BrokerUnavailable)] {
        let failure = gateway.client().publish(to_queue("missing", "x")).await.unwrap_err();
        assert!([why, Reason::AccessDenied].contains(&reason(&failure)), "{failure:?}");
        seen.push(format!("{failure:?}"));
        for page in ["/metrics", "/readyz"] {
            seen.push(gateway.http(page).await.1);
        }
        gateway.stop().await;
        seen.push(gateway.logs());
    }
    for stray in ['/', '@', '#', '%'] {
        let refusal = tracing_everything(&format!("{MARKER}{stray}{MARKER}")).refusal().await;
        assert!(refusal.contains("urls[0]"), "{refusal}");
        seen.push(refusal);
    }

    for text in seen {
        assert!(!text.contains(MARKER), "the password is in:\n{text}");
    }
}
