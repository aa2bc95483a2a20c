//! What was attempted, confirmed and received, message by message.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use parking_lot::Mutex;
use rabbitgate::pb::Reason;
use tokio::time::{Instant, timeout};

const BODY_BYTES: usize = 256;

/// Something other than smooth running. Each test decides which of these it may cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incident {
    PublishFailed(Reason),
    SettleFailed(Reason),
    /// A call had no answer by its deadline.
    Overdue,
    Redelivered,
    Retried,
    Interrupted,
    StreamEnded,
    WorkerDied,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub attempted: usize,
    pub confirmed: usize,
    /// Distinct messages.
    pub received: usize,
    /// Confirmed and not received.
    pub lost: usize,
    /// Receipts after a message's first.
    pub duplicated: usize,
    /// Received, but reported as not sent, or never published in that form.
    pub unexpected: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Outcome {
    #[default]
    Unknown,
    Confirmed,
    NotSent,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    outcome: Outcome,
    receipts: u16,
}

#[derive(Default)]
struct Book {
    /// Indexed by the message's id.
    entries: Vec<Entry>,
    strangers: usize,
    incidents: BTreeMap<Incident, usize>,
}

pub struct Ledger {
    pub deadline: Duration,
    book: Mutex<Book>,
}

impl Ledger {
    pub(super) fn new(deadline: Duration) -> Self {
        Self { deadline, book: Mutex::default() }
    }

    pub(super) fn body_of(id: usize) -> String {
        format!("{id:.<BODY_BYTES$}")
    }

    pub(super) fn id_in(body: &[u8]) -> Option<usize> {
        let text = str::from_utf8(body).ok().filter(|text| text.len() == BODY_BYTES)?;
        text.trim_end_matches('.').parse().ok()
    }

    /// Ids for that many new messages.
    pub(super) fn attempt(&self, count: usize) -> Range<usize> {
        let entries = &mut self.book.lock().entries;
        let ids = entries.len()..entries.len() + count;
        entries.resize(ids.end, Entry::default());
        ids
    }

    pub(super) fn answer(&self, id: usize, verdict: Result<(), Reason>) {
        self.book.lock().entries[id].outcome = match verdict {
            Ok(()) => Outcome::Confirmed,
            Err(Reason::OutcomeUnknown | Reason::Rejected | Reason::Unspecified) => {
                Outcome::Unknown
            }
            Err(_) => Outcome::NotSent,
        };
        if let Err(reason) = verdict {
            self.note(Incident::PublishFailed(reason));
        }
    }

    pub fn receive(&self, body: &[u8]) {
        let book = &mut *self.book.lock();
        match Self::id_in(body).and_then(|id| book.entries.get_mut(id)) {
            Some(entry) => entry.receipts = entry.receipts.saturating_add(1),
            None => book.strangers += 1,
        }
    }

    pub(super) fn note(&self, incident: Incident) {
        *self.book.lock().incidents.entry(incident).or_default() += 1;
    }

    /// Runs a call, for no longer than the deadline.
    pub(super) async fn timed<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        let started = Instant::now();
        let answer = timeout(self.deadline, call).await.ok();
        if answer.is_none() || started.elapsed() >= self.deadline {
            self.note(Incident::Overdue);
        }
        answer
    }

    pub(super) fn any_through_from(&self, first_id: usize) -> bool {
        let through = |entry: &Entry| entry.outcome == Outcome::Confirmed && entry.receipts > 0;
        self.book.lock().entries[first_id..].iter().any(through)
    }

    pub fn incidents(&self) -> BTreeMap<Incident, usize> {
        self.book.lock().incidents.clone()
    }

    pub fn saw(&self, incident: Incident) -> bool {
        self.book.lock().incidents.contains_key(&incident)
    }

    pub fn tally(&self) -> Tally {
        let book = self.book.lock();
        let (attempted, unexpected) = (book.entries.len(), book.strangers);
        let mut tally = Tally { attempted, unexpected, ..Tally::default() };
        for entry in &book.entries {
            let (confirmed, received) = (entry.outcome == Outcome::Confirmed, entry.receipts > 0);
            tally.confirmed += usize::from(confirmed);
            tally.received += usize::from(received);
            tally.lost += usize::from(confirmed && !received);
            tally.duplicated += usize::from(entry.receipts.saturating_sub(1));
            tally.unexpected += usize::from(received && entry.outcome == Outcome::NotSent);
        }
        tally
    }

    /// Nothing is lost, nothing is unexpected, and no call hung.
    pub fn assert_balanced(&self) {
        let (tally, incidents) = (self.tally(), self.incidents());
        assert_eq!((tally.lost, tally.unexpected), (0, 0), "{tally:?} {incidents:?}");
        assert!(!self.saw(Incident::Overdue), "calls outlived their deadline: {incidents:?}");
    }
}
