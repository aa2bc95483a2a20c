//! What the sources of one stream share: its client, its responses, its notices and its end.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SetOnce},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{ids, options::with_defaults, output::Output};
use crate::{
    broker::Mailbox,
    call::Call,
    model::{Failure, Quoted, Result},
    pb::{self, Notice, NoticeKind, Reason, SourceKey},
};

/// How long a consumer waits for the address that other replicas will need.
pub const ADDRESS_WAIT: Duration = Duration::from_millis(500);

pub struct ConsumerStream {
    pub call: Call,
    pub key: String,
    pub mailbox: Arc<Mailbox>,
    pub output: Output,
    pub draining: CancellationToken,
    pub stopped: CancellationToken,
    /// Sources that may still deliver, and sources that hold a channel.
    pub delivering: TaskTracker,
    pub attached: TaskTracker,
    /// The first one decided stands.
    pub failure: OnceLock<Failure>,
    pub handles: Mutex<BTreeMap<HandleKey, Arc<SourceHandle>>>,
    /// One suspect at a time among all its sources, or each would be blamed for the other's deaths.
    pub suspect_turn: Arc<Semaphore>,
    /// The options and the broker of a source that has none of its own.
    defaults: pb::Source,
    channels_opened: AtomicU32,
    gateway_draining: CancellationToken,
    was_asked_to_drain: AtomicBool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct HandleKey {
    pub dynamic: bool,
    pub key: String,
}

/// What the calls that manage sources see of one.
pub struct SourceHandle {
    pub description: pb::Source,
    pub draining: CancellationToken,
    /// Cancelled once it will deliver no more.
    pub quiet: CancellationToken,
    /// Setting this ends the source.
    pub failure: SetOnce<Failure>,
}

impl From<&SourceKey> for HandleKey {
    fn from(SourceKey { key, dynamic }: &SourceKey) -> Self {
        Self { dynamic: *dynamic, key: key.clone() }
    }
}

impl ConsumerStream {
    pub fn new(
        call: Call,
        key: String,
        mailbox: Arc<Mailbox>,
        output: Output,
        defaults: pb::Source,
        gateway_draining: &CancellationToken,
    ) -> Self {
        Self {
            call,
            key,
            mailbox,
            output,
            draining: gateway_draining.child_token(),
            stopped: CancellationToken::new(),
            delivering: TaskTracker::new(),
            attached: TaskTracker::new(),
            failure: OnceLock::new(),
            handles: Mutex::default(),
            suspect_turn: Semaphore::new(1).into(),
            defaults,
            channels_opened: AtomicU32::new(0),
            gateway_draining: gateway_draining.clone(),
            was_asked_to_drain: false.into(),
        }
    }

    pub fn with_defaults(&self, source: pb::Source) -> pb::Source {
        let options =
            with_defaults(source.options, &self.defaults.options.clone().unwrap_or_default());
        pb::Source {
            options: Some(options),
            broker: source.broker.or(self.defaults.broker.clone()),
            ..source
        }
    }

    pub fn add_handle(
        &self,
        key: Option<&SourceKey>,
        description: pb::Source,
    ) -> Result<Arc<SourceHandle>> {
        let (draining, quiet) = (self.draining.child_token(), CancellationToken::new());
        let handle =
            Arc::new(SourceHandle { description, draining, quiet, failure: SetOnce::new() });
        let Some(key) = key else { return Ok(handle) };
        match self.handles.lock().entry(key.into()) {
            Entry::Vacant(entry) => Ok(entry.insert(handle).clone()),
            Entry::Occupied(_) => Err(Failure::new(
                Reason::Conflict,
                format!("the stream already has a dynamic source {}", Quoted(&key.key)),
            )),
        }
    }

    pub fn remove_handle(&self, key: Option<&SourceKey>, handle: &Arc<SourceHandle>) {
        let mut handles = self.handles.lock();
        // By now the key may be another source's.
        if let Some(Entry::Occupied(entry)) = key.map(|key| handles.entry(key.into()))
            && Arc::ptr_eq(entry.get(), handle)
        {
            entry.remove();
        }
    }

    /// For a client's own request. A half-close only cancels `draining`, since a client that dies can
    /// look the same.
    pub fn drain(&self) {
        self.was_asked_to_drain.store(true, Relaxed);
        self.draining.cancel();
    }

    pub fn is_drained_on_purpose(&self) -> bool {
        self.was_asked_to_drain.load(Relaxed) || self.gateway_draining.is_cancelled()
    }

    /// Whether the client went away by itself, leaving its deliveries unsettled.
    pub fn worker_was_lost(&self) -> bool {
        self.output.is_abandoned() && self.failure.get().is_none() && !self.is_drained_on_purpose()
    }

    pub fn fail(&self, failure: Failure) {
        let _ = self.failure.set(failure);
        self.stopped.cancel();
    }

    /// After an outage, gives the mailbox a moment to come back, so that ids hold its new address.
    pub async fn await_address(&self) {
        let _ = self.mailbox.opened(Instant::now() + ADDRESS_WAIT).await;
    }

    /// Resolves once the ids given so far name an address where nobody is.
    pub fn address_moved(&self) -> impl Future<Output = ()> + use<> {
        let (mailbox, known) = (self.mailbox.clone(), self.mailbox.address());
        async move { mailbox.moved_from(known).await }
    }

    pub fn with_address(&self, key: &str) -> String {
        ids::with_address(self.mailbox.address().as_deref(), key)
    }

    /// Names one channel's deliveries, so that a tag from an earlier channel means nothing.
    pub fn next_channel_key(&self) -> String {
        format!("{}.{}", self.key, self.channels_opened.fetch_add(1, Relaxed))
    }

    pub fn notify(&self, kind: NoticeKind, source: Option<&SourceKey>, failure: Option<Failure>) {
        let (source, failure) = (source.cloned(), failure.map(Into::into));
        self.send_notice(Notice { kind: kind.into(), source, failure, ..Notice::default() });
    }

    pub fn send_notice(&self, notice: Notice) {
        if !self.output.notify(Notice { consumer_id: self.with_address(&self.key), ..notice }) {
            self.fail(Failure::limit("the client has stopped reading its notices"));
        }
    }
}
