//! State that an identity keeps between its calls.

use std::{sync::Arc, time::Duration};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A value that nobody holds is kept for at least this long.
const MEMORY: Duration = Duration::from_hours(1);

/// The least recently used comes first.
pub struct PerIdentity<T>(Mutex<LinkedHashMap<Arc<str>, Kept<T>>>);

struct Kept<T> {
    value: Arc<T>,
    used_at: Instant,
}

impl<T> Default for PerIdentity<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> PerIdentity<T> {
    pub fn get(&self, owner: &Arc<str>, make: impl FnOnce() -> T) -> Arc<T> {
        let (mut kept, used_at) = (self.0.lock(), Instant::now());
        let value = kept.remove(owner).map_or_else(|| make().into(), |found| found.value);
        while kept.front().is_some_and(|(_, oldest)| oldest.used_at + MEMORY < used_at)
            && let Some((name, Kept { value, .. })) = kept.pop_front()
        {
            if Arc::strong_count(&value) > 1 {
                kept.insert(name, Kept { value, used_at });
            }
        }
        kept.insert(owner.clone(), Kept { value: value.clone(), used_at });
        value
    }
}
