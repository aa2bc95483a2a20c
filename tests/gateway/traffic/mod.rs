//! Publishers and workers that run in the background while a test breaks something.

mod bystander;
mod ledger;
mod publisher;
mod worker;

use std::{sync::Arc, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

pub use self::{
    bystander::Bystander,
    ledger::{Incident, Ledger, Tally},
    publisher::{Door, Publisher},
    worker::{POISON, Worker},
};
use crate::support::{Client, PATIENCE, eventually, millis, secs};

/// Stops when dropped.
pub struct Traffic {
    pub ledger: Arc<Ledger>,
    publishers: JoinSet<()>,
    workers: JoinSet<()>,
    stop: CancellationToken,
}

impl Traffic {
    /// Nothing runs yet. Every call will have this deadline.
    pub fn new(deadline: Duration) -> Self {
        Self {
            ledger: Arc::new(Ledger::new(deadline)),
            publishers: JoinSet::new(),
            workers: JoinSet::new(),
            stop: CancellationToken::new(),
        }
    }

    /// One unhurried publisher and that many workers, with the first message through.
    pub async fn light(client: &Client, queue: &'static str, workers: usize) -> Self {
        let mut traffic = Self::new(secs(10));
        traffic.publish(Publisher::new(client, queue));
        (0..workers).for_each(|_| traffic.consume(Worker::new(client, queue)));
        traffic.progress().await;
        traffic
    }

    pub fn publish(&mut self, publisher: Publisher) {
        self.publishers.spawn(publisher.run(self.ledger.clone(), self.stop.clone()));
    }

    pub fn consume(&mut self, worker: Worker) {
        self.workers.spawn(worker.run(self.ledger.clone()));
    }

    /// Waits until a message that is yet to be published has been confirmed and received.
    pub async fn progress(&self) {
        let next = self.ledger.tally().attempted;
        eventually("a new message to go through", async || self.ledger.any_through_from(next))
            .await;
    }

    /// Waits for as long as the count keeps rising.
    pub async fn until_confirmed(&self, count: usize) {
        loop {
            let before = self.ledger.tally().confirmed;
            if before >= count {
                return;
            }
            sleep(millis(100)).await;
            eventually("another confirm", async || self.ledger.tally().confirmed > before).await;
        }
    }

    /// Lets the calls under way end. Publishers may be added again afterwards.
    pub async fn stop_publishing(&mut self) {
        std::mem::take(&mut self.stop).cancel();
        while let Some(ended) = self.publishers.join_next().await {
            ended.unwrap();
        }
    }

    /// Waits until deliveries cease, giving those that are still owed `patience` to turn up.
    pub async fn settle(&self, patience: Duration) -> Tally {
        let (mut last, mut changed) = (self.ledger.tally(), Instant::now());
        while changed.elapsed() < if last.lost == 0 { millis(500) } else { patience } {
            sleep(millis(100)).await;
            let tally = self.ledger.tally();
            if tally != last {
                (last, changed) = (tally, Instant::now());
            }
        }
        last
    }

    /// Stops publishing, waits for the workers, and asserts that the ledger balances.
    pub async fn reconcile(&mut self) -> Tally {
        self.stop_publishing().await;
        let tally = self.settle(PATIENCE).await;
        self.ledger.assert_balanced();
        tally
    }
}
