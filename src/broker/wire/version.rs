//! The broker's version. It is in the first frame of a connection, which lapin does not keep.

use lapin::{
    protocol::{AMQPClass, connection::AMQPMethod, parse_class},
    types::AMQPValue,
};

/// A frame starts with its type, channel and size.
const FRAME_HEADER_BYTES: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BrokerVersion {
    pub major: u32,
    pub minor: u32,
}

impl BrokerVersion {
    /// Reads it from `connection.start`.
    pub fn from_greeting(frame: &[u8]) -> Option<Self> {
        let (_, method) = parse_class(frame.get(FRAME_HEADER_BYTES..)?).ok()?;
        let AMQPClass::Connection(AMQPMethod::Start(start)) = method else { return None };
        let AMQPValue::LongString(version) = start.server_properties.inner().get("version")? else {
            return None;
        };
        let mut numbers = str::from_utf8(version.as_bytes()).ok()?.split('.').map(str::parse);
        Some(Self { major: numbers.next()?.ok()?, minor: numbers.next()?.ok()? })
    }

    /// Older brokers give a quorum queue a delivery limit only when they are told to.
    pub fn has_default_delivery_limit(self) -> bool {
        self.major >= 4
    }

    /// Older brokers accept `x-consumer-timeout` on a queue, and ignore it.
    pub fn has_queue_consumer_timeouts(self) -> bool {
        self >= Self { major: 3, minor: 12 }
    }
}
