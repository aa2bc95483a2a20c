//! Values that are shared by key, and forgotten once nobody holds them.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

pub struct InUse<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for InUse<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> InUse<K, V> {
    pub fn get_or_make(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut values = self.0.lock();
        values.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            // Only before the map would grow, which keeps the cost of each call constant.
            if values.len() == values.capacity() {
                values.retain(|_, value| value.strong_count() > 0);
            }
            let value = Arc::new(make());
            values.insert(key, Arc::downgrade(&value));
            value
        })
    }
}
