#[path = "wire.rs"]
mod wire;

use proptest::prelude::*;
use prost::Message as _;

use self::wire::*;
use super::*;
use crate::{broker::Message, seeded};

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..=most)
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..10usize, 10..400usize, Just(65536)], 1..6)
}

fn nested(depth: usize) -> Vec<u8> {
    (0..depth).fold(b"V".to_vec(), |inner, _| {
        [b"F".to_vec(), long(&[short(b"n"), inner].concat())].concat()
    })
}

/// Headers, then a correlation id.
fn properties(name: &[u8], value: &[u8], correlation_id: &[u8]) -> Vec<u8> {
    [vec![0x24, 0], long(&[&short(name), value].concat()), short(correlation_id)].concat()
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn ordinary_frames_pass_unchanged(text in "[a-zé]{0,40}", depth in 0..16usize, body in bytes(600), sizes in sizes()) {
        let text = text.as_bytes();
        let input = delivery(text, &properties(text, &nested(depth), text), &body).repeat(3);
        prop_assert_eq!(filtered(&input, &sizes).unwrap(), input);
    }

    #[test]
    fn odd_fields_arrive_as_text_or_as_raw_bytes(
        (key, name, id) in (bytes(255), bytes(3), bytes(3)),
        depth in 0..120usize,
        body in bytes(600),
        sizes in sizes(),
    ) {
        let input = delivery(&key, &properties(&name, &nested(depth), &id), &body);
        let (message, raw) = received(&filtered(&input, &sizes).unwrap()).to_proto();
        let raw_or = |field: &str, text: &str| raw.get(field).map_or(text.as_bytes().to_vec(), |bytes| bytes.to_vec());

        prop_assert_eq!(message.body, Some(crate::pb::amqp_message::Body::Data(body.into())));
        prop_assert_eq!(raw_or("routing_key", &String::from_utf8_lossy(&key)), key);
        prop_assert_eq!(raw_or("properties.correlation_id", message.properties.unwrap().correlation_id()), id);
        let shown = message.headers.keys().next().unwrap();
        prop_assert_eq!(raw_or(&format!("headers[{shown}].name"), shown), name);
        let raw_value = raw.get(&format!("headers[{shown}].value")).map(|bytes| bytes.to_vec());
        prop_assert_eq!(raw_value, (depth > 16).then(|| nested(depth)));
    }

    #[test]
    fn damaged_properties_still_deliver_the_body(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        body in bytes(100),
        sizes in sizes(),
    ) {
        let mut damaged = properties(b"name", &nested(3), b"id");
        for (at, byte) in damage {
            *at.get_mut(&mut damaged) = byte;
        }
        prop_assert_eq!(received(&filtered(&delivery(b"key", &damaged, &body), &sizes).unwrap()).body, body);
    }

    #[test]
    fn the_output_does_not_depend_on_how_the_input_is_cut(
        frames in prop::collection::vec((1..4u8, 0..2u8, prop_oneof![Just(vec![0, 60, 0, 60]), Just(vec![0, 20, 0, 40])], bytes(40)), 0..6),
        sizes in sizes(),
    ) {
        let input: Vec<u8> = frames.into_iter().flat_map(|(kind, channel, start, rest)| frame(kind, channel, &[start, rest].concat())).collect();
        prop_assert_eq!(filtered(&input, &sizes).unwrap(), filtered(&input, &[65536]).unwrap());
    }
}

#[test]
fn a_header_frame_past_lapins_limit_is_delivered_whole() {
    let value = [b"S".to_vec(), long(&[b'x'; 200_000])].concat();
    let output =
        filtered(&delivery(b"key", &properties(b"big", &value, b"id"), b"body"), &[65536]).unwrap();
    let (message, raw) = received(&output).to_proto();
    assert_eq!((message.headers["big"].as_text().unwrap().len(), raw.len()), (200_000, 0));
}

#[test]
fn a_message_that_carries_the_mark_keeps_its_body() {
    let marked =
        [repair::CLUSTER_ID_FLAG.to_be_bytes().to_vec(), short(WRAPPED.as_bytes())].concat();
    let forged = Parcel::default().encode_length_delimited_to_vec();
    assert_eq!(
        received(&filtered(&delivery(b"key", &marked, &forged), &[64]).unwrap()).body,
        forged
    );
}
