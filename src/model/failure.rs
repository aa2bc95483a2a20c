//! The one error that callers see.

use std::fmt;

use crate::pb::{self, Reason};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
    /// Set where the gateway has to act on more than the reason. It never leaves the process.
    pub fault: Option<Fault>,
}

/// What the broker objected to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// The user, the password, the virtual host or a certificate.
    Login,
    /// Its topic permissions refuse the routing key.
    TopicPermission,
    /// It failed, and closed the whole connection, over something that was sent or read on it.
    Crashed,
    /// The connection ended without a word.
    ConnectionLost,
    /// The user may have only this many channels.
    ChannelLimit(usize),
    /// The argument `x-delivery-limit` is not valid there, or differs from the queue's.
    DeliveryLimit,
    /// The argument `x-stream-offset` is not valid on a queue of this type.
    NotAStream(pb::QueueType),
    /// A stream can be read only on a node that has a replica of it.
    NoLocalReplica,
    /// The exchange exists with another type.
    ExchangeType,
}

impl Failure {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), fault: None }
    }

    /// The same failure under another reason.
    pub fn with_reason(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidRequest, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(Reason::AccessDenied, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(Reason::NotFound, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(Reason::Unsupported, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Reason::BrokerUnavailable, message)
    }

    pub fn unknown(message: impl Into<String>) -> Self {
        Self::new(Reason::OutcomeUnknown, message)
    }

    pub fn limit(message: impl Into<String>) -> Self {
        Self::new(Reason::LimitReached, message)
    }

    pub fn shutting_down() -> Self {
        Self::new(Reason::ShuttingDown, "this replica is stopping; call again")
    }

    pub fn too_large(what: &str, size: usize, limit: usize, setting: &str) -> Self {
        Self::new(
            Reason::TooLarge,
            format!("{what} is {size} bytes; the limit is {limit} ({setting})"),
        )
    }

    /// Says what was being done when this happened.
    pub fn during(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Whether the same request may succeed later with nobody's help.
    pub fn is_transient(&self) -> bool {
        use Reason::*;
        matches!(
            self.reason,
            BrokerUnavailable | BrokerBlocked | OutcomeUnknown | LimitReached | ShuttingDown
        )
    }

    /// The failure of two attempts together. Once one may have arrived, no later one says that none
    /// did.
    pub fn followed_by(self, later: Self) -> Self {
        match (self.reason, later.reason) {
            (_, Reason::OutcomeUnknown) => later,
            (Reason::OutcomeUnknown | Reason::Rejected, _) => self,
            _ => later,
        }
    }

    /// Fails a call if any of the `total` items in its `field` did. Where all failed, the
    /// call never says that nothing was sent if something was.
    pub fn of_many<'a>(
        field: &str,
        failures: impl Iterator<Item = (usize, &'a Self)>,
        total: usize,
    ) -> Result<()> {
        let failures: Vec<_> = failures.collect();
        let Some((at, first)) = failures.first().copied() else { return Ok(()) };
        let failed = failures.len();
        if failed < total {
            let (reason, done) = (reason_name(first.reason), total - failed);
            let counts = format!("{done} of {total} succeeded and {failed} failed");
            return Err(Self::new(
                Reason::PartialFailure,
                format!("{counts}; the first was {field}[{at}], {reason}: {first}"),
            ));
        }
        let may_have_effect =
            |reason| failures.iter().copied().find(|(_, failure)| failure.reason == reason);
        let (at, shown) = may_have_effect(Reason::OutcomeUnknown)
            .or(may_have_effect(Reason::Rejected))
            .unwrap_or((at, first));
        Err(if total == 1 {
            shown.clone()
        } else {
            shown.clone().during(format_args!("all {total} failed; {field}[{at}]"))
        })
    }
}

impl From<Failure> for pb::Failure {
    fn from(failure: Failure) -> Self {
        Self {
            code: failure.reason.code() as i32,
            reason: failure.reason.into(),
            message: failure.message,
        }
    }
}

impl From<pb::Failure> for Failure {
    fn from(failure: pb::Failure) -> Self {
        Self::new(failure.reason(), failure.message)
    }
}

/// A reason as trailers and logs spell it, such as `UNROUTABLE`.
pub fn reason_name(reason: Reason) -> &'static str {
    reason.as_str_name().trim_start_matches("REASON_")
}

/// A caller's text inside a message: escaped, and short enough for a trailer.
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().find(|(at, _)| *at >= 255) {
            Some((cut, _)) => write!(f, "{:?}...", &self.0[..cut]),
            None => write!(f, "{:?}", self.0),
        }
    }
}
