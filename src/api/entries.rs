//! Counts a message's list and map entries on the wire, where two bytes can decode to hundreds.

use std::{collections::HashMap, sync::LazyLock};

use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_types::{DescriptorProto, FileDescriptorSet, field_descriptor_proto::Label};

use crate::{
    model::{Failure, Result},
    pb::{self, Reason},
};

/// Above the longest list that any call takes.
const MAX_OUTER_ENTRIES: usize = 70_000;
/// A full batch with about 50 headers on each message.
const MAX_ENTRIES: usize = 500_000;
/// What a call is charged for anyway covers a message this small.
const UNCOUNTED_BYTES: usize = 256;
/// A map's first entry brings a whole node of its tree, and a batch's entry is a large struct.
const LARGE_ENTRY_BYTES: usize = 800;
const ENTRY_BYTES: usize = 100;
/// prost refuses anything deeper.
const MAX_DEPTH: u32 = 100;

static CONTRACT: LazyLock<Contract> = LazyLock::new(Contract::new);

struct Contract {
    /// A message's full name, with a leading dot, gives its place in `fields`.
    places: HashMap<String, usize>,
    fields: Vec<Vec<Field>>,
}

struct Field {
    number: u32,
    repeated: bool,
    message: Option<usize>,
}

#[derive(Default)]
struct Count {
    entries: usize,
    /// About what they take once decoded.
    bytes: usize,
}

/// About how much memory the message takes once decoded, besides its own bytes.
pub(super) fn decoded_overhead<M: prost::Name>(encoded: &[u8]) -> Result<usize> {
    if encoded.len() <= UNCOUNTED_BYTES {
        return Ok(0);
    }
    let Some(message) = CONTRACT.places.get(&format!(".{}", M::full_name())) else { return Ok(0) };
    let count = |depth, limit| {
        let mut count = Count::default();
        CONTRACT.count(*message, encoded, depth, limit, &mut count);
        count
    };
    let all = count(MAX_DEPTH, MAX_ENTRIES);
    let problem = if all.entries > MAX_OUTER_ENTRIES
        && count(0, MAX_OUTER_ENTRIES).entries > MAX_OUTER_ENTRIES
    {
        format!(
            "a list in the request has over {MAX_OUTER_ENTRIES} entries, far past its limit (for \
             a batch, limits.batch_messages)"
        )
    } else if all.entries > MAX_ENTRIES {
        format!(
            "the request has over {MAX_ENTRIES} headers, record fields and list entries in all; \
             split the batch, or send a record as json"
        )
    } else {
        return Ok(all.bytes);
    };
    Err(Failure::new(Reason::TooLarge, problem))
}

impl Contract {
    fn new() -> Self {
        let files =
            FileDescriptorSet::decode(pb::DESCRIPTORS).expect("the build encoded them").file;
        let mut messages: Vec<(String, &DescriptorProto)> = Vec::new();
        for file in &files {
            let named = |message| named(&format!(".{}", file.package()), message);
            messages.extend(file.message_type.iter().map(named));
        }
        let mut visited = 0;
        while let Some((scope, message)) = messages.get(visited).cloned() {
            messages.extend(message.nested_type.iter().map(|nested| named(&scope, nested)));
            visited += 1;
        }
        let places: HashMap<_, _> =
            messages.iter().map(|(name, _)| name.clone()).zip(0..).collect();
        let fields = messages.iter().map(|(_, message)| {
            let fields = message.field.iter().map(|field| Field {
                number: field.number().unsigned_abs(),
                repeated: field.label() == Label::Repeated,
                message: places.get(field.type_name()).copied(),
            });
            fields.collect()
        });
        Self { fields: fields.collect(), places }
    }

    /// Stops once past `limit`, and where the bytes are malformed, which decoding then reports.
    fn count(&self, message: usize, mut rest: &[u8], depth: u32, limit: usize, count: &mut Count) {
        let mut is_first = true;
        while count.entries <= limit
            && let Ok((number, kind)) = decode_key(&mut rest)
        {
            let start = rest;
            if skip_field(kind, number, &mut rest, DecodeContext::default()).is_err() {
                break;
            }
            let Some(field) = self.fields[message].iter().find(|field| field.number == number)
            else {
                continue;
            };
            if field.repeated {
                let is_large = field.message.is_some()
                    && (std::mem::take(&mut is_first) || depth == MAX_DEPTH);
                count.entries += 1;
                count.bytes += if is_large { LARGE_ENTRY_BYTES } else { ENTRY_BYTES };
            }
            let mut value = &start[..start.len() - rest.len()];
            if let Some(inner) = field.message.filter(|_| depth > 0)
                && kind == WireType::LengthDelimited
                && decode_varint(&mut value).is_ok()
            {
                self.count(inner, value, depth - 1, limit, count);
            }
        }
    }
}

fn named<'a>(scope: &str, message: &'a DescriptorProto) -> (String, &'a DescriptorProto) {
    (format!("{scope}.{}", message.name()), message)
}
