//! The spellings of a charset, and bodies that say they are in another.

use rabbitgate::pb::{amqp_message::Body, *};

use crate::support::*;

/// The body that a consumer with this charset gets, and the reason of its failure.
async fn delivered(t: &Fixture, charset: &str, bytes: &[u8]) -> (Body, Option<Reason>) {
    let queue = unique("text");
    t.amqp.declare(&queue, QueueType::Classic).await;
    t.amqp.publish(&queue, bytes).await;
    let options = ConsumeOptions { charset: Some(charset.into()), ..Default::default() };
    let delivery = t.client.consume(from_queue_with(&queue, options)).await.next().await;
    (delivery.message.unwrap().body.unwrap(), delivery.failure.map(|failure| failure.reason()))
}

#[tokio::test]
async fn a_charset_is_known_as_python_and_java_spell_it() {
    let t = Fixture::new().await;
    let cases: [(&str, &[u8]); 7] = [
        ("latin-1", b"\xe9"),
        ("ISO_8859_1", b"\xe9"),
        ("utf_8", b"\xc3\xa9"),
        ("utf-8-sig", b"\xef\xbb\xbf\xc3\xa9"),
        ("utf-16-le", b"\xe9\0"),
        ("utf_16_be", b"\0\xe9"),
        ("UTF_16LE", b"\xe9\0"),
    ];

    for (charset, bytes) in cases {
        assert_eq!(
            delivered(&t, charset, bytes).await,
            (Body::Text("é".into()), None),
            "{charset}"
        );
    }
}

#[tokio::test]
async fn a_byte_order_mark_wins_over_the_charset() {
    let t = Fixture::new().await;
    let cases: [(&str, &[u8]); 4] = [
        ("latin1", b"\xef\xbb\xbf\xc3\xa9"),
        ("latin1", b"\xff\xfe\xe9\0"),
        ("utf-16le", b"\xfe\xff\0\xe9"),
        ("utf-16be", b"\xff\xfe\xe9\0"),
    ];

    for (charset, bytes) in cases {
        assert_eq!(
            delivered(&t, charset, bytes).await,
            (Body::Text("é".into()), None),
            "{bytes:?}"
        );
    }
}

#[tokio::test]
async fn a_marked_body_that_cannot_be_read_is_undecodable() {
    let t = Fixture::new().await;
    let cases: [(&str, &[u8]); 3] = [
        // UTF-32, in each byte order.
        ("utf-16le", b"\xff\xfe\0\0\xe9\0\0\0"),
        ("latin1", b"\0\0\xfe\xff\0\0\0\xe9"),
        // UTF-8's mark before bytes that are not UTF-8.
        ("latin1", b"\xef\xbb\xbf\xe9"),
    ];

    for (charset, bytes) in cases {
        let untouched = (Body::Data(bytes.to_vec().into()), Some(Reason::Undecodable));
        assert_eq!(delivered(&t, charset, bytes).await, untouched, "{bytes:?}");
    }
}
