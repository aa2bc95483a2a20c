//! Another identity, which publishes to an exchange and a queue of its own and times each call.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::declare_route;
use crate::support::*;

/// Publishes as `spiffe://test/victim`. Any error fails the test.
pub struct Victim {
    pub client: Client,
    published: usize,
    longest_wait: Duration,
}

impl Victim {
    /// With its first message through, so that no wait includes connecting.
    pub async fn of(t: &Fixture) -> Self {
        declare_route(&t.amqp, "victim").await;
        let client = t.gateway.client_as("victim");
        client.publish(to_exchange("victim", "", "first")).await.unwrap();
        Self { client, published: 1, longest_wait: Duration::ZERO }
    }

    pub async fn publish(&mut self) {
        let (request, started) = (to_exchange("victim", "", "x"), Instant::now());
        within(PATIENCE, "the victim's publish", self.client.publish(request)).await.unwrap();
        self.longest_wait = self.longest_wait.max(started.elapsed());
        self.published += 1;
    }

    /// Publishes ten messages, one after another, and asserts that the offence outlasts them.
    pub async fn overtake(&mut self, offence: &AbortOnDropHandle<()>) {
        for _ in 0..10 {
            self.publish().await;
        }
        assert!(!offence.is_finished(), "the victim was served only after the offender");
    }

    /// Publishes until the offence ends, and asserts that it was served several times meanwhile.
    pub async fn publish_throughout(&mut self, offence: impl Future<Output = ()>) {
        let (before, is_over) = (self.published, std::cell::Cell::new(false));
        let offending = async {
            offence.await;
            is_over.set(true);
        };
        let publishing = async {
            while !is_over.get() {
                self.publish().await;
                sleep(millis(5)).await;
            }
        };
        tokio::join!(offending, publishing);
        // The last one may have been answered after the end.
        let served = (self.published - before).saturating_sub(1);
        assert!(served >= 3, "the victim was served {served} times during the offence");
    }

    /// Prints the longest wait, and asserts that each message is in the queue once.
    pub async fn assert_served(self, t: &Fixture, beside: &str) {
        let Self { published, longest_wait, .. } = self;
        println!("beside {beside}: the longest of {published} publishes took {longest_wait:.1?}");
        assert_eq!(t.amqp.ready("victim").await, published);
    }
}
