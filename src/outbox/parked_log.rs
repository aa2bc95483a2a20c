//! The files of parked messages. Every method blocks.
//!
//! A segment is numbered with its first id, and is small enough to read through for one message. So
//! memory does not grow with the number of messages.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
};

use prost::Message;

use super::{
    folder::{Folder, is_disk_full},
    segment::{HEADER_BYTES, Record, Segment},
};
use crate::{
    model::{Failure, time},
    pb::internal::{Publication, StoredRecord},
    quota::{Permit, Pool},
    telemetry::{Counted, METRICS},
};

pub const LOG_NAME: &str = "parked";
pub const SEGMENT_BYTES: u64 = 1 << 20;

/// A message that the broker would not take, and why.
#[derive(Clone)]
pub struct Refused {
    pub publication: Publication,
    pub failure: Failure,
}

pub struct ParkedLog {
    folder: Arc<Folder>,
    space: Arc<Pool>,
    parts: BTreeMap<u64, Part>,
    pub next_id: u64,
    count: Counted,
}

struct Part {
    segment: Segment,
    bytes_by_owner: HashMap<String, Permit>,
}

fn owner_of(record: &StoredRecord) -> &str {
    record.publication.as_ref().map_or("", |publication| &publication.owner)
}

impl ParkedLog {
    pub fn open(folder: Arc<Folder>, space: Arc<Pool>, segments: Vec<Segment>) -> io::Result<Self> {
        let count = Counted::new(&METRICS.outbox_parked, 0);
        let mut log = Self { folder, space, parts: BTreeMap::new(), next_id: 1, count };
        for mut segment in segments {
            let (number, mut found) = (segment.number, Vec::new());
            let mut records = segment.records(0)?;
            while let Some(Record { span, content }) = records.next()? {
                log.next_id = log.next_id.max(content.id + 1);
                found.push((owner_of(&content).to_owned(), span.end - span.start));
            }
            log.next_id = log.next_id.max(number + records.passed.max(1));
            log.parts.insert(number, Part { segment, bytes_by_owner: HashMap::new() });
            found.into_iter().for_each(|(owner, size)| log.count_in(number, &owner, size));
        }
        log.remove_empty_segments();
        Ok(log)
    }

    fn count_in(&mut self, number: u64, owner: &str, size: u64) {
        let (Some(part), permit) =
            (self.parts.get_mut(&number), self.space.budget_of(&owner.into()).force(size as usize))
        else {
            return;
        };
        self.count.add(1);
        match part.bytes_by_owner.get_mut(owner) {
            Some(held) => held.merge(permit),
            None => _ = part.bytes_by_owner.insert(owner.into(), permit),
        }
    }

    /// The newest stays, because its number says which ids have been used.
    fn remove_empty_segments(&mut self) {
        let newest = self.parts.keys().next_back().copied().unwrap_or(0);
        let is_empty = |_: &u64, part: &mut Part| part.bytes_by_owner.is_empty();
        self.parts.extract_if(..newest, is_empty).for_each(|(_, part)| part.segment.remove());
    }

    /// Returns once they are synced.
    pub fn park(&mut self, refused: Vec<Refused>) -> io::Result<()> {
        let records = refused.into_iter().zip(self.next_id..).map(|(refused, id)| StoredRecord {
            publication: Some(refused.publication),
            stored_at: Some(time::now()),
            id,
            failure: Some(refused.failure.into()),
        });
        let records: Vec<_> = records.collect();
        let payloads: Vec<_> = records.iter().map(Message::encode_to_vec).collect();
        let number = self.append(&payloads).or_else(|error| {
            if !is_disk_full(&error) {
                return Err(error);
            }
            self.folder.give_up_reserve();
            self.append(&payloads)
        })?;
        for (record, payload) in records.iter().zip(payloads) {
            self.count_in(number, owner_of(record), HEADER_BYTES + payload.len() as u64);
        }
        self.next_id += records.len() as u64;
        self.remove_empty_segments();
        Ok(())
    }

    /// Returns the segment's number.
    fn append(&mut self, payloads: &[Vec<u8>]) -> io::Result<u64> {
        let part = match self.parts.values_mut().next_back() {
            Some(part) if part.segment.takes_more(SEGMENT_BYTES) => part,
            full => {
                full.into_iter().for_each(|part| part.segment.seal());
                let segment = Segment::create(&self.folder.path, LOG_NAME, self.next_id)?;
                let part = Part { segment, bytes_by_owner: HashMap::new() };
                self.parts.entry(self.next_id).insert_entry(part).into_mut()
            }
        };
        part.segment.append(payloads.iter().map(Vec::as_slice))?;
        Ok(part.segment.number)
    }

    /// What `show` makes of up to `count` of those after `id` that are `owner`'s, or anyone's.
    pub fn after<T>(
        &mut self,
        id: u64,
        owner: Option<&str>,
        count: usize,
        show: impl Fn(StoredRecord) -> T,
    ) -> io::Result<Vec<T>> {
        let (first, mut page) =
            (self.parts.range(..=id).next_back().map_or(0, |(first, _)| *first), Vec::new());
        for (_, part) in self.parts.range_mut(first..) {
            if page.len() < count
                && owner.is_none_or(|owner| part.bytes_by_owner.contains_key(owner))
            {
                let mut records = part.segment.records(0)?;
                while page.len() < count
                    && let Some(Record { content, .. }) = records.next()?
                {
                    if content.id > id && owner.is_none_or(|owner| owner == owner_of(&content)) {
                        page.push(show(content));
                    }
                }
            }
        }
        Ok(page)
    }

    pub fn find(&mut self, id: u64) -> io::Result<Option<Record>> {
        let Some((_, part)) = self.parts.range_mut(..=id).next_back() else { return Ok(None) };
        let mut records = part.segment.records(0)?;
        while let Some(record) = records.next()? {
            if record.content.id == id {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Returns once that is synced.
    pub fn remove(&mut self, Record { span, content }: Record) -> io::Result<()> {
        let Some((_, part)) = self.parts.range_mut(..=content.id).next_back() else {
            return Ok(());
        };
        part.segment.finish(std::slice::from_ref(&span), true, true)?;
        if let Some(held) = part.bytes_by_owner.get_mut(owner_of(&content)) {
            held.split((span.end - span.start) as usize);
        }
        part.bytes_by_owner.retain(|_, held| held.amount() > 0);
        self.count.split(1);
        self.remove_empty_segments();
        Ok(())
    }
}
