//! Both ends of the frame reader, for its tests and its fuzz target.

use std::{io, task::Poll};

use lapin::protocol::{basic::parse_properties, parse_class};

use super::{FrameReader, Message};

pub fn short(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn frame(kind: u8, channel: u8, payload: &[u8]) -> Vec<u8> {
    [&[kind, 0, channel][..], &long(payload), &[0xce]].concat()
}

/// A method, a heartbeat, a header and a body.
pub fn delivery(key: &[u8], properties: &[u8], body: &[u8]) -> Vec<u8> {
    let method =
        [&[0, 60, 0, 60][..], &short(b"tag"), &[0; 9], &short(b"exchange"), &short(key)].concat();
    let header = [&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), properties].concat();
    [frame(1, 1, &method), frame(8, 0, &[]), frame(2, 1, &header), frame(3, 1, body)].concat()
}

/// Reads all of `input`, with reads and buffers of the given sizes in turn.
pub fn filtered(mut input: &[u8], sizes: &[usize]) -> io::Result<Vec<u8>> {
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
pub fn received(mut stream: &[u8]) -> Message {
    let (mut properties, mut declared_size, mut body) = (None, 0, Vec::new());
    while let Some(([kind, _, _, size @ ..], rest)) = stream.split_first_chunk::<7>() {
        let (payload, rest) = rest.split_at(u32::from_be_bytes(*size) as usize);
        stream = rest.strip_prefix(&[0xce]).unwrap();
        match kind {
            1 => assert!(parse_class(payload).is_ok()),
            2 => {
                assert!(payload.len() + 8 <= 128 << 10, "lapin would refuse this frame");
                declared_size = u64::from_be_bytes(*payload[4..].first_chunk().unwrap());
                properties = Some(parse_properties(&payload[12..]).unwrap().1);
            }
            _ => body.extend_from_slice(payload),
        }
    }
    assert_eq!(declared_size, body.len() as u64);
    Message::received("".into(), "".into(), properties.unwrap(), body)
}
