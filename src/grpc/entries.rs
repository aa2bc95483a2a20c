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
const SMALLEST_ENTRY_BYTES: usize = 2;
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

pub(super) fn check<M: prost::Name>(encoded: &[u8]) -> Result<()> {
    let exceeds = |limit: usize, depth: u32| {
        encoded.len() > SMALLEST_ENTRY_BYTES * limit && {
            let place = CONTRACT.places.get(&format!(".{}", M::full_name()));
            place.is_some_and(|place| CONTRACT.count(*place, encoded, depth, limit) > limit)
        }
    };
    let problem = if exceeds(MAX_OUTER_ENTRIES, 0) {
        format!(
            "a list in the request has over {MAX_OUTER_ENTRIES} entries, far past its limit (for \
             a batch, limits.batch_messages)"
        )
    } else if exceeds(MAX_ENTRIES, MAX_DEPTH) {
        format!(
            "the request has over {MAX_ENTRIES} headers, record fields and list entries in all; \
             split the batch, or send a record as json"
        )
    } else {
        return Ok(());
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
    fn count(&self, message: usize, mut rest: &[u8], depth: u32, limit: usize) -> usize {
        let mut entries = 0;
        while entries <= limit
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
            entries += usize::from(field.repeated);
            let mut value = &start[..start.len() - rest.len()];
            if let Some(inner) = field.message.filter(|_| depth > 0)
                && kind == WireType::LengthDelimited
                && decode_varint(&mut value).is_ok()
            {
                entries += self.count(inner, value, depth - 1, limit.saturating_sub(entries));
            }
        }
        entries
    }
}

fn named<'a>(scope: &str, message: &'a DescriptorProto) -> (String, &'a DescriptorProto) {
    (format!("{scope}.{}", message.name()), message)
}
