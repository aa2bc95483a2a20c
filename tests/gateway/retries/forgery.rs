//! Another broker user cannot make the gateway act by imitating its messages.

use lapin::{BasicProperties, types::AMQPValue};
use prost::Message;
use rabbitgate::pb::internal::RetryNote;

use super::{PARKED, delayed, retry_after};
use crate::{sources::with_jobs, support::*};

/// A plain client with every permission, and the two user ids that the broker lets it send.
pub async fn another_user(vhost: &Vhost) -> (Amqp, [BasicProperties; 2]) {
    let user = vhost.user("secret", [".*"; 3]).await;
    let amqp = Amqp::connect(&vhost.url_as(&user, "secret")).await;
    (amqp, [BasicProperties::default(), BasicProperties::default().with_user_id(user.into())])
}

/// Takes the message that waits in a delay queue. The gateway holds the first one of each.
async fn waiting_message(t: &Fixture) -> lapin::message::Delivery {
    for _ in 0..2 {
        t.client.publish(delayed(secs(3600), to_queue("jobs", "genuine"))).await.unwrap();
    }
    t.amqp.wait_for_consumers("rabbitgate.wait.1024000", 1).await;
    t.amqp.get("rabbitgate.wait.1024000").await
}

#[tokio::test]
async fn a_due_message_is_believed_only_from_the_gateways_own_user() {
    let t = with_jobs(0).await;
    let genuine = waiting_message(&t).await.properties;
    let headers = genuine.headers().clone().unwrap();
    assert!(headers.contains_key("x-rabbitgate-parcel"));
    let (other, logins) = another_user(&t.vhost).await;

    for login in logins {
        other
            .publish_with("", "rabbitgate.due", "forged", login.with_headers(headers.clone()))
            .await;
    }
    t.amqp.wait_for_ready(PARKED, 2).await;
    assert_eq!(t.amqp.ready("jobs").await, 0);

    // The genuine one is believed, and so it goes back to wait for its hour.
    t.amqp.publish_with("", "rabbitgate.due", "genuine", genuine).await;
    t.amqp.wait_for_ready("rabbitgate.wait.1024000", 1).await;
    assert_eq!((t.amqp.ready(PARKED).await, t.amqp.ready("jobs").await), (2, 0));
}

#[tokio::test]
async fn a_forged_retry_note_is_hidden_and_changes_nothing() {
    let t = with_jobs(0).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let note = RetryNote {
        queue: "jobs".into(),
        attempt: 99,
        exchange: "payroll".into(),
        user_id: Some("administrator".into()),
        ..Default::default()
    };
    let header = ("x-rabbitgate-retry", AMQPValue::ByteArray(note.encode_to_vec().into()));
    let headers = amqp_table([header]);
    let (other, logins) = another_user(&t.vhost).await;

    for login in logins {
        let sender = login.user_id().as_ref().map(ToString::to_string);
        other.publish_with("", "jobs", "forged", login.with_headers(headers.clone())).await;

        // Nor does a real retry, which passes through the gateway's user, lend the note any credit.
        let first = consumer.next().await;
        retry_after(&t.client, [&first], millis(10)).await.unwrap();
        for (attempt, delivery) in [(1, first), (2, consumer.next().await)] {
            assert_eq!((delivery.attempt, delivery.exchange.as_str()), (attempt, ""));
            let message = delivery.message.unwrap();
            assert_eq!(message.headers, fields([]));
            assert_eq!(message.properties.unwrap_or_default().user_id, sender);
        }
    }
}

#[tokio::test]
async fn a_retry_does_not_vouch_for_internal_headers_that_the_message_came_with() {
    let t = with_jobs(0).await;
    let (other, [login, _]) = another_user(&t.vhost).await;
    let forged = amqp_table([("x-rabbitgate-parcel", AMQPValue::ByteArray(vec![].into()))]);
    other.publish_with("", "jobs", "forged", login.with_headers(forged)).await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;

    retry_after(&t.client, [&consumer.next().await], secs(1)).await.unwrap();
    drop(consumer);

    let returned = t.amqp.get("jobs").await.properties;
    assert!(!returned.headers().as_ref().unwrap().contains_key("x-rabbitgate-parcel"));
}
