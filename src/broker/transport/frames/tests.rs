use lapin::protocol::{basic::parse_properties, parse_class};
use proptest::prelude::*;
use prost::Message as _;

use super::*;
use crate::{broker::Message, seeded};

fn frame(kind: u8, channel: u16, payload: &[u8]) -> Vec<u8> {
    let mut reader = FrameReader::default();
    reader.put(kind, channel, payload);
    reader.ready.to_vec()
}

fn short(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn delivery(key: &[u8], properties: &[u8], body: &[u8]) -> Vec<u8> {
    let method =
        [&[0, 60, 0, 60][..], &short(b"tag"), &[0; 9], &short(b"exchange"), &short(key)].concat();
    let header = [&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), properties].concat();
    [frame(METHOD, 1, &method), frame(8, 0, &[]), frame(HEADER, 1, &header), frame(BODY, 1, body)]
        .concat()
}

/// Reads all of `input`, with reads and buffers of the given sizes in turn.
fn filtered(mut input: &[u8], sizes: &[usize]) -> io::Result<Vec<u8>> {
    let (mut reader, mut output) = (FrameReader::default(), Vec::new());
    let (mut reads, mut buffers) = (sizes.iter().cycle(), sizes.iter().rev().cycle());
    loop {
        let mut out = vec![0; *buffers.next().unwrap()];
        let read = reader.read(&mut out, |space| {
            let size = space.len().min(*reads.next().unwrap());
            Poll::Ready(io::Read::read(&mut input, &mut space[..size]))
        });
        match read? {
            Poll::Ready(0) => return Ok(output),
            Poll::Ready(size) => output.extend_from_slice(&out[..size]),
            Poll::Pending => unreachable!("the source is always ready"),
        }
    }
}

/// What a consumer gets from one filtered delivery, parsed as lapin parses it.
fn received(mut stream: &[u8]) -> Message {
    let (mut properties, mut declared_size, mut body) = (None, 0, Vec::new());
    while !stream.is_empty() {
        let (kind, _channel, size) = (stream.get_u8(), stream.get_u16(), stream.get_u32() as usize);
        let payload = stream.split_off(..size).unwrap();
        assert_eq!(stream.get_u8(), FRAME_END);
        match kind {
            METHOD => assert!(parse_class(payload).is_ok()),
            HEADER => {
                assert!(size + 8 <= LAPIN_HEADER_LIMIT);
                declared_size = (&payload[4..]).get_u64();
                properties = Some(parse_properties(&payload[HEADER_PREFIX..]).unwrap().1);
            }
            _ => body.extend_from_slice(payload),
        }
    }
    assert_eq!(declared_size, body.len() as u64);
    Message::received("".into(), "".into(), properties.unwrap(), body)
}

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
        frames in prop::collection::vec((1..4u8, 0..2u16, prop_oneof![Just(vec![0, 60, 0, 60]), Just(vec![0, 20, 0, 40])], bytes(40)), 0..6),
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
