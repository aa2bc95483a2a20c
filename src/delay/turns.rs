//! A share of the mover for each target, so that one that never confirms holds up no other.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::retry_route::Destination;
use crate::{broker::Message, quota::InUse};

/// A message takes one permit for each of these, and at least one.
const PERMIT_BYTES: usize = 32 << 10;
const PERMITS_PER_KEY: usize = 128;
/// Any number of an exchange's keys can lead to the same queue.
const PERMITS_PER_EXCHANGE: usize = 256;
/// A target that has confirmed nothing for this long is stuck.
const PATIENCE: Duration = Duration::from_millis(500);

/// An exchange, and one of its keys or all of them.
#[derive(PartialEq, Eq, Hash)]
struct Name {
    exchange: String,
    key: Option<String>,
}

#[derive(Default)]
pub(super) struct Turns(InUse<Name, Target>);

struct Target {
    size: usize,
    permits: Semaphore,
    last_progress: Mutex<Instant>,
}

impl Turns {
    /// Runs `send` when the message's target has room. `None` if it is stuck, and nothing was sent.
    pub async fn run<T>(&self, message: &Message, send: impl Future<Output = T>) -> Option<T> {
        let Destination { exchange, routing_key } = Destination::of(message);
        let mut targets =
            vec![self.target(
                Name { exchange: exchange.clone(), key: Some(routing_key) },
                PERMITS_PER_KEY,
            )];
        if !exchange.is_empty() {
            targets.push(self.target(Name { exchange, key: None }, PERMITS_PER_EXCHANGE));
        }
        let mut turns = Vec::new();
        for target in &targets {
            turns.push(target.turn(message.body.len()).await?);
        }
        let outcome = send.await;
        targets.iter().for_each(|target| *target.last_progress.lock() = Instant::now());
        Some(outcome)
    }

    fn target(&self, name: Name, size: usize) -> Arc<Target> {
        self.0.get_or_make(name, || Target {
            size,
            permits: Semaphore::new(size),
            last_progress: Instant::now().into(),
        })
    }
}

impl Target {
    async fn turn(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if self.permits.available_permits() == self.size {
            *self.last_progress.lock() = Instant::now();
        }
        let wanted = bytes.div_ceil(PERMIT_BYTES).clamp(1, PERMITS_PER_KEY);
        let mut turn = std::pin::pin!(self.permits.acquire_many(wanted as u32));
        loop {
            let seen = *self.last_progress.lock();
            match timeout_at(seen + PATIENCE, &mut turn).await {
                Ok(turn) => return turn.ok(),
                Err(_) if *self.last_progress.lock() == seen => return None,
                Err(_) => {}
            }
        }
    }
}
