//! The one place that reads a broker's error, and turns it into a typed failure.

use lapin::ErrorKind;

use crate::{
    model::{
        Failure, Fault, escape,
        topology::{DELIVERY_LIMIT, STREAM_OFFSET},
    },
    pb::{QueueType, Reason},
};

pub(super) fn explain(error: &lapin::Error) -> Failure {
    match error.kind() {
        ErrorKind::ProtocolError(error) => {
            let text = error.get_message().as_str();
            let (reason, fault) = classify(error.get_id(), text);
            Failure { reason, fault, message: format!("the broker says: {}", escape(text, &[])) }
        }
        ErrorKind::ChannelsLimitReached => Failure::limit(
            "the connection has all the channels that the broker's channel_max allows",
        ),
        _ => Failure {
            reason: Reason::BrokerUnavailable,
            fault: Some(Fault::ConnectionLost),
            message: format!("the connection to the broker was lost: {error}"),
        },
    }
}

/// Reply codes are coarse, so the text has to tell some cases apart. A caller's names stand in the
/// middle of it, unescaped, and can spell anything. So only the words before the first name count,
/// and those after the last, unless the broker has cut them off, which it marks with dots.
fn classify(code: u16, text: &str) -> (Reason, Option<Fault>) {
    use Reason::*;
    let text = text.split_once(" - ").map_or(text, |(_, text)| text);
    let opening = text.split('\'').next().unwrap_or_default().trim_end();
    let argument = || match text.split('\'').nth(1) {
        Some(DELIVERY_LIMIT) => Some(Fault::DeliveryLimit),
        Some(STREAM_OFFSET) => Some(Fault::NotAStream(match text.rsplit(' ').next() {
            Some("rabbit_classic_queue") => QueueType::Classic,
            Some("rabbit_quorum_queue") => QueueType::Quorum,
            _ => QueueType::Unspecified,
        })),
        Some("type") => Some(Fault::ExchangeType),
        _ => None,
    };

    match (code, opening) {
        (403, _) if opening.ends_with("access to topic") => {
            (AccessDenied, Some(Fault::TopicPermission))
        }
        (403, _) if opening.starts_with("Login was refused") => (AccessDenied, Some(Fault::Login)),
        (403, "queue") | (405, _) => (Conflict, None),
        (403, _) => (AccessDenied, None),

        (404, _) if opening.starts_with("no ") => (NotFound, None),
        // The queue exists, but its node is down or its leader is moving.
        (404, _) => (BrokerUnavailable, None),

        (406, "inequivalent arg") => (Conflict, argument()),
        (406, "invalid arg") => (InvalidRequest, argument()),
        (406, "queue" | "stream queue") if text.ends_with("replica on the local node") => {
            (BrokerUnavailable, Some(Fault::NoLocalReplica))
        }
        (406, "queue" | "exchange") => (Conflict, None),
        (406, "cannot declare queue" | "cannot declare exchange")
            if text.ends_with("is reached") || text.ends_with("...") =>
        {
            (LimitReached, None)
        }
        (406, _) if opening.starts_with("message size") => (TooLarge, None),
        (406, _) if opening.contains("acknowledgement on channel") => (ConsumerCancelled, None),
        (406, _) => (InvalidRequest, None),

        // These quote only names from the settings: the user and the virtual host.
        (530, _) if opening.starts_with("number of channels opened") => {
            let limit =
                text.rsplit('(').next().and_then(|end| end.trim_end_matches(')').parse().ok());
            (LimitReached, limit.map(Fault::ChannelLimit))
        }
        (530, _) if text.ends_with("is reached") => (LimitReached, None),
        (530, "vhost" | "access to vhost") if !text.ends_with("is down") => {
            (AccessDenied, Some(Fault::Login))
        }
        (530, _) if opening.starts_with("vhost ") && text.ends_with("not found") => {
            (AccessDenied, Some(Fault::Login))
        }

        (503, _) => (InvalidRequest, None),
        (540, _) => (Unsupported, None),
        (541, _) if opening.starts_with("Feature `") => (Unsupported, None),
        (501 | 502 | 505 | 541, _) => (BrokerUnavailable, Some(Fault::Crashed)),
        _ => (BrokerUnavailable, None),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    const TEXTS: [(u16, &str, Reason, Option<Fault>); 7] = [
        (404, "NOT_FOUND - no exchange '{}' in vhost '/'", Reason::NotFound, None),
        (404, "NOT_FOUND - queue '{}' in vhost '/' has crashed", Reason::BrokerUnavailable, None),
        (
            403,
            "ACCESS_REFUSED - access to queue '{}' in vhost '/' refused",
            Reason::AccessDenied,
            None,
        ),
        (
            403,
            "ACCESS_REFUSED - write access to topic '{}' in exchange 'x' in vhost '/' refused",
            Reason::AccessDenied,
            Some(Fault::TopicPermission),
        ),
        (403, "ACCESS_REFUSED - queue '{}' in vhost '/' in exclusive use", Reason::Conflict, None),
        (406, "PRECONDITION_FAILED - queue '{}' in vhost '/' not empty", Reason::Conflict, None),
        (
            406,
            "PRECONDITION_FAILED - inequivalent arg 'durable' for queue '{}' in vhost '/'",
            Reason::Conflict,
            None,
        ),
    ];

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn no_name_changes_what_an_error_means(
            name in "('| - |x access to topic|INTERNAL_ERROR|x-delivery-limit| in use|has crashed|message size){0,6}",
        ) {
            for (code, text, reason, fault) in TEXTS {
                prop_assert_eq!(classify(code, &text.replace("{}", &name)), (reason, fault));
            }
        }
    }
}
