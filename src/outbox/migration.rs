//! Moves the messages of format 1, one redb file, into segments. The only user of redb.
//!
//! The segments are written in a folder of their own. Moving the old file into that folder is the
//! one step that commits them, so a kill before it starts again, and a kill after it only finishes.

use std::{
    collections::HashMap,
    fs, io,
    panic::{self, AssertUnwindSafe},
    path::Path,
};

use prost::Message;
use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition};

use super::{
    BacklogKey, backlog_log, parked_log,
    segment::{Segment, keep_damaged, sync_folder},
};
use crate::{
    model::{Failure, time},
    pb::internal::{Chunk, Parked, Publication, StoredRecord},
    telemetry::METRICS,
};

const OLD_FILE: &str = "outbox.redb";
const CACHE_BYTES: usize = 4 << 20;
/// Records are gathered up to this size, so that each does not cost a sync.
const WRITE_BYTES: usize = 1 << 20;

/// `format`, and `next_id`, from which chunks and parked messages are numbered.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// By broker, virtual host and id.
const CHUNKS: TableDefinition<(&str, &str, u64), &[u8]> = TableDefinition::new("chunks");
const PARKED: TableDefinition<u64, &[u8]> = TableDefinition::new("parked");
const PARKED_PUBLICATIONS: TableDefinition<u64, &[u8]> =
    TableDefinition::new("parked_publications");

pub fn from_format_1(data_dir: &Path, outbox: &Path) -> io::Result<()> {
    let (old, staging) = (data_dir.join(OLD_FILE), data_dir.join("outbox.migrating"));
    if old.exists() && !staging.join(OLD_FILE).exists() {
        tracing::info!(file = %old.display(), "migrating the outbox from format 1");
        if staging.exists() {
            fs::remove_dir_all(&staging)?;
        }
        fs::create_dir(&staging)?;
        convert(&old, Writer::new(&staging, outbox)?)?;
        fs::rename(&old, staging.join(OLD_FILE))?;
        sync_folder(&staging).and_then(|()| sync_folder(data_dir))?;
    }
    if staging.exists() {
        for entry in fs::read_dir(&staging)? {
            let name = entry?.file_name();
            if name != OLD_FILE {
                fs::rename(staging.join(&name), outbox.join(&name))?;
            }
        }
        sync_folder(outbox)?;
        fs::remove_dir_all(&staging)?;
    }
    Ok(())
}

fn convert(path: &Path, mut writer: Writer<'_>) -> io::Result<()> {
    let open = || Database::builder().set_cache_size(CACHE_BYTES).create(path);
    // redb panics over some damage.
    let is_sound = match panic::catch_unwind(|| open()?.check_integrity()) {
        Ok(Err(DatabaseError::DatabaseAlreadyOpen)) => {
            return Err(io::Error::other("another gateway is using it"));
        }
        Ok(Err(DatabaseError::Storage(redb::StorageError::Io(error))))
            if error.raw_os_error().is_some() =>
        {
            return Err(error);
        }
        checked => matches!(checked, Ok(Ok(true))),
    };
    let copied = panic::catch_unwind(AssertUnwindSafe(|| copy(&open()?, &mut writer, is_sound)));
    if let Some(error) = writer.error.take() {
        return Err(error);
    }
    if !is_sound || !matches!(copied, Ok(Ok(()))) {
        METRICS.outbox_damage.inc();
        let kept_as = keep_damaged(path);
        tracing::error!(
            kept_as,
            "the outbox of format 1 is damaged. It does not say where, so every message that could \
             be read is parked"
        );
    }
    writer.finish()
}

