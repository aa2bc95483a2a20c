//! One file of the outbox, named `LOG-NUMBER-MARKER.log`. It holds records one after another:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | The file's marker |
//! | 4 | The payload's length, big-endian like the checksums |
//! | 4 | The payload's CRC-32 |
//! | 1 | 0, or 1 once the record is finished with |
//! | 4 | The CRC-32 of the 17 bytes before it |
//! | | The payload, a `StoredRecord` |
//!
//! After damage, reading goes on at the next marker. The marker is random, so that no body can hold
//! something that passes for a record. Finishing overwrites a header, which needs no free space.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut};
use prost::Message;

use crate::{pb::internal::StoredRecord, telemetry::METRICS};

pub const HEADER_BYTES: u64 = 21;
const CHECKED_BYTES: usize = 17;
const DAMAGED_FOLDER: &str = "damaged";
const READ_BUFFER_BYTES: usize = 64 << 10;

pub struct Segment {
    pub log: String,
    pub number: u64,
    pub length: u64,
    path: PathBuf,
    marker: u64,
    /// Open only while records may still be added.
    writer: Option<File>,
    /// Damage before this offset has been reported.
    checked_to: u64,
    is_damaged: bool,
}

pub struct Record {
    /// Where it is in the file, with its header.
    pub span: Range<u64>,
    pub content: StoredRecord,
}

/// Reads the unfinished records in order.
pub struct Records<'a> {
    segment: &'a mut Segment,
    reader: BufReader<File>,
    pub offset: u64,
    /// At least as many as the records that it has passed, finished and damaged ones included.
    pub passed: u64,
}

struct Header {
    length: u32,
    checksum: u32,
    is_finished: bool,
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

impl Segment {
    pub fn create(folder: &Path, log: &str, number: u64) -> io::Result<Self> {
        let marker = rand::random();
        let path = folder.join(format!("{log}-{number:012}-{marker:016x}.log"));
        let writer = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        sync_folder(folder)?;
        let (log, writer) = (log.into(), Some(writer));
        Ok(Self { log, number, length: 0, path, marker, writer, checked_to: 0, is_damaged: false })
    }

    /// Every segment in the folder, by log and then by number.
    pub fn list(folder: &Path) -> io::Result<Vec<Self>> {
        let mut segments = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            segments.extend(Self::existing(entry.path(), entry.metadata()?.len()));
        }
        segments.sort_by(|a, b| (&a.log, a.number).cmp(&(&b.log, b.number)));
        Ok(segments)
    }

    fn existing(path: PathBuf, length: u64) -> Option<Self> {
        let mut parts = path.file_name()?.to_str()?.strip_suffix(".log")?.split('-');
        let (log, number) = (parts.next()?.into(), parts.next()?.parse().ok()?);
        let marker = u64::from_str_radix(parts.next()?, 16).ok()?;
        Some(Self {
            log,
            number,
            length,
            path,
            marker,
            writer: None,
            checked_to: 0,
            is_damaged: false,
        })
    }

    pub fn takes_more(&self, size_limit: u64) -> bool {
        self.writer.is_some() && self.length < size_limit
    }

    pub fn seal(&mut self) {
        self.writer = None;
    }

