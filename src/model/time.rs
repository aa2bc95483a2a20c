//! Protobuf's durations and timestamps, within what AMQP can carry.

use std::time::{Duration, SystemTime};

use prost_types::Timestamp;

use super::{Failure, Result};

/// The longest time to live that RabbitMQ accepts: ten years.
pub const MAX_TTL: Duration = Duration::from_millis(315_360_000_000);
pub const MAX_DELAY: Duration = Duration::from_secs(7 * 24 * 3600);
/// The end of the year 9999, where protobuf's timestamps end.
const MAX_SECONDS: i64 = 253_402_300_799;

pub fn duration(field: &str, value: &prost_types::Duration, max: Duration) -> Result<Duration> {
    Duration::try_from(*value).ok().filter(|duration| *duration <= max).ok_or_else(|| {
        Failure::invalid(format!("{field} is {value}; it must be from 0 to {}s", max.as_secs_f64()))
    })
}

pub fn optional_duration(
    field: &str,
    value: Option<prost_types::Duration>,
    max: Duration,
) -> Result<Option<Duration>> {
    value.map(|value| duration(field, &value, max)).transpose()
}

/// A time to live in milliseconds, rounded up.
pub fn ttl_millis(field: &str, value: &prost_types::Duration) -> Result<u64> {
    Ok(duration(field, value, MAX_TTL)?.as_nanos().div_ceil(1_000_000) as u64)
}

pub fn to_proto(duration: Duration) -> prost_types::Duration {
    let seconds = duration.as_secs().try_into().unwrap_or(i64::MAX);
    prost_types::Duration { seconds, nanos: duration.subsec_nanos() as i32 }
}

pub fn seconds(field: &str, timestamp: &Timestamp) -> Result<u64> {
    match timestamp.seconds {
        seconds @ 0..=MAX_SECONDS => Ok(seconds as u64),
        _ => Err(Failure::invalid(format!("{field} must be from the year 1970 to 9999"))),
    }
}

/// `None` past the year 9999, as where a publisher wrote milliseconds.
pub fn timestamp(seconds: u64) -> Option<Timestamp> {
    (seconds <= MAX_SECONDS as u64).then_some(Timestamp { seconds: seconds as i64, nanos: 0 })
}

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Zero once the time has come.
pub fn until(time: Timestamp) -> Duration {
    SystemTime::try_from(time)
        .ok()
        .and_then(|time| time.duration_since(SystemTime::now()).ok())
        .unwrap_or_default()
}
