//! The task that owns one backlog's files. Whatever arrives during a sync shares the next.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_blocking,
    time::{Instant, timeout},
};

use super::{
    backlog_log::{BacklogLog, Location, Stored},
    folder::Folder,
};
use crate::{
    model::{Failure, Result, digest, names},
    pb::internal::Publication,
    quota::{Budget, Permit},
};

/// What is finished is noted on the disk this often, which bounds what a crash repeats.
const MARK_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_LIFETIME: Duration = Duration::from_secs(2);

/// Each identity has a backlog for each virtual host, so that a stuck one holds up no other.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct BacklogKey {
    pub owner: Arc<str>,
    pub broker: String,
    /// Unset is the profile's own.
    pub vhost: Option<String>,
}

pub enum Command {
    Append(Append),
    Read(oneshot::Sender<Result<Vec<Stored>>>),
    Finish(Location),
    Close,
}

pub struct Append {
    pub payload: Vec<u8>,
    /// Its place in the outbox.
    pub space: Permit,
    /// Held until the sync. These permits are what bounds the queue of commands.
    pub memory: Option<Permit>,
    pub synced: oneshot::Sender<Result<()>>,
}

/// The running backlogs. A task takes itself out under this lock, so no command is left behind.
pub type Backlogs = Arc<Mutex<HashMap<BacklogKey, Backlog>>>;

pub struct Backlog {
    pub commands: mpsc::UnboundedSender<Command>,
    pub status: watch::Receiver<Status>,
    pub budget: Budget,
}

#[derive(Default, PartialEq)]
pub struct Status {
    next_read_bytes: usize,
    pub oldest: Option<SystemTime>,
}

/// The one reader of a backlog.
pub struct BacklogReader {
    pub key: BacklogKey,
    commands: mpsc::UnboundedSender<Command>,
    status: watch::Receiver<Status>,
}

impl BacklogKey {
    pub fn new(owner: Arc<str>, publication: &Publication) -> Self {
        Self { owner, broker: publication.broker.clone(), vhost: publication.vhost.clone() }
    }

    /// What its files' names start with.
    pub(super) fn log_name(&self) -> String {
        let vhost = self.vhost.as_ref().map(|vhost| format!(":{vhost}")).unwrap_or_default();
        names::hex_id(digest(&[self.owner.as_bytes(), self.broker.as_bytes(), vhost.as_bytes()]))
    }
}

impl Backlog {
    pub fn start(
        key: BacklogKey,
        log: BacklogLog,
        folder: Arc<Folder>,
        all: Backlogs,
    ) -> (Self, BacklogReader) {
        let ((commands, received), (report, status)) =
            (mpsc::unbounded_channel(), watch::channel(status_of(&log)));
        let reader =
            BacklogReader { key: key.clone(), commands: commands.clone(), status: status.clone() };
        let backlog = Self { commands, status, budget: log.budget.clone() };
        let worker = Worker { log, folder, report, marked_at: Instant::now(), is_closed: false };
        tokio::spawn(worker.run(key, received, all));
        (backlog, reader)
    }
}

impl BacklogReader {
    /// Waits for something to read, and says about how much. `None` once the backlog has ended.
    pub async fn readable(&self) -> Option<usize> {
        let mut status = self.status.clone();
        let found = status.wait_for(|status| status.next_read_bytes > 0).await;
        found.ok().filter(|_| !self.commands.is_closed()).map(|status| status.next_read_bytes)
    }

    pub async fn read(&self) -> Result<Vec<Stored>> {
        let (answer, answered) = oneshot::channel();
        let _ = self.commands.send(Command::Read(answer));
        answered.await.unwrap_or_else(|_| Err(Failure::shutting_down()))
    }

    pub fn finish(&self, location: Location) {
        let _ = self.commands.send(Command::Finish(location));
    }
}

fn status_of(log: &BacklogLog) -> Status {
    Status { next_read_bytes: log.next_read_bytes(), oldest: log.oldest() }
}

struct Worker {
    log: BacklogLog,
    folder: Arc<Folder>,
    report: watch::Sender<Status>,
    marked_at: Instant,
    is_closed: bool,
}

impl Worker {
    async fn run(
        mut self,
        key: BacklogKey,
        mut received: mpsc::UnboundedReceiver<Command>,
        all: Backlogs,
    ) {
        let mut wait = IDLE_LIFETIME;
        while !self.is_closed {
            let mut commands = Vec::new();
            let _ = timeout(wait, received.recv_many(&mut commands, usize::MAX)).await;
            let is_idle = commands.is_empty() && wait == IDLE_LIFETIME;
            wait = if commands.is_empty() { IDLE_LIFETIME } else { MARK_INTERVAL };

            let work = spawn_blocking(move || {
                self.obey(commands, is_idle);
                self
            });
            let Ok(worker) = work.await else { return };
            self = worker;

            if is_idle && self.log.is_empty() {
                let mut all = all.lock();
                self.is_closed = received.is_empty() && all.remove(&key).is_some();
            }
        }
    }

    fn obey(&mut self, commands: Vec<Command>, is_idle: bool) {
        let (mut appends, mut reader) = (Vec::new(), None);
        for command in commands {
            match command {
                Command::Append(append) => appends.push(append),
                Command::Read(answer) => reader = Some(answer),
                Command::Finish(location) => self.log.finish(location),
                Command::Close => self.is_closed = true,
            }
        }
        self.log.remove_finished_segments(is_idle || self.is_closed);
        if self.is_closed || self.marked_at.elapsed() >= MARK_INTERVAL {
            self.marked_at = Instant::now();
            let _ = self.log.mark_finished().map_err(|error| self.folder.explain(&error));
        }
        // The reader goes first, so that the broker has work during the sync.
        if let Some(answer) = reader {
            let read = self.log.read().map_err(|error| self.folder.explain(&error));
            self.report_status();
            let _ = answer.send(read);
        }
        if !appends.is_empty() {
            self.append(appends);
        }
        self.report_status();
    }

    fn append(&mut self, appends: Vec<Append>) {
        let (mut payloads, mut spaces, mut callers) = (Vec::new(), Vec::new(), Vec::new());
        for Append { payload, space, memory, synced } in appends {
            payloads.push(payload);
            spaces.push(space);
            callers.push((memory, synced));
        }
        let outcome =
            self.log.append(&payloads, spaces).map_err(|error| self.folder.explain(&error));
        drop(payloads);
        for (memory, synced) in callers {
            drop(memory);
            let _ = synced.send(outcome.clone());
        }
    }

    fn report_status(&self) {
        let current = status_of(&self.log);
        self.report.send_if_modified(|status| std::mem::replace(status, current) != *status);
    }
}