    /// Returns once they are synced. After a failure none of them is in the file, if it can be cut.
    pub fn append<'a>(&mut self, payloads: impl IntoIterator<Item = &'a [u8]>) -> io::Result<()> {
        let mut bytes = Vec::new();
        for payload in payloads {
            let (length, checksum) = (payload.len() as u32, crc32fast::hash(payload));
            bytes.extend(self.header(&Header { length, checksum, is_finished: false }));
            bytes.extend_from_slice(payload);
        }
        let file = self.writer.as_ref().ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let Err(error) = file.write_all_at(&bytes, self.length).and_then(|()| file.sync_data())
        else {
            self.length += bytes.len() as u64;
            return Ok(());
        };
        match file.set_len(self.length) {
            Ok(()) => Err(error),
            Err(second) => {
                self.seal();
                Err(io::Error::other(format!("{error}; then {second}")))
            }
        }
    }

    /// Makes each span one finished record. With `free_space`, gives the disk its blocks back too.
    pub fn finish(&self, spans: &[Range<u64>], sync: bool, free_space: bool) -> io::Result<()> {
        let file = File::options().write(true).open(&self.path)?;
        let spans = || spans.iter().filter(|span| span.end - span.start >= HEADER_BYTES);
        for span in spans() {
            let length = (span.end - span.start - HEADER_BYTES) as u32;
            let header = self.header(&Header { length, checksum: 0, is_finished: true });
            file.write_all_at(&header, span.start)?;
        }
        if sync || free_space {
            file.sync_data()?;
        }
        if free_space && !self.is_damaged {
            spans().for_each(|span| punch_hole(&file, span.start + HEADER_BYTES..span.end));
        }
        Ok(())
    }

    pub fn remove(&self) {
        if let Err(error) = fs::remove_file(&self.path) {
            tracing::error!(file = %self.path.display(), %error, "cannot remove a file of the outbox");
        }
    }

    pub fn records(&mut self, offset: u64) -> io::Result<Records<'_>> {
        let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, File::open(&self.path)?);
        reader.seek(SeekFrom::Start(offset))?;
        Ok(Records { segment: self, reader, offset, passed: 0 })
    }

    fn header(&self, header: &Header) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_BYTES as usize);
        bytes.put_u64(self.marker);
        bytes.put_u32(header.length);
        bytes.put_u32(header.checksum);
        bytes.put_u8(header.is_finished.into());
        bytes.put_u32(crc32fast::hash(&bytes));
        bytes
    }

    fn parse_header(&self, bytes: &[u8]) -> Option<Header> {
        let (mut fields, mut checksum) = bytes.split_at_checked(CHECKED_BYTES)?;
        let is_sound = checksum.try_get_u32() == Ok(crc32fast::hash(fields))
            && fields.get_u64() == self.marker;
        is_sound.then(|| Header {
            length: fields.get_u32(),
            checksum: fields.get_u32(),
            is_finished: fields.get_u8() == 1,
        })
    }

    fn report_damage(&mut self, span: Range<u64>) {
        if span.start < self.checked_to {
            return;
        }
        (self.checked_to, self.is_damaged) = (span.end, true);
        METRICS.outbox_damage.inc();
        let kept_as = keep_damaged(&self.path);
        tracing::error!(
            file = %self.path.display(),
            offset = span.start,
            bytes = span.end - span.start,
            kept_as,
            "the outbox is damaged; the messages in these bytes cannot be sent, and the rest will be"
        );
    }
}

/// Returns where the file is kept, or why it is not.
pub fn keep_damaged(path: &Path) -> String {
    let folder = path.with_file_name(DAMAGED_FOLDER);
    let kept = folder.join(path.file_name().unwrap_or_default());
    // A link needs no space, but shows the marks that are made later.
    let copy = || {
        fs::copy(path, &kept).map(drop).or_else(|_| {
            let _ = fs::remove_file(&kept);
            fs::hard_link(path, &kept)
        })
    };
    match fs::create_dir_all(&folder).and_then(|()| if kept.exists() { Ok(()) } else { copy() }) {
        Ok(()) => kept.display().to_string(),
        Err(error) => format!("nowhere: {error}"),
    }
}

#[cfg(target_os = "linux")]
fn punch_hole(file: &File, span: Range<u64>) {
    use rustix::fs::FallocateFlags as Flags;
    // Not every file system can, and then the space comes back with the whole file.
    let _ = rustix::fs::fallocate(
        file,
        Flags::PUNCH_HOLE | Flags::KEEP_SIZE,
        span.start,
        span.end - span.start,
    );
}

