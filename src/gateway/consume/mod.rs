//! The one consumer, behind Consume, ConsumeStream and Pull.

mod attachment;
mod commands;
mod consumer;
mod control;
mod delivery;

mod duplicates;
mod forward;
mod held;
mod ids;
mod options;
mod output;
mod pull;
mod retry;
mod settle;
mod source;
mod subscriptions;
mod temporary;
mod unsettled;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use self::{
    consumer::Consumer,
    held::{Holder, Storage},
    settle::Command,
    unsettled::History,
};
pub(super) use self::{duplicates::Duplicates, held::Held, subscriptions::NamedSubscription};
use crate::{
    config::schema::{Limits, Server},
    gateway::Tenant,
    model::{Window, names},
};

/// Ended attachments whose settlements are still remembered.
const REMEMBERED: usize = 4096;

/// This replica's consumers.
pub(super) struct Consumers {
    /// New at every start, so that an id from an earlier run is known to be stale.
    replica: String,
    /// Whether any call has been forwarded, from here or to here.
    has_peers: AtomicBool,
    idle_notice_interval: Duration,
    storage: Arc<Storage>,
    streams: Mutex<HashMap<String, Arc<Consumer>>>,
    attachments: Mutex<Attachments>,
    /// By broker, virtual host and queue.
    pulled: Mutex<Window<[String; 3], pull::Memory>>,
    pub running: TaskTracker,
}

/// By the part of an ack id that names one channel. Each comes with its owner.
#[derive(Default)]
struct Attachments {
    live: HashMap<String, (Arc<str>, mpsc::UnboundedSender<Command>)>,
    ended: Window<String, (Arc<str>, History)>,
}

impl Consumers {
    pub fn new(server: &Server, limits: &Limits) -> Self {
        Self {
            replica: names::random_id()[..12].into(),
            has_peers: false.into(),
            idle_notice_interval: server.idle_notice_interval,
            storage: Storage::new(
                server.data_dir.clone().unwrap_or_else(std::env::temp_dir),
                limits,
            ),
            streams: Mutex::default(),
            attachments: Mutex::default(),
            pulled: Mutex::default(),
            running: TaskTracker::new(),
        }
    }

    pub fn holder(&self, tenant: &Arc<Tenant>) -> Holder {
        Holder::new(self.storage.clone(), tenant.clone())
    }
}
