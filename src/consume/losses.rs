//! The jobs that came back unsettled, because their worker died or their deadline passed.
//!
//! The gateway cannot see which of a worker's jobs was the cause. So a job that has come back more
//! than once is a suspect, a suspect goes to a worker alone, and only a loss while it is alone uses
//! up an attempt. The counts are kept here and not in the message, so that a job keeps its place.

use std::hash::{BuildHasher, RandomState};

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::broker::{Message, VhostKey};

const REMEMBERED_JOBS: usize = 200_000;
const RETURNS_OF_A_SUSPECT: u32 = 2;

pub type JobKey = u64;

pub struct Losses {
    records: Mutex<LruCache<JobKey, Record>>,
    hasher: RandomState,
}

/// What this replica knows of one job's earlier deliveries.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Record {
    pub returns: u32,
    pub failed_attempts: u32,
    /// Its latest return was a worker's own REQUEUE.
    pub was_requeued: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    /// It has left its queue.
    Done,
    Requeued,
    /// Other jobs may have been the cause.
    LostAmongOthers,
    LostAlone,
}

impl Record {
    pub fn is_suspect(&self) -> bool {
        self.returns >= RETURNS_OF_A_SUSPECT
    }
}

impl Default for Losses {
    fn default() -> Self {
        Self { records: LruCache::new(REMEMBERED_JOBS).into(), hasher: RandomState::new() }
    }
}

impl Losses {
    pub fn queue_key(&self, vhost: &VhostKey, queue: &str) -> u64 {
        self.hasher.hash_one((vhost, queue))
    }

    pub fn job_key(&self, queue_key: u64, message: &Message) -> JobKey {
        self.hasher.hash_one((queue_key, message.fingerprint()))
    }

    pub fn record_of(&self, key: JobKey) -> Record {
        self.records.lock().get(&key).copied().unwrap_or_default()
    }

    /// `earlier` is the record that the job came with, so that alike jobs lost together count once.
    pub fn note(&self, key: JobKey, earlier: Record, outcome: Outcome) {
        let Record { returns, failed_attempts, .. } = earlier;
        let record = match outcome {
            Outcome::Done => {
                self.records.lock().remove(&key);
                return;
            }
            Outcome::Requeued => Record { was_requeued: true, ..earlier },
            Outcome::LostAmongOthers => {
                Record { returns: returns + 1, failed_attempts, was_requeued: false }
            }
            Outcome::LostAlone => Record {
                returns: returns + 1,
                failed_attempts: failed_attempts + 1,
                was_requeued: false,
            },
        };
        self.records.lock().insert(key, record);
    }
}
