//! Reads AMQP frames, and rewrites the few that would make lapin drop the connection.
//!
//! Ordinary frames are checked where they were read, and not copied. A message that lapin cannot
//! take gets [`WRAPPED`] as its only property, and its repaired head in front of its body: a
//! length and a [`Parcel`]. A message that comes with that mark is wrapped too, so none can forge
//! it.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    task::{Poll, ready},
};

use bytes::{Buf, BufMut, BytesMut};
use prost::Message;

use super::{
    InboundGate,
    repair::{self, RawFields, WRAPPED, Wire},
};
use crate::pb::internal::Parcel;

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const FRAME_END: u8 = 0xce;
/// Type, channel and size.
const PREFIX: usize = 7;
/// Class, weight and body size.
const HEADER_PREFIX: usize = 12;
/// Fits the smallest `frame_max` that AMQP allows.
const SMALL_BODY: usize = 4096 - PREFIX - 1;
/// lapin refuses a larger header frame, but the broker can add headers to a full one.
const LAPIN_HEADER_LIMIT: usize = 128 << 10;
/// No RabbitMQ takes a larger message, so a larger frame means that this is not AMQP.
const FRAME_LIMIT: usize = 512 << 20;

#[derive(Default)]
pub struct FrameReader {
    /// What is left of a frame that needs no look.
    passing: usize,
    /// The start of a frame that has to be seen whole.
    held: BytesMut,
    /// Output that did not come straight from the socket.
    ready: BytesMut,
    /// By channel: a delivery's raw names, until its header frame comes.
    raw_names: HashMap<u16, RawFields>,
    gate: Arc<InboundGate>,
    /// The messages whose bodies are still coming. There is seldom more than one.
    incoming: Vec<IncomingMessage>,
}

struct IncomingMessage {
    channel: u16,
    bytes: usize,
    /// What no body frame has begun to bring.
    body_left: usize,
}

/// A whole method or header frame.
struct Frame<'a> {
    kind: u8,
    channel: u16,
    payload: &'a [u8],
}

impl FrameReader {
    pub(super) fn reporting_to(gate: Arc<InboundGate>) -> Self {
        Self { gate, ..Self::default() }
    }