fn copy(database: &Database, writer: &mut Writer<'_>, is_sound: bool) -> Result<(), redb::Error> {
    let transaction = database.begin_read()?;
    let meta = match transaction.open_table(META) {
        // A gateway that was killed at its very first start left no tables.
        Err(redb::TableError::TableDoesNotExist(_)) => return Ok(()),
        meta => meta?,
    };
    let (notes, id_base) = (transaction.open_table(PARKED)?, writer.next_id - 1);
    for row in transaction.open_table(PARKED_PUBLICATIONS)?.iter()? {
        let (id, publication) = row?;
        let note = notes.get(id.value())?.and_then(|note| Parked::decode(note.value()).ok());
        let Parked { failure, parked_at: stored_at, .. } = note.unwrap_or_default();
        if let Ok(publication) = Publication::decode(publication.value()) {
            writer.add(StoredRecord {
                publication: Some(publication),
                stored_at,
                id: id_base + id.value(),
                failure,
            });
        }
    }
    writer.next_id = writer.next_id.max(id_base + meta.get("next_id")?.map_or(1, |id| id.value()));

    for row in transaction.open_table(CHUNKS)?.iter()? {
        let Chunk { publications, stored_at, .. } =
            Chunk::decode(row?.1.value()).unwrap_or_default();
        for publication in
            publications.into_iter().filter_map(|bytes| Publication::decode(bytes).ok())
        {
            let mut record =
                StoredRecord { publication: Some(publication), stored_at, ..Default::default() };
            if !is_sound {
                let failure =
                    Failure::invalid("the outbox's file was damaged; check it before a retry");
                (record.id, record.failure, record.stored_at) =
                    (writer.next_id, Some(failure.into()), Some(time::now()));
            }
            writer.add(record);
        }
    }
    Ok(())
}

/// Writes records to the logs that they belong in.
struct Writer<'a> {
    folder: &'a Path,
    /// Past everything in the outbox, which is not empty after a downgrade and a second upgrade.
    next_number: u64,
    next_id: u64,
    logs: HashMap<String, Log>,
    gathered_bytes: usize,
    /// Kept apart from redb's errors, which mean damage.
    error: Option<io::Error>,
}

#[derive(Default)]
struct Log {
    segment: Option<Segment>,
    /// Each with its id, if it is parked.
    gathered: Vec<(u64, Vec<u8>)>,
}

impl<'a> Writer<'a> {
    fn new(folder: &'a Path, outbox: &Path) -> io::Result<Self> {
        let first_free = Segment::list(outbox)?
            .iter()
            .map(|segment| segment.number + segment.length)
            .max()
            .unwrap_or(0)
            + 1;
        Ok(Self {
            folder,
            next_number: first_free,
            next_id: first_free,
            logs: HashMap::new(),
            gathered_bytes: 0,
            error: None,
        })
    }

    fn add(&mut self, record: StoredRecord) {
        let name = match record.publication.as_ref().filter(|_| record.id == 0) {
            Some(waiting) => BacklogKey::new(waiting.owner.as_str().into(), waiting).log_name(),
            None => parked_log::LOG_NAME.into(),
        };
        self.next_id = self.next_id.max(record.id + 1);
        self.gathered_bytes += record.encoded_len();
        self.logs.entry(name).or_default().gathered.push((record.id, record.encode_to_vec()));
        if self.gathered_bytes >= WRITE_BYTES
            && let Err(error) = self.flush()
        {
            self.error = Some(error);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.gathered_bytes = 0;
        for (name, log) in &mut self.logs {
            let gathered = std::mem::take(&mut log.gathered);
            let (number, size_limit) = match gathered.first() {
                None => continue,
                Some((0, _)) => (self.next_number, backlog_log::SEGMENT_BYTES),
                Some((id, _)) => (*id, parked_log::SEGMENT_BYTES),
            };
            let segment = match &mut log.segment {
                Some(segment) if segment.takes_more(size_limit) => segment,
                full => full.insert(Segment::create(self.folder, name, number)?),
            };
            self.next_number += 1;
            segment.append(gathered.iter().map(|(_, payload)| payload.as_slice()))?;
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        // An empty segment, whose number says which ids have been used.
        Segment::create(self.folder, parked_log::LOG_NAME, self.next_id).map(drop)
    }
}