#[cfg(not(target_os = "linux"))]
fn punch_hole(_: &File, _: Range<u64>) {}

impl Records<'_> {
    pub fn next(&mut self) -> io::Result<Option<Record>> {
        while self.offset < self.segment.length {
            let (start, left) = (self.offset, self.segment.length - self.offset);
            let head = self.read(HEADER_BYTES.min(left))?;
            let header = self.segment.parse_header(&head);
            let end =
                start + HEADER_BYTES + header.as_ref().map_or(0, |header| header.length.into());
            self.passed += 1;

            if end > self.segment.length {
                // A crash cut this write short, so its caller was never told OK.
                let file = self.segment.path.display();
                tracing::warn!(%file, offset = start, "skipped a record that was cut short");
                (self.segment.length, self.offset) = (start, start);
                break;
            }
            match header {
                Some(Header { is_finished: true, length, .. }) => {
                    self.reader.seek_relative(length.into())?
                }
                Some(Header { length, checksum, .. }) => {
                    let payload = self.read(length.into())?;
                    let sound = (crc32fast::hash(&payload) == checksum).then_some(&payload[..]);
                    if let Some(Ok(content)) = sound.map(StoredRecord::decode) {
                        self.offset = end;
                        return Ok(Some(Record { span: start..end, content }));
                    }
                    self.segment.report_damage(start..end);
                }
                None => {
                    self.skip_to_next_marker()?;
                    self.passed += (self.offset - start) / HEADER_BYTES;
                    self.segment.report_damage(start..self.offset);
                    continue;
                }
            }
            self.offset = end;
        }
        Ok(None)
    }

    /// Gives fewer bytes where the file has been cut since it was opened.
    fn read(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length as usize);
        self.reader.by_ref().take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn skip_to_next_marker(&mut self) -> io::Result<()> {
        let from = self.reader.seek(SeekFrom::Start(self.offset + 1))?;
        let rest = self.read(self.segment.length - from)?;
        let found = memchr::memmem::find(&rest, &self.segment.marker.to_be_bytes());
        self.offset = found.map_or(self.segment.length, |at| from + at as u64);
        self.reader.seek(SeekFrom::Start(self.offset)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{pb::internal::Publication, seeded};

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn damage_costs_exactly_the_records_that_it_hits(
            sizes in prop::collection::vec(0..3000usize, 1..20),
            at: prop::sample::Index,
            width in prop_oneof![Just(1), 2..5000u64],
        ) {
            let folder = tempfile::tempdir().unwrap();
            let (mut segment, mut written) = (Segment::create(folder.path(), "log", 1).unwrap(), Vec::new());
            for (size, id) in sizes.into_iter().zip(1..) {
                let publication = Some(Publication { body: vec![7; size].into(), ..Default::default() });
                let (content, start) = (StoredRecord { id, publication, ..Default::default() }, segment.length);
                segment.append([&content.encode_to_vec()[..]]).unwrap();
                written.push(Record { span: start..segment.length, content });
            }
            let start = at.index(segment.length as usize) as u64;
            let hit = start..segment.length.min(start + width);
            let mut bytes = fs::read(&segment.path).unwrap();
            bytes[hit.start as usize..hit.end as usize].iter_mut().for_each(|byte| *byte ^= 0x10);
            fs::write(&segment.path, &bytes).unwrap();

            let mut records = segment.records(0).unwrap();
            let read: Vec<_> = std::iter::from_fn(|| records.next().unwrap()).map(|record| record.content).collect();
            written.retain(|record| record.span.end <= hit.start || hit.end <= record.span.start);
            prop_assert_eq!(read, written.into_iter().map(|record| record.content).collect::<Vec<_>>());
            let kept = fs::read_dir(folder.path().join(DAMAGED_FOLDER)).unwrap().next().unwrap().unwrap();
            prop_assert_eq!(fs::read(kept.path()).unwrap(), bytes);
        }
    }
}
