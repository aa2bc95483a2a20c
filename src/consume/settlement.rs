//! What a client can ask for a delivery, and how a delivery can end.

use std::{collections::BTreeMap, time::Duration};

use tokio::sync::oneshot;

use crate::{
    model::{Failure, Result},
    pb::Reason,
    telemetry::METRICS,
};

/// How many endings other than an ack are remembered. Acks cost nothing to remember.
pub const REMEMBERED_ENDINGS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    Acked,
    Requeued,
    Rejected,
    /// Acknowledged, after a copy was confirmed.
    Retried,
    /// Taken back from the client, or settled with no sign that the broker heard.
    Lost,
}

#[derive(Debug, Clone, Copy)]
pub enum Action {
    End(Ending),
    Retry(Option<Duration>),
    Extend(Duration),
}

/// One call's tags on one channel.
pub struct Command {
    pub tags: Vec<u64>,
    pub action: Action,
    pub verdicts: oneshot::Sender<Vec<Result<()>>>,
}

/// The endings of the tags that the client was given.
#[derive(Debug, Default)]
pub struct History {
    pub handed_through: u64,
    forgotten_through: u64,
    not_acked: BTreeMap<u64, Ending>,
}

pub fn stale() -> Failure {
    Failure::new(
        Reason::StaleAck,
        "the delivery is no longer held: its deadline passed, or its channel or stream ended; it \
         may come again",
    )
}

impl Action {
    /// The verdict on a delivery that has already ended.
    pub fn after(self, ending: Ending) -> Result<()> {
        match (self, ending) {
            (_, Ending::Lost) => Err(stale()),
            (Self::Retry(_), Ending::Retried) => Ok(()),
            (Self::End(asked), _) if asked == ending => Ok(()),
            _ => Err(Failure::new(
                Reason::Conflict,
                format!("the delivery was already {ending:?}").to_lowercase(),
            )),
        }
    }

    pub fn count(self, settled: usize) {
        let counter = match self {
            Self::End(Ending::Acked) => &METRICS.acked,
            Self::End(Ending::Rejected) => &METRICS.rejected,
            Self::End(_) => &METRICS.requeued,
            Self::Retry(_) => &METRICS.retried,
            Self::Extend(_) => return,
        };
        counter.inc_by(settled as u64);
    }
}

impl History {
    /// For a tag that is not unsettled. One that is unknown or forgotten counts as lost.
    pub fn ending(&self, tag: u64) -> Ending {
        match self.not_acked.get(&tag) {
            Some(ending) => *ending,
            None if tag <= self.forgotten_through || tag > self.handed_through => Ending::Lost,
            None => Ending::Acked,
        }
    }

    pub fn record(&mut self, tag: u64, ending: Ending) {
        if ending != Ending::Acked && tag <= self.handed_through {
            self.not_acked.insert(tag, ending);
        }
        if self.not_acked.len() > REMEMBERED_ENDINGS {
            self.forgotten_through =
                self.forgotten_through.max(self.not_acked.pop_first().map_or(0, |(tag, _)| tag));
        }
    }
}
