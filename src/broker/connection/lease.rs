//! A channel, counted against the broker's limit.

use std::sync::Arc;

use super::{Connection, Connector, channel_limit::CountedChannel};
use crate::model::{Fault, Result};

/// lapin closes the channel once its last handle is dropped.
pub struct Lease {
    pub channel: lapin::Channel,
    pub connection: Arc<Connection>,
    _counted: CountedChannel,
}

impl Lease {
    pub async fn open(
        connector: &Connector,
        connection: Arc<Connection>,
        owner: &Arc<str>,
    ) -> Result<Self> {
        let counted = connector.channel_limit.count(owner)?;
        let channel =
            connection.call(connection.amqp.create_channel()).await.inspect_err(|failure| {
                if let Some(Fault::ChannelLimit(channels)) = failure.fault {
                    connector.channel_limit.learn(channels);
                }
            })?;
        Ok(Self { channel, connection, _counted: counted })
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected() && self.connection.is_open()
    }

    pub async fn call<T>(&self, call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        self.connection.call(call).await
    }

    /// Resolves once the broker has dealt with everything sent before it on this channel.
    /// Repeating `basic.qos` is the cheapest call that has an answer.
    pub async fn round_trip(self: Arc<Self>, prefetch: u16) -> Result<()> {
        self.call(self.channel.basic_qos(prefetch, Default::default())).await
    }
}
