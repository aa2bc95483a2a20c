//! The outbox as the rest of the gateway uses it. No method here waits for the disk on its own thread.

use std::{collections::HashMap, io, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::join_all;
use prost::Message;
use tokio::{
    sync::{Mutex, OwnedMutexGuard, mpsc, oneshot},
    task::spawn_blocking,
};

use super::{
    backlog::{Append, Backlog, BacklogKey, BacklogReader, Backlogs, Command},
    backlog_log::BacklogLog,
    folder::Folder,
    migration,
    parked_log::{self, ParkedLog, Refused},
    segment::{HEADER_BYTES, Record, Segment},
};
use crate::{
    config::Limits,
    model::{Failure, Result, time},
    pb::internal::{Publication, StoredRecord},
    quota::{Budget, Limit, Permit, Pool},
    telemetry::METRICS,
};

pub struct Outbox {
    folder: Arc<Folder>,
    space: Arc<Pool>,
    backlogs: Backlogs,
    readers: mpsc::UnboundedSender<BacklogReader>,
    parked: Arc<Mutex<ParkedLog>>,
}

/// What an earlier run left.
struct Found {
    folder: Arc<Folder>,
    backlogs: HashMap<BacklogKey, BacklogLog>,
    parked: ParkedLog,
}

impl Outbox {
    /// Checks every record. Each backlog's reader goes to `readers`, now or when it starts.
    pub async fn open(
        data_dir: PathBuf,
        limits: &Limits,
        readers: mpsc::UnboundedSender<BacklogReader>,
    ) -> Result<Self, String> {
        let space = Arc::new(Pool::new(
            Limit::new(limits.outbox_bytes.0, "bytes (limits.outbox_bytes)"),
            Limit::new(
                limits.outbox_bytes_per_identity.0,
                "bytes (limits.outbox_bytes_per_identity)",
            ),
        ));
        let (pool, name) = (space.clone(), data_dir.display().to_string());
        let found = spawn_blocking(move || Found::in_folder(&data_dir, pool)).await;
        let Found { folder, backlogs, parked } = found
            .unwrap_or_else(|panic| Err(panic.into()))
            .map_err(|error| format!("cannot open the outbox in {name}: {error}"))?;

        let parked = Mutex::new(parked).into();
        let outbox = Self { folder, space, backlogs: Backlogs::default(), readers, parked };
        for (key, log) in backlogs {
            outbox.backlogs.lock().insert(key.clone(), outbox.start(key, log));
        }
        Ok(outbox)
    }

    fn start(&self, key: BacklogKey, log: BacklogLog) -> Backlog {
        let (backlog, reader) =
            Backlog::start(key, log, self.folder.clone(), self.backlogs.clone());
        let _ = self.readers.send(reader);
        backlog
    }

    /// Queues the write at once, so calls made in order are stored in order. `memory` is held until
    /// the sync.
    pub fn append(
        &self,
        owner: &Arc<str>,
        publication: Publication,
        memory: Option<Permit>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let take = |budget: &Budget, size| {
            budget.try_take(size).map_err(|limit| limit.during("the outbox is full"))
        };
        self.append_with(owner, publication, memory, take)
    }

    fn append_with<F: Fn(&Budget, usize) -> Result<Permit>>(
        &self,
        owner: &Arc<str>,
        publication: Publication,
        memory: Option<Permit>,
        take_space: F,
    ) -> Result<impl Future<Output = Result<()>> + use<F>> {
        let key = BacklogKey::new(owner.clone(), &publication);
        let record = StoredRecord {
            publication: Some(publication),
            stored_at: Some(time::now()),
            ..Default::default()
        };
        let (payload, (synced, outcome)) = (record.encode_to_vec(), oneshot::channel());

        let mut backlogs = self.backlogs.lock();
        let backlog = backlogs.entry(key).or_insert_with_key(|key| {
            let log =
                BacklogLog::new(self.folder.clone(), key.log_name(), self.space.budget_of(owner));
            self.start(key.clone(), log)
        });
        let space = take_space(&backlog.budget, HEADER_BYTES as usize + payload.len())?;
        let _ = backlog.commands.send(Command::Append(Append { payload, space, memory, synced }));
        Ok(async { outcome.await.unwrap_or_else(|_| Err(Failure::shutting_down())) })
    }

    /// Returns once they are synced, and their originals may be finished.
    pub async fn park(&self, refused: Vec<Refused>) -> Result<()> {
        self.on_parked(self.lock_parked().await, |log| log.park(refused)).await.map(drop)
    }

    /// What `show` makes of up to `count` parked messages after `id` that are `owner`'s, or anyone's.
    pub async fn parked_after<T: Send + 'static>(
        &self,
        id: u64,
        owner: Option<Arc<str>>,
        count: usize,
        show: fn(StoredRecord) -> T,
    ) -> Result<Vec<T>> {
        let read = move |log: &mut ParkedLog| log.after(id, owner.as_deref(), count, show);
        Ok(self.on_parked(self.lock_parked().await, read).await?.1)
    }

    pub async fn parked(&self, id: u64) -> Result<Option<StoredRecord>> {
        let (_, found) = self.on_parked(self.lock_parked().await, move |log| log.find(id)).await?;
        Ok(found.map(|record| record.content))
    }

    /// Drops a parked message, or with `retry` moves it to the back of its backlog.
    pub async fn unpark(&self, id: u64, retry: bool) -> Result<()> {
        let (log, found) =
            self.on_parked(self.lock_parked().await, move |log| log.find(id)).await?;
        let record: Record =
            found.ok_or_else(|| Failure::not_found(format!("there is no parked message {id}")))?;
        if let Some(publication) = record.content.publication.clone().filter(|_| retry) {
            // It only moves, so the outbox's limit has no say.
            let force = |budget: &Budget, size| Ok(budget.force(size));
            self.append_with(&publication.owner.as_str().into(), publication, None, force)?.await?;
        }
        self.on_parked(log, |log| log.remove(record)).await.map(drop)
    }

    async fn lock_parked(&self) -> OwnedMutexGuard<ParkedLog> {
        self.parked.clone().lock_owned().await
    }

    async fn on_parked<T: Send + 'static>(
        &self,
        mut log: OwnedMutexGuard<ParkedLog>,
        work: impl FnOnce(&mut ParkedLog) -> io::Result<T> + Send + 'static,
    ) -> Result<(OwnedMutexGuard<ParkedLog>, T)> {
        let done = spawn_blocking(move || work(&mut log).map(|value| (log, value))).await;
        done.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| self.folder.explain(&error))
    }

    pub fn refresh_metrics(&self) {
        let oldest = self
            .backlogs
            .lock()
            .values()
            .filter_map(|backlog| backlog.status.borrow().oldest)
            .min();
        let age = oldest.and_then(|time| time.elapsed().ok()).unwrap_or(Duration::ZERO);
        METRICS.outbox_oldest_seconds.set(age.as_secs() as i64);
        METRICS.outbox_bytes.set(self.space.used() as i64);
    }

    /// Syncs what is queued, and notes what is finished so that the next start does not repeat it.
    pub async fn close(&self) {
        let queues: Vec<_> =
            self.backlogs.lock().values().map(|backlog| backlog.commands.clone()).collect();
        queues.iter().for_each(|queue| drop(queue.send(Command::Close)));
        join_all(queues.iter().map(mpsc::UnboundedSender::closed)).await;
    }
}

impl Found {
    fn in_folder(data_dir: &std::path::Path, space: Arc<Pool>) -> io::Result<Self> {
        let folder = Arc::new(Folder::open(data_dir)?);
        migration::from_format_1(data_dir, &folder.path)?;

        let (mut backlogs, mut parked) = (HashMap::new(), Vec::new());
        for mut segment in Segment::list(&folder.path)? {
            if segment.log == parked_log::LOG_NAME {
                parked.push(segment);
                continue;
            }
            let (mut records, mut spans, mut key) = (segment.records(0)?, Vec::new(), None);
            while let Some(Record { span, content }) = records.next()? {
                let publication = content.publication.unwrap_or_default();
                key.get_or_insert_with(|| {
                    BacklogKey::new(publication.owner.as_str().into(), &publication)
                });
                spans.push(span);
            }
            let Some(key) = key else {
                segment.remove();
                continue;
            };
            let log = backlogs.entry(key).or_insert_with_key(|key: &BacklogKey| {
                BacklogLog::new(folder.clone(), key.log_name(), space.budget_of(&key.owner))
            });
            log.adopt(segment, &spans);
        }
        Ok(Self { parked: ParkedLog::open(folder.clone(), space, parked)?, folder, backlogs })
    }
}
