//! One backlog's files. Every method blocks.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    ops::Range,
    sync::Arc,
    time::SystemTime,
};

use super::{
    folder::Folder,
    segment::{HEADER_BYTES, Record, Segment},
};
use crate::{
    pb::internal::Publication,
    quota::{Budget, Permit},
    telemetry::{Counted, METRICS},
};

pub const SEGMENT_BYTES: u64 = 16 << 20;
/// One read takes this much, or one record if that is larger.
const READ_BYTES: u64 = 256 << 10;
const READ_RECORDS: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct Location {
    segment: u64,
    offset: u64,
}

/// A message that stays in its backlog until its location is finished.
pub struct Stored {
    pub publication: Publication,
    pub location: Location,
}

pub struct BacklogLog {
    folder: Arc<Folder>,
    name: String,
    pub budget: Budget,
    parts: VecDeque<Part>,
    next_number: u64,
    /// The newest segment is then not kept for more.
    last_append_failed: bool,
}

/// A segment, and what has become of its records.
struct Part {
    segment: Segment,
    read_to: u64,
    largest_record: u64,
    unread_bytes: Permit,
    unread_count: Counted,
    /// Read and not finished, by offset.
    outstanding: BTreeMap<u64, Outstanding>,
    has_unmarked: bool,
    has_unfreed: bool,
}

struct Outstanding {
    end: u64,
    stored_at: Option<SystemTime>,
    _bytes: Permit,
    _count: Counted,
}

impl BacklogLog {
    pub fn new(folder: Arc<Folder>, name: String, budget: Budget) -> Self {
        Self {
            folder,
            name,
            budget,
            parts: VecDeque::new(),
            next_number: 1,
            last_append_failed: false,
        }
    }

    /// Adds a segment that an earlier run left, with the spans of its unfinished records.
    pub fn adopt(&mut self, segment: Segment, records: &[Range<u64>]) {
        self.next_number = segment.number + 1;
        let part = self.parts.push_back_mut(Part::new(segment, &self.budget));
        for span in records {
            part.add(span.end - span.start, self.budget.force((span.end - span.start) as usize));
        }
    }

    /// Each permit covers its payload and a header.
    pub fn append(&mut self, payloads: &[Vec<u8>], permits: Vec<Permit>) -> io::Result<()> {
        self.last_append_failed = true;
        self.folder.ensure_reserve()?;
        let part = match self.parts.back_mut() {
            Some(part) if part.segment.takes_more(SEGMENT_BYTES) => part,
            full => {
                full.into_iter().for_each(|part| part.segment.seal());
                let segment = Segment::create(&self.folder.path, &self.name, self.next_number)?;
                self.next_number += 1;
                self.parts.push_back_mut(Part::new(segment, &self.budget))
            }
        };
        part.segment.append(payloads.iter().map(Vec::as_slice))?;
        for (payload, permit) in payloads.iter().zip(permits) {
            part.add(HEADER_BYTES + payload.len() as u64, permit);
        }
        self.last_append_failed = false;
        Ok(())
    }

    /// About the most that the next read can return. Zero if there is nothing to read.
    pub fn next_read_bytes(&self) -> usize {
        let part = self.parts.iter().find(|part| part.has_unread());
        part.map_or(0, |part| {
            (part.segment.length - part.read_to).min(READ_BYTES.max(part.largest_record)) as usize
        })
    }

    pub fn read(&mut self) -> io::Result<Vec<Stored>> {
        let Some(part) = self.parts.iter_mut().find(|part| part.has_unread()) else {
            return Ok(Vec::new());
        };
        let (mut found, mut records) = (Vec::new(), part.segment.records(part.read_to)?);
        while records.offset < part.read_to + READ_BYTES
            && found.len() < READ_RECORDS
            && let Some(record) = records.next()?
        {
            found.push(record);
        }
        part.read_to = records.offset;

        let stored = found.into_iter().map(|record| part.take_out(record)).collect();
        if !part.has_unread() {
            // Whatever is left over stood for records that have been damaged since.
            drop((part.unread_bytes.split(usize::MAX), part.unread_count.split(usize::MAX)));
        }
        Ok(stored)
    }

    pub fn finish(&mut self, location: Location) {
        if let Some(part) =
            self.parts.iter_mut().find(|part| part.segment.number == location.segment)
        {
            part.outstanding.remove(&location.offset);
            (part.has_unmarked, part.has_unfreed) = (true, true);
        }
    }

    /// The newest segment is kept, unless `all`, so that a lone publisher costs one sync and not two.
    pub fn remove_finished_segments(&mut self, all: bool) {
        let keeps_newest = !all && !self.last_append_failed;
        self.parts.retain(|part| {
            let is_finished = !part.has_unread() && part.outstanding.is_empty();
            let is_removed =
                is_finished && !(keeps_newest && part.segment.takes_more(SEGMENT_BYTES));
            is_removed.then(|| part.segment.remove()).is_none()
        });
    }

    /// Notes on the disk what is finished. It is not synced: losing a note only repeats a message.
    pub fn mark_finished(&mut self) -> io::Result<()> {
        let free_space = self.folder.is_short_of_space();
        for part in self
            .parts
            .iter_mut()
            .filter(|part| part.has_unmarked || (free_space && part.has_unfreed))
        {
            let starts = [0].into_iter().chain(part.outstanding.values().map(|record| record.end));
            let ends = part.outstanding.keys().copied().chain([part.read_to]);
            let gaps: Vec<_> = starts.zip(ends).map(|(start, end)| start..end).collect();
            part.has_unmarked = false;
            part.has_unfreed &= !free_space;
            part.segment.finish(&gaps, false, free_space)?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn oldest(&self) -> Option<SystemTime> {
        self.parts.iter().find_map(|part| part.outstanding.values().next()?.stored_at)
    }
}

impl Part {
    fn new(segment: Segment, budget: &Budget) -> Self {
        Self {
            segment,
            read_to: 0,
            largest_record: 0,
            unread_bytes: budget.force(0),
            unread_count: Counted::new(&METRICS.outbox_messages, 0),
            outstanding: BTreeMap::new(),
            has_unmarked: false,
            has_unfreed: false,
        }
    }

    fn has_unread(&self) -> bool {
        self.read_to < self.segment.length
    }

    fn add(&mut self, size: u64, permit: Permit) {
        self.largest_record = self.largest_record.max(size);
        self.unread_bytes.merge(permit);
        self.unread_count.add(1);
    }

    fn take_out(&mut self, Record { span, content }: Record) -> Stored {
        let outstanding = Outstanding {
            end: span.end,
            stored_at: content.stored_at.and_then(|time| time.try_into().ok()),
            _bytes: self.unread_bytes.split((span.end - span.start) as usize),
            _count: self.unread_count.split(1),
        };
        self.outstanding.insert(span.start, outstanding);
        let location = Location { segment: self.segment.number, offset: span.start };
        Stored { publication: content.publication.unwrap_or_default(), location }
    }
}
