//! The one consumer, behind Consume, ConsumeStream and Pull.

mod attachment;
mod consumer;
mod control;
mod delivery;
mod doors;
mod duplicates;
mod forward;
mod held;
mod ids;
mod options;
mod output;
mod retry;
mod settle;
mod source;
mod subscriptions;
mod temporary;
mod unsettled;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::TaskTracker;

use self::{consumer::Consumer, held::Holder, settle::Command, unsettled::History};
pub(super) use self::{duplicates::Duplicates, held::Held, subscriptions::NamedSubscription};
use crate::{
    config::schema::{Limits, Server},
    model::{Window, names},
};

/// Ended attachments whose settlements are still remembered.
const REMEMBERED: usize = 4096;

/// This replica's consumers.
pub(super) struct Consumers {
    /// New at every start, so that an id from an earlier run is known to be stale.
    replica: String,
    idle_notice_interval: Duration,
    holder: Holder,
    streams: Mutex<HashMap<String, Arc<Consumer>>>,
    attachments: Mutex<Attachments>,
    /// Queues lately found not to be streams, by broker, virtual host and name.
    not_streams: Mutex<Window<[String; 3], Instant>>,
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
            idle_notice_interval: server.idle_notice_interval,
            holder: Holder::new(server.data_dir.clone().unwrap_or_else(std::env::temp_dir), limits),
            streams: Mutex::default(),
            attachments: Mutex::default(),
            not_streams: Mutex::default(),
            running: TaskTracker::new(),
        }
    }

    pub fn holder(&self) -> Holder {
        self.holder.for_another_source()
    }
}
