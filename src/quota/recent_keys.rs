//! The latest keys that an identity used, within its memory budget.

use hashlink::LinkedHashMap;

use super::{Budget, Permit};
use crate::model::Digest;

/// A key, its links, its place in the table, and a short value.
const ENTRY_BYTES: usize = 48;

pub struct RecentKeys<V> {
    entries: LinkedHashMap<Digest, V>,
    budget: Budget,
    permit: Permit,
    entry_bytes: usize,
}

impl<V> RecentKeys<V> {
    /// `heap_bytes` is about what each value holds besides itself.
    pub fn new(budget: &Budget, heap_bytes: usize) -> Self {
        let entry_bytes = ENTRY_BYTES + size_of::<V>() + heap_bytes;
        Self {
            entries: LinkedHashMap::new(),
            budget: budget.clone(),
            permit: budget.force(0),
            entry_bytes,
        }
    }

    pub fn get(&self, key: &Digest) -> Option<&V> {
        self.entries.get(key)
    }

    /// Forgets the oldest beyond `capacity`, or to make room where the budget has none.
    pub fn insert(&mut self, key: Digest, value: V, capacity: usize) {
        if self.entries.insert(key, value).is_some() {
            return;
        }
        match self.budget.try_take(self.entry_bytes) {
            Ok(permit) => self.permit.merge(permit),
            Err(_) => _ = self.entries.pop_front(),
        }
        while self.entries.len() > capacity {
            self.entries.pop_front();
            self.permit.split(self.entry_bytes);
        }
    }
}
