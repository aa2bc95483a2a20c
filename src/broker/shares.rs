//! A few places for each identity in the line for something that all of them share.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub(super) struct Shares<const PLACES: usize>(Mutex<HashMap<String, Weak<Semaphore>>>);

impl<const PLACES: usize> Shares<PLACES> {
    pub async fn place_for(&self, owner: &str) -> Option<OwnedSemaphorePermit> {
        self.share_of(owner).acquire_owned().await.ok()
    }

    fn share_of(&self, owner: &str) -> Arc<Semaphore> {
        let mut shares = self.0.lock();
        shares.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            if shares.len() == shares.capacity() {
                shares.retain(|_, share| share.strong_count() > 0);
            }
            let share = Arc::new(Semaphore::new(PLACES));
            shares.insert(owner.into(), Arc::downgrade(&share));
            share
        })
    }
}
