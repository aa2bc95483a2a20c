//! A few places for each identity in the line for something that all of them share.

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::InUse;

#[derive(Default)]
pub(super) struct Shares<const PLACES: usize>(InUse<String, Semaphore>);

impl<const PLACES: usize> Shares<PLACES> {
    pub async fn place_for(&self, owner: &str) -> Option<OwnedSemaphorePermit> {
        self.0.get_or_make(owner.into(), || Semaphore::new(PLACES)).acquire_owned().await.ok()
    }
}

/// Runs so many jobs at once, and one for each identity.
pub(super) struct Turns<const AT_ONCE: usize> {
    shares: Shares<1>,
    running: Semaphore,
}

impl<const AT_ONCE: usize> Default for Turns<AT_ONCE> {
    fn default() -> Self {
        Self { shares: Shares::default(), running: Semaphore::new(AT_ONCE) }
    }
}

impl<const AT_ONCE: usize> Turns<AT_ONCE> {
    pub async fn run<T>(&self, owner: &str, job: impl Future<Output = T>) -> T {
        let _turn = (self.shares.place_for(owner).await, self.running.acquire().await);
        job.await
    }
}
