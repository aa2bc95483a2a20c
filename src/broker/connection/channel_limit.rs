//! Keeps within the broker's limit on a user's channels.
//!
//! AMQP does not announce that limit, and the broker closes the whole connection that passes it. So
//! once it has been met, the gateway refuses a channel itself, which costs only the one who asks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    model::{Failure, Result},
    telemetry::METRICS,
};

/// After this long the limit is tried again, in case an operator has raised it.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Default, Clone)]
pub struct ChannelLimit(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    open: usize,
    by_owner: HashMap<Arc<str>, usize>,
    known: Option<KnownLimit>,
}

struct KnownLimit {
    channels: usize,
    until: Instant,
}

/// Counts one channel for as long as it lives.
pub struct CountedChannel {
    counts: Arc<Mutex<Counts>>,
    owner: Arc<str>,
}

impl ChannelLimit {
    pub fn learn(&self, channels: usize) {
        self.0.lock().known = Some(KnownLimit { channels, until: Instant::now() + MEMORY });
    }

    pub fn count(&self, owner: &Arc<str>) -> Result<CountedChannel> {
        let mut counts = self.0.lock();
        let own = counts.by_owner.get(owner).copied().unwrap_or(0);
        // An identity that holds many leaves some for those that hold few.
        if let Some(KnownLimit { channels, until }) = counts.known
            && Instant::now() < until
            && counts.open + own / 3 >= channels
        {
            return Err(Failure::limit(format!(
                "the broker allows the gateway's user {channels} channels (max-channels), and this \
                 identity holds {own}"
            )));
        }
        counts.open += 1;
        counts.by_owner.insert(owner.clone(), own + 1);
        METRICS.broker_channels.inc();
        Ok(CountedChannel { counts: self.0.clone(), owner: owner.clone() })
    }
}

impl Drop for CountedChannel {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        counts.open -= 1;
        if let Some(own @ 2..) = counts.by_owner.remove(&self.owner) {
            counts.by_owner.insert(self.owner.clone(), own - 1);
        }
        METRICS.broker_channels.dec();
    }
}
