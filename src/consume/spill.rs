//! Unsettled messages, which a retry needs again.
//!
//! AMQP bounds a prefetch only in messages, and changing it means consuming anew, which hands over
//! a single active consumer's turn and deletes an auto-delete queue. So the bound in bytes is kept
//! here: what does not fit in memory waits in a file that has no name.

use std::{
    borrow::Cow,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::task::spawn_blocking;

use crate::{
    broker::Message,
    config::Limits,
    model::{Failure, Result},
    pb::internal::Parcel,
    quota::{Budget, Limit, Permit, Quota},
    telemetry::{Counted, METRICS},
};

/// A file is given back once all its messages are settled, so each is kept small.
const FILE_BYTES: u64 = 16 << 20;
/// What a spilled message still takes in memory, in its source's table.
const ENTRY_BYTES: usize = 256;

/// Holds one source's messages.
pub struct Holder {
    folder: Arc<PathBuf>,
    own_memory: Budget,
    quota: Arc<Quota>,
    file: Weak<SpillFile>,
    written: u64,
}

struct SpillFile {
    /// Taken only to be closed.
    file: Option<File>,
    size: Mutex<(Permit, Counted)>,
}

#[derive(Clone)]
pub struct Held(Arc<Location>);

#[allow(clippy::large_enum_variant)]
enum Location {
    Memory { message: Message, size: usize, _permits: [Permit; 2] },
    Disk { file: Arc<SpillFile>, offset: u64, size: usize, _entry: Permit },
}

impl Holder {
    pub fn new(folder: Arc<PathBuf>, quota: &Arc<Quota>, limits: &Limits) -> Self {
        let own_memory = Budget::alone(Limit::new(limits.prefetch_bytes_per_source.0, "bytes"));
        Self { folder, own_memory, quota: quota.clone(), file: Weak::new(), written: 0 }
    }

    pub async fn hold(&mut self, message: Message) -> Result<Held> {
        let size = message.size();
        let permits = self
            .own_memory
            .try_take(size)
            .and_then(|own| Ok([own, self.quota.prefetch.try_take(size + ENTRY_BYTES)?]));
        let location = match permits {
            Ok(permits) => Location::Memory { message, size, _permits: permits },
            Err(_) => Box::pin(self.spill(message)).await?,
        };
        Ok(Held(location.into()))
    }

    async fn spill(&mut self, message: Message) -> Result<Location> {
        let head = message.to_parcel().encode_length_delimited_to_vec();
        let size = head.len() + message.body.len();
        let (space, entry) =
            (self.quota.spill.try_take(size)?, self.quota.calls.try_take(ENTRY_BYTES)?);
        let current = self.file.upgrade().filter(|_| self.written < FILE_BYTES);
        let offset = if current.is_some() { self.written } else { 0 };
        let (folder, empty) = (self.folder.clone(), self.quota.spill.force(0));

        let file = off_thread(move || {
            let file = match current {
                Some(file) => file,
                None => Arc::new(SpillFile {
                    file: Some(tempfile::tempfile_in(&*folder)?),
                    size: (empty, Counted::new(&METRICS.spilled_bytes, 0)).into(),
                }),
            };
            file.open()?.write_all_at(&head, offset)?;
            file.open()?.write_all_at(&message.body, offset + head.len() as u64)?;
            let (permit, counted) = &mut *file.size.lock();
            permit.merge(space);
            counted.add(size);
            Ok(file.clone())
        });
        let file = file.await?;
        (self.file, self.written) = (Arc::downgrade(&file), offset + size as u64);
        Ok(Location::Disk { file, offset, size, _entry: entry })
    }
}

impl SpillFile {
    fn open(&self) -> io::Result<&File> {
        self.file.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Drop for SpillFile {
    /// Closing frees its blocks, which can wait for the disk.
    fn drop(&mut self) {
        if let (file, Ok(runtime)) = (self.file.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| {
        Failure::limit(format!(
            "the unsettled deliveries are past limits.prefetch_bytes, and their temporary file \
             failed: {error}; use a smaller prefetch"
        ))
    })
}

impl Held {
    pub fn size(&self) -> usize {
        let (Location::Memory { size, .. } | Location::Disk { size, .. }) = &*self.0;
        *size
    }

    pub async fn load(&self) -> Result<Cow<'_, Message>> {
        let (file, offset, size) = match &*self.0 {
            Location::Memory { message, .. } => return Ok(Cow::Borrowed(message)),
            Location::Disk { file, offset, size, .. } => (file.clone(), *offset, *size),
        };
        let read = off_thread(move || {
            let mut bytes = vec![0; size];
            file.open()?.read_exact_at(&mut bytes, offset)?;
            let mut bytes = Bytes::from(bytes);
            let head = Parcel::decode_length_delimited(&mut bytes)?;
            Message::from_parcel(head, bytes).ok_or(io::ErrorKind::InvalidData.into())
        });
        read.await.map(Cow::Owned)
    }
}
