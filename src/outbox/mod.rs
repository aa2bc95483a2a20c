//! STORED messages on disk. The only user of the embedded store.

mod store;
mod writer;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;

use self::{
    store::Store,
    writer::{Change, Request},
};
use crate::{
    config::schema::Limits,
    model::{Failure, Result},
    pb::internal::{Parked, Publication},
};

/// A broker profile and one of its virtual hosts. Each has a queue of its own, so that one being
/// down holds up no other.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub broker: String,
    /// Unset is the profile's own.
    pub vhost: Option<String>,
}

impl Route {
    pub fn of(publication: &Publication) -> Self {
        Self { broker: publication.broker.clone(), vhost: publication.vhost.clone() }
    }
}

/// What the file holds.
#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// Messages that await the broker, by route.
    pub waiting: BTreeMap<Route, usize>,
    pub parked: usize,
    /// Of waiting and parked messages.
    pub bytes: usize,
    bytes_by_owner: BTreeMap<String, usize>,
}

impl Usage {
    fn add(&mut self, owner: &str, bytes: usize) {
        self.bytes += bytes;
        match self.bytes_by_owner.get_mut(owner) {
            Some(own) => *own += bytes,
            None => _ = self.bytes_by_owner.insert(owner.into(), bytes),
        }
    }

    fn subtract(&mut self, owner: &str, bytes: usize) {
        self.bytes -= bytes;
        let left = self.bytes_by_owner.remove_entry(owner).map(|(owner, own)| (owner, own - bytes));
        self.bytes_by_owner.extend(left.filter(|(_, own)| *own > 0));
    }

    fn check_room(&self, owner: &str, bytes: usize, limits: &Limits) -> Result<()> {
        let own = self.bytes_by_owner.get(owner).copied().unwrap_or(0);
        let bounds = [
            (self.bytes, limits.outbox_bytes.0, ""),
            (own, limits.outbox_bytes_per_identity.0, "_per_identity"),
        ];
        match bounds.into_iter().find(|(used, limit, _)| used + bytes > *limit) {
            Some((_, limit, which)) => Err(Failure::limit(format!(
                "the outbox is full: the limit is {limit} bytes (limits.outbox_bytes{which})"
            ))),
            None => Ok(()),
        }
    }
}

/// A publication as it is stored.
#[derive(Clone)]
struct Encoded {
    owner: String,
    bytes: Bytes,
}

impl From<&Publication> for Encoded {
    fn from(publication: &Publication) -> Self {
        Self { owner: publication.owner.clone(), bytes: publication.encode_to_vec().into() }
    }
}

pub struct Outbox {
    requests: mpsc::Sender<Request>,
    usage: Arc<Mutex<Usage>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

impl Outbox {
    /// `stored` is called for each route that has messages: at once, and after every commit.
    pub fn open(
        folder: &Path,
        limits: Limits,
        stored: impl Fn(&Route) + Send + 'static,
    ) -> Result<Self, String> {
        let (store, usage) = Store::open(folder)?;
        usage.waiting.keys().for_each(&stored);
        let (usage, (requests, received)) = (Arc::new(Mutex::new(usage)), mpsc::channel());
        let shared = usage.clone();
        let writer = std::thread::Builder::new()
            .name("outbox".into())
            .spawn(move || writer::run(store, &shared, &limits, &received, stored));
        let writer =
            writer.map_err(|error| format!("cannot start the outbox's thread: {error}"))?;
        Ok(Self { requests, usage, writer: Some(writer).into() })
    }

    pub fn usage(&self) -> Usage {
        self.usage.lock().clone()
    }

    /// Queues the write at once, so calls made in order are stored in order. `held` is dropped once
    /// it is synced: the callers' permits are what bounds the queue.
    pub fn append(
        &self,
        publication: &Publication,
        held: Box<dyn Send>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.change(Change::Append {
            route: Route::of(publication),
            publication: publication.into(),
            _held: held,
        })
    }

    /// The route's first chunk after `id`, and its own id.
    pub async fn publications_after(
        &self,
        route: &Route,
        id: u64,
    ) -> Result<Option<(u64, Vec<Publication>)>> {
        let route = route.clone();
        let Some((id, chunk)) = self.read(move |store| store.chunk_after(&route, id)).await? else {
            return Ok(None);
        };
        let publications =
            chunk.publications.into_iter().map(Publication::decode).collect::<Result<_, _>>();
        Ok(Some((
            id,
            publications
                .map_err(|error| Failure::unknown(format!("the outbox is damaged: {error}")))?,
        )))
    }

    /// Removes a chunk, parking in the same commit those of its messages that the broker refused.
    pub fn finish(
        &self,
        route: &Route,
        id: u64,
        parked: Vec<(Parked, Bytes)>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.change(Change::Finish { route: route.clone(), id, parked })
    }

    pub async fn oldest_age(&self) -> Result<Duration> {
        let routes: Vec<_> = self.usage().waiting.into_keys().collect();
        self.read(move |store| {
            let mut oldest = Duration::ZERO;
            for route in routes {
                let stored_at = store
                    .chunk_after(&route, 0)?
                    .and_then(|(_, chunk)| std::time::SystemTime::try_from(chunk.stored_at?).ok());
                oldest =
                    oldest.max(stored_at.and_then(|time| time.elapsed().ok()).unwrap_or_default());
            }
            Ok(oldest)
        })
        .await
    }

    /// Up to `count` of the parked messages after `id` that are `owner`'s, or anyone's.
    pub async fn parked_after(
        &self,
        id: u64,
        owner: Option<Arc<str>>,
        count: usize,
    ) -> Result<Vec<(u64, Parked)>> {
        self.read(move |store| store.parked_after(id, owner.as_deref(), count)).await
    }

    pub async fn parked(&self, id: u64) -> Result<Option<(Parked, Publication)>> {
        self.read(move |store| store.parked(id)).await
    }

    /// Drops a parked message, or with `retry` moves it to the back of its route.
    pub async fn unpark(&self, id: u64, retry: bool) -> Result<()> {
        self.change(Change::Unpark { id, retry }).await
    }

    fn change(&self, change: Change) -> impl Future<Output = Result<()>> + use<> {
        let (done, outcome) = oneshot::channel();
        let _ = self.requests.send(Request::Change(change, done));
        answer(outcome)
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Store) -> store::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.requests.send(Request::Read(Box::new(move |store| {
            let read = read(store)
                .map_err(|error| Failure::unknown(format!("the outbox cannot be read: {error}")));
            let sound = read.is_ok();
            let _ = done.send(read);
            sound
        })));
        answer(outcome).await
    }

    /// Commits what is queued and closes the file, so that the next start need not repair it.
    pub async fn close(&self) {
        let _ = self.requests.send(Request::Close);
        let writer = self.writer.lock().take();
        let _ = tokio::task::spawn_blocking(move || writer.map(JoinHandle::join)).await;
    }
}

async fn answer<T>(outcome: oneshot::Receiver<Result<T>>) -> Result<T> {
    outcome.await.unwrap_or_else(|_| Err(Failure::shutting_down()))
}
