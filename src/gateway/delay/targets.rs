//! A share of the mover for each target, so that one that never confirms holds up no other.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use super::RETURN_HEADER;
use crate::{broker::Message, model::InUse, pb::FieldValue};

/// A message takes one place for each of these, and at least one.
const PLACE_BYTES: usize = 32 << 10;
const PLACES_PER_KEY: usize = 128;
/// Any number of an exchange's keys can lead to the same queue.
const PLACES_PER_EXCHANGE: usize = 256;
/// A target that has confirmed nothing for this long is stuck.
const PATIENCE: Duration = Duration::from_millis(500);

/// An exchange, and one of its keys or all of them.
type Name = (String, Option<String>);

#[derive(Default)]
pub(super) struct Targets(InUse<Name, Target>);

struct Target {
    places: usize,
    room: Semaphore,
    last_progress: Mutex<Instant>,
}

/// Its exchange and routing key; for a retry, its queue as the default exchange would reach it.
pub(super) fn target_of(message: &Message) -> (String, String) {
    match message.header(RETURN_HEADER).as_ref().and_then(FieldValue::as_text) {
        Some(queue) => (String::new(), queue.into()),
        None => (message.exchange.clone(), message.routing_key.clone()),
    }
}

impl Targets {
    /// Runs `send` when the message's target has room. `None` if it is stuck, and nothing was sent.
    pub async fn in_turn<T>(&self, message: &Message, send: impl Future<Output = T>) -> Option<T> {
        let (exchange, key) = target_of(message);
        let mut targets = vec![self.target((exchange.clone(), Some(key)), PLACES_PER_KEY)];
        if !exchange.is_empty() {
            targets.push(self.target((exchange, None), PLACES_PER_EXCHANGE));
        }
        let mut turns = Vec::new();
        for target in &targets {
            turns.push(target.turn(message.body.len()).await?);
        }
        let outcome = send.await;
        targets.iter().for_each(|target| *target.last_progress.lock() = Instant::now());
        Some(outcome)
    }

    fn target(&self, name: Name, places: usize) -> Arc<Target> {
        self.0.get_or_make(name, || Target {
            places,
            room: Semaphore::new(places),
            last_progress: Instant::now().into(),
        })
    }
}

impl Target {
    async fn turn(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if self.room.available_permits() == self.places {
            *self.last_progress.lock() = Instant::now();
        }
        let wanted = bytes.div_ceil(PLACE_BYTES).clamp(1, PLACES_PER_KEY);
        let mut turn = std::pin::pin!(self.room.acquire_many(wanted as u32));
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
