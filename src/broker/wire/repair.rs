//! Message properties that lapin cannot parse or send again, and their nearest form that it can.

use std::collections::{BTreeMap, HashSet};

use bytes::{Buf, BufMut, Bytes};

/// The `cluster_id` of a message that the frame reader has wrapped.
pub(super) const WRAPPED: &str = "rabbitgate.wrapped";

pub(super) type RawFields = BTreeMap<String, Bytes>;

pub(super) const CLUSTER_ID_FLAG: u16 = 1 << 2;
/// Well inside lapin's 64, and beyond the contract's 16, which is applied later.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Text,
    Table,
    Fixed(usize),
}

/// In the order of their flags, from the top bit down.
const PROPERTIES: [(&str, Shape); 14] = [
    ("content_type", Shape::Text),
    ("content_encoding", Shape::Text),
    ("headers", Shape::Table),
    ("delivery_mode", Shape::Fixed(1)),
    ("priority", Shape::Fixed(1)),
    ("correlation_id", Shape::Text),
    ("reply_to", Shape::Text),
    ("expiration", Shape::Text),
    ("message_id", Shape::Text),
    ("timestamp", Shape::Fixed(8)),
    ("type", Shape::Text),
    ("user_id", Shape::Text),
    ("app_id", Shape::Text),
    ("cluster_id", Shape::Text),
];

/// Unread AMQP bytes. Each method gives `None` where they end too soon.
#[derive(Clone, Copy)]
pub(super) struct Wire<'a>(pub &'a [u8]);

impl<'a> Wire<'a> {
    pub fn take(&mut self, size: usize) -> Option<&'a [u8]> {
        self.0.split_off(..size)
    }

    pub fn short(&mut self) -> Option<&'a [u8]> {
        let size = self.take(1)?[0];
        self.take(size.into())
    }

    fn long(&mut self) -> Option<&'a [u8]> {
        let size = self.take(4)?.get_u32();
        self.take(size as usize)
    }

    /// Steps over one typed value, and says whether lapin can take it.
    fn value(&mut self, depth: usize) -> Option<bool> {
        let size = match self.take(1)?[0] {
            b'V' => 0,
            b't' | b'b' | b'B' => 1,
            b's' | b'u' | b'U' => 2,
            b'I' | b'i' | b'f' => 4,
            b'D' => 5,
            b'l' | b'L' | b'd' | b'T' => 8,
            b'S' | b'x' => return self.long().map(|_| true),
            kind @ (b'A' | b'F') => {
                return self.long().map(|inner| {
                    depth < MAX_DEPTH && holds_ordinary(inner, kind == b'F', depth + 1)
                });
            }
            _ => return None,
        };
        self.take(size).map(|_| true)
    }
}

fn holds_ordinary(container: &[u8], named: bool, depth: usize) -> bool {
    let mut rest = Wire(container);
    while !rest.0.is_empty() {
        if (named && !rest.short().is_some_and(is_text)) || rest.value(depth) != Some(true) {
            return false;
        }
    }
    true
}

/// lapin parses a short string with NUL in it, but could not send it again for a retry.
pub(super) fn is_text(bytes: &[u8]) -> bool {
    !bytes.contains(&0) && std::str::from_utf8(bytes).is_ok()
}

pub(super) fn lossy(bytes: &[u8]) -> String {
    cut(String::from_utf8_lossy(bytes).replace('\0', "\u{fffd}"), u8::MAX.into())
}

fn cut(mut text: String, limit: usize) -> String {
    while text.len() > limit {
        text.pop();
    }
    text
}

pub(super) fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u8(text.len() as u8);
    out.put_slice(text.as_bytes());
}

/// Visits each property that is present, without its length. `None` if they are malformed.
fn walk<'a>(
    properties: &'a [u8],
    mut visit: impl FnMut(&'static str, Shape, &'a [u8]),
) -> Option<()> {
    let mut rest = Wire(properties);
    let flags = rest.take(2)?.get_u16();
    for (at, (name, shape)) in PROPERTIES.into_iter().enumerate() {
        if flags & (0x8000 >> at) != 0 {
            let bytes = match shape {
                Shape::Text => rest.short(),
                Shape::Table => rest.long(),
                Shape::Fixed(size) => rest.take(size),
            };
            visit(name, shape, bytes?);
        }
    }
    (flags % CLUSTER_ID_FLAG == 0 && rest.0.is_empty()).then_some(())
}

pub(super) fn is_ordinary(properties: &[u8]) -> bool {
    let mut ordinary = true;
    let whole = walk(properties, |name, shape, bytes| {
        ordinary &= match shape {
            Shape::Text => is_text(bytes) && !(bytes == WRAPPED.as_bytes() && name == "cluster_id"),
            Shape::Table => holds_ordinary(bytes, true, 0),
            Shape::Fixed(_) => true,
        }
    });
    whole.is_some() && ordinary
}

/// The properties as lapin can take them. What had to change is added to `raw`.
pub(super) fn repaired(properties: &[u8], raw: &mut RawFields) -> Vec<u8> {
    if walk(properties, |_, _, _| ()).is_none() {
        raw.insert("properties".into(), Bytes::copy_from_slice(properties));
        return vec![0, 0];
    }
    let mut out = properties[..2].to_vec();
    walk(properties, |name, shape, bytes| match shape {
        Shape::Fixed(_) => out.put_slice(bytes),
        Shape::Text => {
            if !is_text(bytes) {
                raw.insert(format!("properties.{name}"), Bytes::copy_from_slice(bytes));
            }
            put_text(&mut out, &lossy(bytes));
        }
        Shape::Table => {
            let table = repaired_headers(bytes, raw);
            out.put_u32(table.len() as u32);
            out.put_slice(&table);
        }
    });
    out
}

fn repaired_headers(table: &[u8], raw: &mut RawFields) -> Vec<u8> {
    let (mut rest, mut out, mut repaired_names) = (Wire(table), Vec::new(), HashSet::new());
    while !rest.0.is_empty() {
        let entry = rest.short().and_then(|name| Some((name, rest.0, rest.value(0)?)));
        let Some((raw_name, from_value, ordinary)) = entry else {
            // A value of an unknown type has no known end, so nothing after it can be found.
            raw.insert("headers".into(), Bytes::copy_from_slice(table));
            break;
        };
        let mut name = lossy(raw_name);
        if !is_text(raw_name) {
            // Different names can look alike once their bytes are replaced.
            if !repaired_names.insert(name.clone()) {
                name = format!("{}\u{fffd}{}", cut(name, 240), out.len());
            }
            raw.insert(format!("headers[{name}].name"), Bytes::copy_from_slice(raw_name));
        }
        put_text(&mut out, &name);
        let value = &from_value[..from_value.len() - rest.0.len()];
        if !ordinary {
            raw.insert(format!("headers[{name}].value"), Bytes::copy_from_slice(value));
        }
        out.put_slice(if ordinary { value } else { b"V" });
    }
    out
}
