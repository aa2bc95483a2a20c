//! A map that remembers only its latest entries.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
};

pub struct Window<K, V> {
    entries: HashMap<K, V>,
    oldest_first: VecDeque<K>,
}

impl<K, V> Default for Window<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), oldest_first: VecDeque::new() }
    }
}

impl<K: Hash + Eq + Clone, V> Window<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    /// Adds an entry, and forgets the oldest ones beyond `capacity`.
    pub fn insert(&mut self, key: K, value: V, capacity: usize) {
        if self.entries.insert(key.clone(), value).is_none() {
            self.oldest_first.push_back(key);
        }
        let excess = self.oldest_first.len().saturating_sub(capacity);
        for forgotten in self.oldest_first.drain(..excess) {
            self.entries.remove(&forgotten);
        }
    }
}
