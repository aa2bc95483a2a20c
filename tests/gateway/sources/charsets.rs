//! Bodies as text.

use rabbitgate::pb::*;

use super::{body_form, text, with_jobs};
use crate::support::*;

fn decoding(queue: &str, charset: &str) -> ConsumeRequest {
    from_queue_with(queue, ConsumeOptions { charset: Some(charset.into()), ..prefetch(1) })
}

#[tokio::test]
async fn bodies_are_decoded_from_the_charset_asked_for() {
    let t = Fixture::new().await;
    let cases: [(&str, &[u8], &str); 4] = [
        ("UTF-8", b"caf\xc3\xa9", "café"),
        ("windows-1252", b"5 \x80", "5 €"),
        ("Shift_JIS", b"\x93\xfa\x96\x7b", "日本"),
        ("utf-16le", b"h\0i\0", "hi"),
    ];

    for (charset, bytes, decoded) in cases {
        t.amqp.declare(charset, QueueType::Classic).await;
        t.amqp.publish(charset, bytes).await;
        let delivery = t.client.consume(decoding(charset, charset)).await.next().await;
        assert_eq!((body_form(&delivery), delivery.failure), (text(decoded), None));
    }

    let unknown = t.client.try_consume(decoding("UTF-8", "klingon")).await;
    assert_fails(unknown, Reason::InvalidRequest, "klingon");
}

#[tokio::test]
async fn a_body_that_does_not_decode_arrives_as_bytes_and_can_be_settled() {
    let t = with_jobs(0).await;
    t.amqp.publish("jobs", b"caf\xe9").await;
    t.amqp.publish("jobs", "next").await;
    let mut consumer = t.client.consume(decoding("jobs", "utf-8")).await;

    let delivery = consumer.next().await;

    assert_eq!(body_form(&delivery), amqp_message::Body::Data(b"caf\xe9".to_vec().into()));
    assert_eq!(delivery.failure.as_ref().unwrap().reason(), Reason::Undecodable);
    t.client.ack([&delivery]).await.unwrap();
    assert_eq!(body_form(&consumer.next().await), text("next"));
}
