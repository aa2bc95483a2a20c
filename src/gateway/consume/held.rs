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
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{
    broker::Message,
    config::schema::Limits,
    gateway::{Allowance, Gateway, Tenant},
    model::{Failure, Result},
    pb::internal::Parcel,
    telemetry::{Counted, METRICS},
};

/// A file is given back once all its messages are settled, so each is kept small.
const SEGMENT_BYTES: u64 = 16 << 20;

/// The whole gateway's room for held messages.
pub(super) struct Storage {
    folder: PathBuf,
    memory: Arc<Semaphore>,
    memory_per_source: usize,
    disk: Allowance,
}

/// One source's share of it.
pub struct Holder {
    storage: Arc<Storage>,
    tenant: Arc<Tenant>,
    own_memory: Arc<Semaphore>,
    segment: Weak<Segment>,
    written: u64,
}

struct Segment {
    file: File,
    room: Mutex<Vec<([OwnedSemaphorePermit; 2], Counted)>>,
}

#[derive(Clone)]
pub struct Held(Arc<Whereabouts>);

#[allow(clippy::large_enum_variant)]
enum Whereabouts {
    Memory { message: Message, size: usize, _room: [OwnedSemaphorePermit; 3] },
    Disk { segment: Arc<Segment>, offset: u64, size: usize },
}

impl Storage {
    pub fn new(folder: PathBuf, limits: &Limits) -> Arc<Self> {
        Arc::new(Self {
            folder,
            memory: Semaphore::new(limits.prefetch_bytes.0).into(),
            memory_per_source: limits.prefetch_bytes_per_source.0,
            disk: Allowance::new(
                limits.spill_bytes.0,
                "bytes of unsettled deliveries on disk (limits.spill_bytes)",
            ),
        })
    }
}

impl Holder {
    pub(super) fn new(storage: Arc<Storage>, tenant: Arc<Tenant>) -> Self {
        let own_memory = Semaphore::new(storage.memory_per_source).into();
        Self { storage, tenant, own_memory, segment: Weak::new(), written: 0 }
    }

    pub fn hold(&mut self, message: Message) -> Result<Held> {
        let size = message.size();
        let take = |memory: &Arc<Semaphore>| {
            memory.clone().try_acquire_many_owned(size.try_into().ok()?).ok()
        };
        let whereabouts = match take(&self.own_memory).and_then(|own| {
            Some([own, take(&self.tenant.prefetch_memory)?, take(&self.storage.memory)?])
        }) {
            Some(room) => Whereabouts::Memory { message, size, _room: room },
            None => self.spill(&message)?,
        };
        Ok(Held(whereabouts.into()))
    }

    fn spill(&mut self, message: &Message) -> Result<Whereabouts> {
        let head = message.to_parcel().encode_length_delimited_to_vec();
        let size = head.len() + message.body.len();
        let disk = [self.tenant.spill.take(size)?, self.storage.disk.take(size)?];
        let room = (disk, Counted::new(&METRICS.spilled_bytes, size));
        let segment = blocking(|| {
            let segment = match self.segment.upgrade().filter(|_| self.written < SEGMENT_BYTES) {
                Some(segment) => segment,
                None => {
                    self.written = 0;
                    Arc::new(Segment {
                        file: tempfile::tempfile_in(&self.storage.folder)?,
                        room: Mutex::default(),
                    })
                }
            };
            segment.file.write_all_at(&head, self.written)?;
            segment.file.write_all_at(&message.body, self.written + head.len() as u64)?;
            Ok(segment)
        })
        .map_err(disk_failed)?;
        segment.room.lock().push(room);
        let offset = self.written;
        (self.segment, self.written) = (Arc::downgrade(&segment), offset + size as u64);
        Ok(Whereabouts::Disk { segment, offset, size })
    }
}

fn disk_failed(error: io::Error) -> Failure {
    Failure::limit(format!(
        "the unsettled deliveries are past limits.prefetch_bytes, and their temporary file \
         failed: {error}; use a smaller prefetch"
    ))
}

impl Held {
    pub fn size(&self) -> usize {
        let (Whereabouts::Memory { size, .. } | Whereabouts::Disk { size, .. }) = &*self.0;
        *size
    }

    pub fn load(&self) -> Result<Cow<'_, Message>> {
        match &*self.0 {
            Whereabouts::Memory { message, .. } => Ok(Cow::Borrowed(message)),
            Whereabouts::Disk { segment, offset, size } => {
                let mut bytes = vec![0; *size];
                blocking(|| segment.file.read_exact_at(&mut bytes, *offset))
                    .map_err(disk_failed)?;
                let mut bytes = Bytes::from(bytes);
                let message = Parcel::decode_length_delimited(&mut bytes)
                    .ok()
                    .and_then(|head| Message::from_parcel(head, bytes));
                message
                    .map(Cow::Owned)
                    .ok_or_else(|| disk_failed(io::ErrorKind::InvalidData.into()))
            }
        }
    }
}

impl Gateway {
    /// A held message that is published again counts as in flight like any other.
    pub(in crate::gateway) async fn room_for(
        &self,
        tenant: &Tenant,
        held: &Held,
    ) -> [Option<OwnedSemaphorePermit>; 2] {
        let take = |room: &Arc<Semaphore>, limit: usize| {
            room.clone().acquire_many_owned(held.size().min(limit) as u32)
        };
        let own = take(&tenant.in_flight, self.limits.in_flight_bytes_per_identity.0).await.ok();
        [own, take(&self.in_flight, self.limits.in_flight_bytes.0).await.ok()]
    }
}

/// On a runtime of one thread there is no other to hand the tasks to. The page cache keeps it
/// short.
fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}
