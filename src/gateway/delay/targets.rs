//! A share of the mover for each target, so that one that never confirms holds up no other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::RETURN_HEADER;
use crate::{broker::Message, pb::FieldValue};

const UNCONFIRMED_PER_TARGET: usize = 128;
/// A target that has confirmed nothing for this long is stuck.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Targets(Mutex<HashMap<(String, String), Arc<Target>>>);

struct Target {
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
        let target = {
            let mut targets = self.0.lock();
            if targets.len() == targets.capacity() {
                targets.retain(|_, target| Arc::strong_count(target) > 1);
            }
            let fresh = || {
                Target {
                    room: Semaphore::new(UNCONFIRMED_PER_TARGET),
                    last_progress: Instant::now().into(),
                }
                .into()
            };
            targets.entry(target_of(message)).or_insert_with(fresh).clone()
        };
        if target.room.available_permits() == UNCONFIRMED_PER_TARGET {
            *target.last_progress.lock() = Instant::now();
        }
        let mut turn = std::pin::pin!(target.room.acquire());
        let _turn = loop {
            let seen = *target.last_progress.lock();
            match timeout_at(seen + PATIENCE, &mut turn).await {
                Ok(turn) => break turn,
                Err(_) if *target.last_progress.lock() == seen => return None,
                Err(_) => {}
            }
        };
        let outcome = send.await;
        *target.last_progress.lock() = Instant::now();
        Some(outcome)
    }
}
