//! The thread that owns the file. Whatever is queued while it syncs shares the next commit.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    sync::mpsc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    Encoded, Route, Usage,
    store::{self, Store},
};
use crate::{
    config::schema::Limits,
    model::{Failure, Result},
    pb::internal::Parked,
};

/// A row a message would cost more than the broker does. This stays just under a power of two,
/// which is what the store rounds a row up to.
const CHUNK_BYTES: usize = 124 << 10;
/// After the disk was full, new messages are refused without trying it for this long.
const FULL_DISK_PAUSE: Duration = Duration::from_secs(1);

pub(super) enum Request {
    Change(Change, oneshot::Sender<Result<()>>),
    /// Returns whether the store is sound.
    Read(Box<dyn FnOnce(&Store) -> bool + Send>),
    Close,
}

pub(super) enum Change {
    Append { route: Route, publication: Encoded, _held: Box<dyn Send> },
    Finish { route: Route, id: u64, parked: Vec<(Parked, Bytes)> },
    Unpark { id: u64, retry: bool },
}

pub(super) fn run(
    mut store: Store,
    usage: &Mutex<Usage>,
    limits: &Limits,
    requests: &mpsc::Receiver<Request>,
    stored: impl Fn(&Route),
) {
    let (mut closing, mut full_until) = (false, Instant::now());
    while !closing && let Ok(first) = requests.recv() {
        let (mut changes, mut callers, mut sound) = (Vec::new(), Vec::new(), true);
        // Collected first, or a steady flow of reads would put off the commit for ever.
        for request in [first].into_iter().chain(requests.try_iter()).collect::<Vec<_>>() {
            match request {
                Request::Read(read) => sound &= read(&store),
                Request::Close => closing = true,
                Request::Change(Change::Append { .. }, caller) if Instant::now() < full_until => {
                    _ = caller.send(Err(disk_full()))
                }
                Request::Change(change, caller) => {
                    changes.push(change);
                    callers.push(caller);
                }
            }
        }
        if !changes.is_empty() {
            let before = usage.lock().clone();
            let outcomes = match commit(&store, before, limits, &changes) {
                Ok((after, outcomes, routes)) => {
                    *usage.lock() = after;
                    routes.iter().for_each(&stored);
                    outcomes
                }
                Err(error) => {
                    tracing::error!(%error, "cannot write to the outbox");
                    sound = false;
                    full_until = Instant::now()
                        + if is_full(&error) { FULL_DISK_PAUSE } else { Duration::ZERO };
                    let failure = if is_full(&error) {
                        disk_full()
                    } else {
                        Failure::unknown(format!("the outbox's disk failed: {error}"))
                    };
                    vec![Err(failure); changes.len()]
                }
            };
            drop(changes);
            callers
                .into_iter()
                .zip(outcomes)
                .for_each(|(caller, outcome)| _ = caller.send(outcome));
        }
        if !sound && let Ok(found) = store.reopen() {
            found.waiting.keys().for_each(&stored);
            *usage.lock() = found;
        }
    }
}

/// The new usage, each change's outcome, and the routes that gained messages.
fn commit(
    store: &Store,
    usage: Usage,
    limits: &Limits,
    changes: &[Change],
) -> store::Result<(Usage, Vec<Result<()>>, Vec<Route>)> {
    let mut commit = store.begin(usage)?;
    let mut additions = BTreeMap::<Route, Vec<Encoded>>::new();
    let mut add = |usage: &mut Usage, route: &Route, publication: Encoded| {
        usage.add(&publication.owner, publication.bytes.len());
        match additions.get_mut(route) {
            Some(publications) => publications.push(publication),
            None => _ = additions.insert(route.clone(), vec![publication]),
        }
    };
    let mut outcomes = Vec::with_capacity(changes.len());
    for change in changes {
        outcomes.push(match change {
            Change::Append { route, publication, .. } => commit
                .usage
                .check_room(&publication.owner, publication.bytes.len(), limits)
                .map(|()| add(&mut commit.usage, route, publication.clone())),
            Change::Finish { route, id, parked } => {
                if commit.remove_chunk(route, *id)? {
                    parked
                        .iter()
                        .try_for_each(|(note, publication)| commit.park(note, publication))?;
                }
                Ok(())
            }
            Change::Unpark { id, retry } => match commit.unpark(*id)? {
                None => Err(Failure::not_found(format!("there is no parked message {id}"))),
                Some(publication) => {
                    if *retry {
                        add(&mut commit.usage, &Route::of(&publication), (&publication).into());
                    }
                    Ok(())
                }
            },
        });
    }
    for (route, publications) in &additions {
        let mut size = publications[0].bytes.len();
        let fits = |_: &Encoded, Encoded { bytes: next, .. }: &Encoded| {
            let fits = size + next.len() <= CHUNK_BYTES;
            size = next.len() + if fits { size + 4 } else { 0 };
            fits
        };
        publications.chunk_by(fits).try_for_each(|chunk| commit.add_chunk(route, chunk))?;
    }
    Ok((commit.finish()?, outcomes, additions.into_keys().collect()))
}

fn is_full(error: &redb::Error) -> bool {
    let full = [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::FileTooLarge];
    matches!(error, redb::Error::Io(error) if full.contains(&error.kind()))
}

fn disk_full() -> Failure {
    Failure::limit("the outbox's disk is full; nothing was stored")
}
