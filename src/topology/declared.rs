//! Topology that is declared at first use, and again after a reconnect.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};

use crate::{
    broker::Connector,
    model::{Failure, Result},
};

/// A failure is repeated for this long, so that each message of a batch does not wait for its own.
const FAILURE_MEMORY: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Declared {
    /// One more than the virtual host's epoch when it was declared; zero if it was not.
    valid_for: AtomicU64,
    turn: Mutex<Option<(Instant, Failure)>>,
}

impl Declared {
    pub fn is_current(&self, connector: &Connector) -> bool {
        self.valid_for.load(Ordering::Relaxed) == connector.state().epoch + 1
    }

    /// For when the broker shows that someone has deleted it.
    pub fn forget(&self) {
        self.valid_for.store(0, Ordering::Relaxed);
    }

    pub async fn ensure(
        &self,
        connector: &Connector,
        declare: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut last_failure = self.turn.lock().await;
        if self.is_current(connector) {
            return Ok(());
        }
        if let Some((_, failure)) =
            last_failure.as_ref().filter(|(at, _)| at.elapsed() < FAILURE_MEMORY)
        {
            return Err(failure.clone());
        }
        let epoch = connector.state().epoch;
        match declare.await {
            Ok(()) => {
                self.valid_for.store(epoch + 1, Ordering::Relaxed);
                Ok(())
            }
            Err(failure) => {
                // Whatever became of the declaration, the message behind it was not sent.
                let failure = if failure.is_transient() {
                    Failure::unavailable(failure.message)
                } else {
                    failure
                };
                *last_failure = Some((Instant::now(), failure.clone()));
                Err(failure)
            }
        }
    }
}
