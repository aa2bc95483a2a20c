//! The acknowledgements owed for messages that have been written.
//!
//! Each one makes the broker send another message. So that it sends no more than `--count`, the
//! last prefetch's worth are held back until the consumer has been cancelled.

use std::{future, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::{
    cli::{
        connection::Unary,
        error::{Error, Exit, Result},
        terminal,
    },
    pb::{self, consumer_service_client::ConsumerServiceClient},
};

/// Well inside the broker's consumer timeout, which would redeliver what was written.
const LONGEST_HOLD: Duration = Duration::from_secs(60);
const IDS_PER_CALL: usize = 1000;

pub struct Receipts {
    client: ConsumerServiceClient<Unary>,
    owed: Vec<String>,
    owed_since: Instant,
    /// How many more may be sent while the consumer is attached.
    allowance: u64,
    failed: usize,
}

impl Receipts {
    pub fn new(client: ConsumerServiceClient<Unary>, allowance: u64) -> Self {
        Self { client, owed: Vec::new(), owed_since: Instant::now(), allowance, failed: 0 }
    }

    pub fn add(&mut self, ack_ids: Vec<String>) {
        if self.owed.is_empty() {
            self.owed_since = Instant::now();
        }
        // A subscription may set auto-ack, and then nothing is owed.
        self.owed.extend(ack_ids.into_iter().filter(|id| !id.is_empty()));
    }

    pub fn is_empty(&self) -> bool {
        self.owed.is_empty()
    }

    /// From now on nothing is held back.
    pub fn release(&mut self) {
        self.allowance = u64::MAX;
    }

    /// Resolves when it is time to call `send`.
    pub async fn due(&self) {
        if self.owed.is_empty() {
            future::pending::<()>().await;
        } else if self.allowance == 0 {
            sleep_until(self.owed_since + LONGEST_HOLD).await;
        }
    }

    pub async fn send(&mut self) {
        let allowed = if self.allowance == 0 { u64::MAX } else { self.allowance };
        let count = allowed.min(self.owed.len().min(IDS_PER_CALL) as u64) as usize;
        self.allowance = self.allowance.saturating_sub(count as u64);
        let request = pb::AckRequest {
            ack_ids: self.owed.drain(..count).collect(),
            return_partial_success: true,
        };
        let (failed, cause) = match self.client.ack(request).await {
            Ok(response) => {
                let failures = response.into_inner().failures;
                (
                    failures.len(),
                    failures.into_iter().find_map(|settle| settle.failure).map(Error::from),
                )
            }
            Err(status) => (count, Some(Error::from(status))),
        };
        self.failed += failed;
        if let Some(cause) = cause {
            terminal::warn(format!("cannot acknowledge {failed} of the messages written: {cause}"));
        }
    }

    /// Has the gateway stop delivering, and says whether it will.
    pub async fn stop_deliveries(&mut self, consumer_id: String) -> bool {
        self.client.drain(pb::DrainRequest { consumer_id }).await.is_ok()
    }

    pub async fn finish(&mut self) -> Result<()> {
        self.release();
        while !self.owed.is_empty() {
            self.send().await;
        }
        match self.failed {
            0 => Ok(()),
            failed => Err(Exit::OutcomeUnknown
                .because(format!("{failed} of the messages written may come again"))),
        }
    }
}
