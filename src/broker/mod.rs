//! The only user of lapin: connections, publish lanes, consumers and topology.

mod connection;
mod error;
mod lane;
mod link;
mod mailbox;
mod management;
mod message;
mod pool;
mod reply_address;
mod shares;
mod subscription;
mod topology;
pub mod transport;
mod values;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;

pub use lane::{Fence, Outgoing, Sending, UNSENT_WAIT, Verdict};
pub use link::{Link, LinkState, detached};
pub use mailbox::Mailbox;
pub use message::{Message, RawFields};
pub use subscription::{Arrival, Incoming, Settlement, Subscription, SubscriptionSpec};
pub use topology::STREAM_OFFSET;

use crate::{
    config::{LiveSettings, Profile},
    telemetry::METRICS,
};

const TIDY_INTERVAL: Duration = Duration::from_secs(10);

/// Every link that has been asked for. The settings bound their number.
pub struct Brokers {
    settings: LiveSettings,
    links: Mutex<BTreeMap<(String, String), Arc<Link>>>,
}

impl Brokers {
    pub fn new(settings: LiveSettings) -> Self {
        Self { settings, links: Mutex::default() }
    }

    /// `vhost` is one that the profile lists, before its prefix.
    pub fn link(&self, profile: &Profile, vhost: &str) -> Arc<Link> {
        let mut links = self.links.lock();
        let link = links.entry((profile.name.clone(), vhost.into()));
        link.or_insert_with(|| Link::new(self.settings.clone(), &profile.name, vhost)).clone()
    }

    fn links(&self) -> Vec<Arc<Link>> {
        self.links.lock().values().cloned().collect()
    }

    /// Closes the connections that are idle, or that a reload has left without a profile.
    pub async fn tidy(&self) {
        let mut settings = self.settings.clone();
        while !matches!(tokio::time::timeout(TIDY_INTERVAL, settings.changed()).await, Ok(Err(_))) {
            self.links().iter().for_each(|link| link.tidy());
        }
    }

    pub fn refresh_metrics(&self) {
        let links = self.links();
        for name in self.settings.borrow().profiles.keys() {
            let states = || links.iter().filter(|link| link.name == *name).map(|link| link.state());
            let metrics = METRICS.broker(name);
            metrics.connected.set(states().any(|state| state.connected()).into());
            metrics.blocked.set(states().any(|state| state.blocked()).into());
        }
    }

    pub async fn close(&self) {
        join_all(self.links().iter().map(|link| link.close())).await;
    }
}
