//! What the broker's errors mean to a caller.

use lapin::ErrorKind;

use crate::{
    model::{Failure, escape},
    pb::Reason,
};

/// The broker's reply codes are coarse, so some are told apart by their text.
pub(super) fn explain(error: &lapin::Error) -> Failure {
    let ErrorKind::ProtocolError(error) = error.kind() else {
        return Failure::unavailable(format!("the connection to the broker was lost: {error}"));
    };
    let text = error.get_message().as_str();
    // Names stand in single quotes, and must not be taken for the broker's own words.
    let words: String = text.split('\'').step_by(2).collect();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| words.contains(phrase));
    let reason = match error.get_id() {
        403 if says(&["in exclusive use"]) => Reason::Conflict,
        403 => Reason::AccessDenied,
        404 if says(&[
            "is down or inaccessible",
            "stopped by supervisor",
            "has crashed",
            "due to timeout",
        ]) =>
        {
            Reason::BrokerUnavailable
        }
        404 => Reason::NotFound,
        405 => Reason::Conflict,
        406 if says(&["inequivalent arg", " in use", " not empty", "is not empty"]) => {
            Reason::Conflict
        }
        406 if says(&["message size"]) => Reason::TooLarge,
        406 if says(&["acknowledgement on channel"]) => Reason::ConsumerCancelled,
        406 if says(&["queue limit", "exchange limit"]) => Reason::LimitReached,
        406 if says(&["does not have a running replica"]) => Reason::BrokerUnavailable,
        406 | 503 => Reason::InvalidRequest,
        540 => Reason::Unsupported,
        541 if says(&["deprecated"]) => Reason::Unsupported,
        _ => Reason::BrokerUnavailable,
    };
    Failure::new(reason, format!("the broker says: {}", escape(text, &[])))
}
