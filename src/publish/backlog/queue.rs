//! Where a backlog's messages wait: on disk, or in memory.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};

use crate::{
    outbox::{BacklogKey, BacklogReader, Location, Outbox, Refused, Stored},
    pb::internal::Publication,
    publish::admission::weight,
    quota::{Budget, Permit},
    telemetry::{Counted, METRICS},
};

/// How long a disk that failed is left alone.
const DISK_PAUSE: Duration = Duration::from_secs(1);
/// Well inside the outbox's reserve, so that parking gets on even when the disk is full.
pub const PARKING_BYTES: usize = 256 << 10;

/// The running BUFFERED backlogs. Each takes itself out under this lock, so nothing is left behind.
pub type Buffers = Arc<Mutex<HashMap<BacklogKey, mpsc::UnboundedSender<Waiting>>>>;

pub enum Queue {
    Stored {
        reader: BacklogReader,
        outbox: Arc<Outbox>,
    },
    Buffered {
        key: BacklogKey,
        messages: tokio::sync::Mutex<mpsc::UnboundedReceiver<Waiting>>,
        all: Buffers,
    },
}

/// A message that the broker has yet to confirm.
pub struct Waiting {
    pub publication: Publication,
    /// Where it is in the outbox.
    location: Option<Location>,
    window: Option<Permit>,
    _buffer: Option<(Permit, Counted)>,
}

impl Waiting {
    pub fn buffered(publication: Publication, permit: Permit) -> Self {
        let _buffer = Some((permit, Counted::new(&METRICS.buffered_messages, 1)));
        Self { publication, location: None, window: None, _buffer }
    }
}

impl Queue {
    pub fn key(&self) -> &BacklogKey {
        match self {
            Self::Stored { reader, .. } => &reader.key,
            Self::Buffered { key, .. } => key,
        }
    }

    /// The next messages, once `window` has room for them. `None` at the end of the backlog.
    pub async fn next(&self, window: &Budget) -> Option<Vec<Waiting>> {
        match self {
            Self::Buffered { messages, .. } => {
                let mut waiting = messages.lock().await.recv().await?;
                waiting.window =
                    Some(window.take(window.within_share(weight(&waiting.publication))).await);
                Some(vec![waiting])
            }
            Self::Stored { reader, .. } => {
                let _reading = window.take(window.within_share(reader.readable().await?)).await;
                let Ok(stored) = reader.read().await else {
                    sleep(DISK_PAUSE).await;
                    return Some(Vec::new());
                };
                let waiting = stored.into_iter().map(|Stored { publication, location }| Waiting {
                    window: Some(window.force(window.within_share(weight(&publication)))),
                    publication,
                    location: Some(location),
                    _buffer: None,
                });
                Some(waiting.collect())
            }
        }
    }

    /// For a backlog that has sent nothing for long. What was added just before is still sent.
    /// Returns false if it is not idle after all, because a message waits for its window.
    pub fn stop_taking_more(&self) -> bool {
        let Self::Buffered { key, all, messages } = self else { return true };
        let awaits_a_message = messages.try_lock().is_err();
        awaits_a_message && all.lock().remove(key).is_some()
    }

    pub fn finish(&self, waiting: Waiting) {
        if let (Self::Stored { reader, .. }, Some(location)) = (self, waiting.location) {
            reader.finish(location);
        }
    }

    /// Parks stored messages, however long the disk takes to have room, and drops buffered ones.
    pub async fn give_up(&self, refused: Vec<Refused>, originals: Vec<Waiting>) {
        match self {
            Self::Buffered { .. } => _ = METRICS.buffered_dropped.inc_by(refused.len() as u64),
            Self::Stored { outbox, .. } => {
                while outbox.park(refused.clone()).await.is_err() {
                    sleep(DISK_PAUSE).await;
                }
            }
        }
        originals.into_iter().for_each(|waiting| self.finish(waiting));
    }
}
