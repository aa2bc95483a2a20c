//! Consumer ids, `ADDRESS~REPLICA.RANDOM`, and ack ids, which add `.GENERATION.TAG`.
//!
//! The address is the replica's reply address at the time, for other replicas to forward to.

use crate::model::{Failure, Result, names};

/// What an id says, but for an ack id's tag.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Locator<'a> {
    pub replica: &'a str,
    address: &'a str,
    /// Names the consumer or the channel on its replica.
    pub key: &'a str,
}

pub(super) fn with_address(address: Option<&str>, key: &str) -> String {
    format!(
        "{}~{key}",
        address.and_then(|address| address.strip_prefix(names::REPLY_PREFIX)).unwrap_or_default()
    )
}

impl<'a> Locator<'a> {
    pub fn of_consumer(id: &'a str) -> Result<Self> {
        Self::parse(id, 2)
            .ok_or_else(|| Failure::invalid("consumer_id is not one that a notice gave"))
    }

    /// For an ack id without its tag.
    pub fn of_channel(id: &'a str) -> Result<Self> {
        Self::parse(id, 3).ok_or_else(malformed_ack_id)
    }

    fn parse(id: &'a str, parts: usize) -> Option<Self> {
        let (address, key) = id.rsplit_once('~')?;
        let sound = key.split('.').count() == parts
            && key.len() < 80
            && key.bytes().all(|byte| byte == b'.' || byte.is_ascii_hexdigit())
            && address.len() + names::REPLY_PREFIX.len() <= 255
            && address.bytes().all(|byte| byte.is_ascii_graphic());
        sound.then_some(Self { replica: key.split('.').next()?, address, key })
    }

    pub fn address(&self) -> Option<String> {
        (!self.address.is_empty()).then(|| format!("{}{}", names::REPLY_PREFIX, self.address))
    }
}

pub(super) fn split_tag(ack_id: &str) -> Result<(&str, u64)> {
    ack_id
        .rsplit_once('.')
        .and_then(|(channel, tag)| Some((channel, tag.parse().ok()?)))
        .ok_or_else(malformed_ack_id)
}

fn malformed_ack_id() -> Failure {
    Failure::invalid("the ack id is not one that a delivery gave")
}
