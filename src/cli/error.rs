//! Why a command failed, and the exit status that says so.

use std::{error::Error as _, iter};

use tonic::{Code, Status};

use super::{flags::name_flags, safe_text::safe_line};
use crate::{
    config::ConfigError,
    model::reason_name,
    pb::{self, Reason},
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Follows sysexits.h. docs/command-line.md has the meaning of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Incomplete = 1,
    Usage = 64,
    Data = 65,
    NotFound = 66,
    Unroutable = 67,
    Unavailable = 69,
    Unsupported = 70,
    System = 71,
    Conflict = 73,
    Io = 74,
    Full = 75,
    OutcomeUnknown = 76,
    Denied = 77,
    Config = 78,
    Interrupted = 130,
    ClosedPipe = 141,
}

impl Exit {
    pub fn because(self, message: impl ToString) -> Error {
        Error { exit: self, message: message.to_string() }
    }
}

impl From<Reason> for Exit {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::InvalidRequest | Reason::TooLarge | Reason::Undecodable => Self::Data,
            Reason::AccessDenied => Self::Denied,
            Reason::NotFound | Reason::ConsumerCancelled => Self::NotFound,
            Reason::Conflict => Self::Conflict,
            Reason::Unroutable => Self::Unroutable,
            Reason::Rejected | Reason::LimitReached => Self::Full,
            Reason::BrokerUnavailable
            | Reason::BrokerBlocked
            | Reason::WrongReplica
            | Reason::ShuttingDown => Self::Unavailable,
            Reason::Unsupported => Self::Unsupported,
            Reason::PartialFailure => Self::Incomplete,
            Reason::Unspecified | Reason::OutcomeUnknown | Reason::StaleAck | Reason::NoReply => {
                Self::OutcomeUnknown
            }
        }
    }
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub exit: Exit,
    message: String,
}

impl Error {
    fn refusal(reason: Reason, message: &str) -> Self {
        Exit::from(reason).because(format!(
            "{}: {}",
            reason_name(reason),
            safe_line(&name_flags(message))
        ))
    }
}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Exit::Config.because(error)
    }
}

impl From<pb::Failure> for Error {
    fn from(failure: pb::Failure) -> Self {
        Self::refusal(failure.reason(), &failure.message)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let name = status.metadata().get("rabbitgate-reason").and_then(|name| name.to_str().ok());
        if let Some(reason) = name.and_then(|name| Reason::from_str_name(&format!("REASON_{name}")))
        {
            return Self::refusal(reason, status.message());
        }
        let (exit, meaning) = match status.code() {
            Code::Unimplemented => {
                (Exit::Unsupported, "the server has no such call; is it a rabbitgate?")
            }
            Code::PermissionDenied | Code::Unauthenticated => {
                (Exit::Denied, "the call was refused")
            }
            _ => (Exit::OutcomeUnknown, "the call broke off, and may or may not have taken effect"),
        };
        exit.because(format!("{meaning} ({})", root_cause(&status)))
    }
}

/// The transport wraps what happened in several layers that say only "error".
pub fn root_cause(status: &Status) -> String {
    let root = iter::successors(status.source(), |&error| error.source()).last();
    safe_line(
        &root.map_or_else(
            || format!("{:?}: {}", status.code(), status.message()),
            |e| e.to_string(),
        ),
    )
}
