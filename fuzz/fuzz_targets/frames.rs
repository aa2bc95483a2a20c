//! Whatever a delivery holds, and however its bytes are cut, lapin can parse what the frame reader
//! passes on, and the body comes through unchanged.

#![no_main]

#[path = "../../src/broker/wire/frames/wire.rs"]
mod wire;

use libfuzzer_sys::fuzz_target;
use rabbitgate::broker::{Message, wire::frames::FrameReader};

fuzz_target!(|input: (Vec<u8>, &[u8], &[u8], &[u8])| {
    let (cuts, key, body, properties) = input;
    let sizes: Vec<_> = cuts.into_iter().map(|cut| usize::from(cut) + 1).chain([4096]).collect();

    let delivery = wire::delivery(&key[..key.len().min(255)], properties, body);
    let message = wire::received(&wire::filtered(&delivery, &sizes).unwrap());
    assert_eq!(message.body, body);
    // A retry writes the properties again, and a client gets them as protobuf.
    assert!(Message::from_parcel(message.to_parcel(), message.body.clone()).is_some());
    message.to_proto();

    // Bytes that are not frames at all may be refused, but never with a panic.
    let _ = wire::filtered(properties, &sizes);
});
