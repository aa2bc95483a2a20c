//! OAuth 2 tokens in the credentials file, against the broker's own plugin.

use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use rabbitgate::pb::*;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    outbox::{OUTBOX, stored},
    retries::delayed,
    support::*,
};

const SIGNING_KEY: &[u8] = b"a key that signs only these tests' tokens";
/// Long enough to start a gateway and put it to work on a busy machine.
const LIFETIME: Duration = secs(15);

/// It takes passwords too, for the management API and the plain client.
async fn node_with_oauth() -> Node {
    let key = BASE64_URL_SAFE_NO_PAD.encode(SIGNING_KEY);
    let settings = r#"[
        {rabbit, [{auth_backends, [rabbit_auth_backend_internal, rabbit_auth_backend_oauth2]}]},
        {rabbitmq_auth_backend_oauth2, [
            {resource_server_id, <<"rabbitmq">>},
            {key_config, [
                {default_key, <<"test">>},
                {signing_keys, #{<<"test">> => {map,
                    #{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"KEY">>}}}}
            ]}
        ]}
    ].
    "#;
    let mut node = Node::stopped().await;
    node.write("advanced.config", &settings.replace("KEY", &key));
    node.write("extra.plugins", "rabbitmq_auth_backend_oauth2");
    node.boot().await;
    node
}

/// A credentials file whose password is a token.
fn login_until(expiry: SystemTime) -> String {
    let header = json!({ "alg": "HS256", "typ": "JWT", "kid": "test" });
    let claims = json!({
        "sub": "gateway",
        "client_id": "gateway",
        "aud": ["rabbitmq"],
        "scope": ["rabbitmq.configure:*/*", "rabbitmq.write:*/*", "rabbitmq.read:*/*"],
        "exp": expiry.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs(),
    });
    let signed =
        [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SIGNING_KEY), signed.as_bytes());
    let signature = BASE64_URL_SAFE_NO_PAD.encode(signature);
    format!("username = gateway\npassword = {signed}.{signature}\n")
}

fn renew(gateway: &Gateway) {
    gateway.write("login", login_until(SystemTime::now() + secs(3600)));
}

/// With a queue `jobs`. Also returns when the gateway's token expires.
async fn with_short_token(node: &Node) -> (Fixture, SystemTime) {
    let (vhost, expiry) = (node.vhost().await, SystemTime::now() + LIFETIME);
    let launch = Gateway::on(&vhost.url())
        .file("login", login_until(expiry))
        .settings("brokers.default.credentials_file = 'login'")
        .settings("brokers.default.reconnect_interval = '500ms'")
        .settings(OUTBOX);
    let t = Fixture::of(launch.start().await, vhost).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    (t, expiry)
}

fn until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}

/// The two checks share a node and their waiting, because each costs seconds.
#[tokio::test]
async fn a_token_is_renewed_on_open_connections_and_its_expiry_parks_nothing() {
    let node = node_with_oauth().await;

    tokio::join!(a_new_token_keeps_the_connections(&node), an_expired_token_parks_nothing(&node));
}

async fn a_new_token_keeps_the_connections(node: &Node) {
    let (t, expiry) = with_short_token(node).await;
    t.client.publish(to_queue("jobs", "before")).await.unwrap();
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let held = consumer.next().await;

    renew(&t.gateway);
    sleep(until(expiry + secs(2))).await;

    // A reconnect would have made this stale.
    t.client.ack([&held]).await.unwrap();
    // The broker checks a permission anew only for a name that the channel has not used.
    t.amqp.bind("amq.direct", "key", "jobs").await;
    t.client.publish(to_exchange("amq.direct", "key", "after")).await.unwrap();
    assert_eq!(body(&consumer.next().await), "after");
    assert!(!t.gateway.logs().contains("lost the connection"));
}

async fn an_expired_token_parks_nothing(node: &Node) {
    let (t, expiry) = with_short_token(node).await;
    t.amqp.bind("amq.direct", "key", "jobs").await;
    let job = |text: &str| to_exchange("amq.direct", "key", text);
    t.client.publish(delayed(until(expiry + secs(1)), job("delayed"))).await.unwrap();

    sleep(until(expiry + secs(1))).await;
    t.client.publish(stored(job("stored"))).await.unwrap();
    sleep(secs(2)).await;
    assert_eq!(t.amqp.ready("jobs").await, 0);
    renew(&t.gateway);

    let mut arrived = [t.amqp.get("jobs").await.data, t.amqp.get("jobs").await.data]
        .map(|data| String::from_utf8(data).unwrap());
    arrived.sort();
    assert_eq!(arrived, ["delayed", "stored"]);
    assert_eq!(t.gateway.metric("outbox_parked_messages").await, 0.0);
    assert_eq!(t.gateway.metric("delayed_parked_total").await, 0.0);
}
