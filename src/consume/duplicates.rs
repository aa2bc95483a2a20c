//! The messages that one identity recently acknowledged, by queue.

use std::sync::Arc;

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::{
    broker::{Message, VhostKey},
    model::{Digest, digest},
    pb::Deduplication,
    quota::{Budget, RecentKeys},
};

const DEFAULT_WINDOW: usize = 10_000;
pub(super) const MAX_WINDOW: u32 = 1_000_000;
const QUEUES: usize = 1024;

type Acknowledged = Arc<Mutex<RecentKeys<()>>>;

pub struct Duplicates(Mutex<LruCache<Digest, Acknowledged>>);

pub struct Deduplicator {
    settings: Deduplication,
    acknowledged: Acknowledged,
}

impl Default for Duplicates {
    fn default() -> Self {
        Self(LruCache::new(QUEUES).into())
    }
}

impl Duplicates {
    pub(super) fn of_queue(
        &self,
        vhost: &VhostKey,
        queue: &str,
        settings: Deduplication,
        budget: &Budget,
    ) -> Deduplicator {
        let (mut queues, key) = (
            self.0.lock(),
            digest(&[vhost.broker.as_bytes(), vhost.vhost.as_bytes(), queue.as_bytes()]),
        );
        let acknowledged =
            queues.remove(&key).unwrap_or_else(|| Arc::new(RecentKeys::new(budget, 0).into()));
        queues.insert(key, acknowledged.clone());
        Deduplicator { settings, acknowledged }
    }
}

impl Deduplicator {
    /// `None` for a message without the id, which is never a duplicate.
    pub fn key(&self, message: &Message, routing_key: &str) -> Option<Digest> {
        let (id, field) = match self.settings.by_correlation_id {
            true => (message.correlation_id(), "properties.correlation_id"),
            false => (message.message_id(), "properties.message_id"),
        };
        // Repaired text is not unique; the bytes behind it are.
        let raw = |field: &str| message.raw_fields.get(field).map_or(&[][..], |bytes| bytes);
        let id = id.filter(|id| !id.is_empty())?;
        Some(digest(&[
            id.as_bytes(),
            raw(field),
            routing_key.as_bytes(),
            raw("routing_key"),
            &message.body,
        ]))
    }

    pub fn contains(&self, key: &Digest) -> bool {
        self.acknowledged.lock().get(key).is_some()
    }

    pub fn record(&self, key: Digest) {
        let window =
            if self.settings.window == 0 { DEFAULT_WINDOW } else { self.settings.window as usize };
        self.acknowledged.lock().insert(key, (), window);
    }
}
