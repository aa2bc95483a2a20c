//! A worker that delays and retries its own jobs, and times their return.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use rabbitgate::pb::*;
use tonic::Status;

use super::LATENESS;
use crate::{
    retries::{delayed, retry_after},
    support::*,
};

pub struct Worker {
    client: Client,
    queue: String,
    consumer: Consumer,
}

impl Worker {
    /// Declares the queue, and has the gateway declare its own, so that no timing includes that.
    pub async fn start(t: &Fixture, queue: &str) -> Self {
        t.amqp.declare(queue, QueueType::Classic).await;
        let mut consumer = t.client.consume(from_queue_with(queue, prefetch(100))).await;
        t.client.publish(delayed(millis(1), to_queue(queue, "first"))).await.unwrap();
        t.client.ack([&consumer.next().await]).await.unwrap();
        Self { client: t.client.clone(), queue: queue.into(), consumer }
    }

    /// Asserts that `count` delayed publishes and as many retries are accepted, and come on time.
    pub async fn assert_on_time(&mut self, count: usize, delay: Duration) {
        let refusals = self.refusals(count, delay).await;
        assert!(refusals.is_empty(), "{refusals:?}");
    }

    /// Asserts that those which are accepted come on time, and returns why the others were not.
    ///
    /// The gateway itself holds the first message of each wait queue, so only a `count` of several
    /// leaves any to the broker.
    pub async fn refusals(&mut self, count: usize, delay: Duration) -> Vec<Status> {
        let mut held = Vec::new();
        for _ in 0..count {
            self.client.publish(to_queue(&self.queue, unique("retried"))).await.unwrap();
            held.push(self.consumer.next().await);
        }

        let (mut expected, mut refusals) = (HashMap::new(), Vec::new());
        for job in &held {
            let asked = Instant::now();
            match retry_after(&self.client, [job], delay).await {
                Ok(()) => {
                    expected.insert(body(job).to_owned(), (asked, 2));
                }
                Err(refusal) => {
                    self.client.ack([job]).await.expect("a refused retry leaves its job unsettled");
                    refusals.push(refusal);
                }
            }

            let (text, asked) = (unique("delayed"), Instant::now());
            match self.client.publish(delayed(delay, to_queue(&self.queue, &text))).await {
                Ok(_) => {
                    expected.insert(text, (asked, 1));
                }
                Err(refusal) => refusals.push(refusal),
            }
        }

        let (last_due, mut arrived) = (Instant::now() + delay, Vec::new());
        while !expected.is_empty() {
            let limit = (last_due + LATENESS).saturating_duration_since(Instant::now());
            let what = format!("{:?} to come", expected.keys());
            let delivery = within(limit, &what, self.consumer.next()).await;
            // Delivery is at least once, and a refused message may have been taken all the same.
            if let Some((asked, attempt)) = expected.remove(body(&delivery)) {
                let waited = asked.elapsed();
                assert!(waited >= delay, "due after {delay:?}, came after {waited:?}");
                assert_eq!(delivery.attempt, attempt);
            }
            arrived.push(delivery);
        }
        if !arrived.is_empty() {
            self.client.ack(&arrived).await.unwrap();
        }
        refusals
    }
}