    /// Fills `out` from `source`, which is a `poll_read`.
    pub fn read(
        &mut self,
        out: &mut [u8],
        mut source: impl FnMut(&mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        while self.ready.is_empty() {
            // Putting a short remainder back in front keeps the rest of the read in place.
            let carried = if self.held.len() < out.len() / 2 { self.held.len() } else { 0 };
            let end = carried + ready!(source(&mut out[carried..]))?;
            if end == carried {
                return Poll::Ready(Ok(0));
            }
            let mut clean = 0;
            if carried == self.held.len() {
                out[..carried].copy_from_slice(&self.held);
                self.held.clear();
                clean = self.pass(&out[..end])?.0;
            }
            self.held.extend_from_slice(&out[clean..end]);
            self.rewrite_held()?;
            if clean > 0 {
                return Poll::Ready(Ok(clean));
            }
        }
        let size = self.ready.len().min(out.len());
        self.ready.copy_to_slice(&mut out[..size]);
        Poll::Ready(Ok(size))
    }

    /// How much of `input` can go on unchanged, and the frame after that if it needs rewriting.
    fn pass<'a>(&mut self, input: &'a [u8]) -> io::Result<(usize, Option<Frame<'a>>)> {
        let mut clean = 0;
        loop {
            let skipped = self.passing.min(input.len() - clean);
            self.passing -= skipped;
            clean += skipped;
            if self.passing == 0 {
                for whole in self.incoming.extract_if(.., |message| message.body_left == 0) {
                    self.gate.arrived(whole.channel, whole.bytes);
                }
            }
            let Some(mut prefix) = input[clean..].get(..PREFIX) else { return Ok((clean, None)) };
            let (kind, channel, size) =
                (prefix.get_u8(), prefix.get_u16(), prefix.get_u32() as usize);
            if kind > 8 || size > FRAME_LIMIT {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "the server does not speak AMQP 0-9-1 here",
                ));
            }
            if kind == METHOD || kind == HEADER {
                let Some([payload @ .., _]) = input[clean + PREFIX..].get(..=size) else {
                    return Ok((clean, None));
                };
                let frame = Frame { kind, channel, payload };
                if !self.is_ordinary(&frame) {
                    return Ok((clean, Some(frame)));
                }
                self.count_header(&frame);
            } else if kind == BODY
                && let Some(message) =
                    self.incoming.iter_mut().find(|message| message.channel == channel)
            {
                message.body_left = message.body_left.saturating_sub(size);
            }
            self.passing = PREFIX + size + 1;
        }
    }

    fn count_header(&mut self, frame: &Frame<'_>) {
        if let (HEADER, Some(mut body_size)) = (frame.kind, frame.payload.get(4..HEADER_PREFIX)) {
            let body_left = (body_size.get_u64() as usize).min(FRAME_LIMIT);
            let bytes = frame.payload.len() + body_left;
            self.incoming.push(IncomingMessage { channel: frame.channel, bytes, body_left });
        }
    }

    fn is_ordinary(&self, frame: &Frame<'_>) -> bool {
        if frame.kind == METHOD {
            let mut ordinary = true;
            walk_method(frame.payload, |name, piece| {
                ordinary &= name.is_none() || repair::is_text(piece)
            });
            return ordinary;
        }
        PREFIX + frame.payload.len() < LAPIN_HEADER_LIMIT
            && !self.raw_names.contains_key(&frame.channel)
            && frame.payload.get(HEADER_PREFIX..).is_none_or(repair::is_ordinary)
    }

    fn rewrite_held(&mut self) -> io::Result<()> {
        let mut held = std::mem::take(&mut self.held);
        loop {
            let (clean, odd) = self.pass(&held)?;
            self.ready.extend_from_slice(&held[..clean]);
            let Some(frame) = odd else {
                held.advance(clean);
                self.held = held;
                return Ok(());
            };
            self.count_header(&frame);
            match frame.kind {
                METHOD => self.rewrite_method(&frame),
                _ => self.wrap_header(&frame),
            }
            held.advance(clean + PREFIX + frame.payload.len() + 1);
        }
    }

    fn rewrite_method(&mut self, frame: &Frame<'_>) {
        let mut payload = Vec::new();
        walk_method(frame.payload, |name, piece| match name {
            None => payload.extend_from_slice(piece),
            Some(name) => {
                repair::put_text(&mut payload, &repair::lossy(piece));
                if !name.is_empty() && !repair::is_text(piece) {
                    self.raw_names
                        .entry(frame.channel)
                        .or_default()
                        .insert(name.into(), piece.to_vec().into());
                }
            }
        });
        self.put(METHOD, frame.channel, &payload);
    }

    fn wrap_header(&mut self, frame: &Frame<'_>) {
        let mut raw_fields = self.raw_names.remove(&frame.channel).unwrap_or_default();
        let Some((prefix, properties)) = frame.payload.split_at_checked(HEADER_PREFIX) else {
            return self.put(HEADER, frame.channel, frame.payload);
        };
        let properties = repair::repaired(properties, &mut raw_fields).into();
        let head =
            Parcel { properties, raw_fields, ..Parcel::default() }.encode_length_delimited_to_vec();

        let (class_and_weight, mut body_size) = prefix.split_at(4);
        let mut header = class_and_weight.to_vec();
        header.put_u64(body_size.get_u64().saturating_add(head.len() as u64));
        header.put_u16(repair::CLUSTER_ID_FLAG);
        repair::put_text(&mut header, WRAPPED);
        self.put(HEADER, frame.channel, &header);
        head.chunks(SMALL_BODY).for_each(|piece| self.put(BODY, frame.channel, piece));
    }

    fn put(&mut self, kind: u8, channel: u16, payload: &[u8]) {
        self.ready.put_u8(kind);
        self.ready.put_u16(channel);
        self.ready.put_u32(payload.len() as u32);
        self.ready.put_slice(payload);
        self.ready.put_u8(FRAME_END);
    }
}

/// Visits, in order, the pieces of a method that can hold other people's text. A short string
/// comes with the raw field that it is reported as, if any; other bytes come with `None`.
fn walk_method<'a>(payload: &'a [u8], mut visit: impl FnMut(Option<&'static str>, &'a [u8])) {
    // Before each string, the number of other bytes.
    let strings: &[(usize, &str)] = match payload {
        [0, 60, 0, 60, ..] => &[(4, ""), (9, "exchange"), (0, "routing_key")], // basic.deliver
        [0, 60, 0, 71, ..] => &[(13, "exchange"), (0, "routing_key")],         // basic.get-ok
        [0, 60, 0, 50, ..] => &[(6, ""), (0, "exchange"), (0, "routing_key")], // basic.return
        [0, 20, 0, 40, ..] | [0, 10, 0, 50, ..] => &[(6, "")], // a close, whose text may be cut
        _ => &[],
    };
    let mut rest = Wire(payload);
    for (before, name) in strings {
        let mut ahead = rest;
        let Some((other, text)) = ahead.take(*before).zip(ahead.short()) else { break };
        visit(None, other);
        visit(Some(name), text);
        rest = ahead;
    }
    visit(None, rest.0);
}

#[cfg(test)]
mod tests;
