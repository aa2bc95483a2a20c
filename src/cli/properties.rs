//! AMQP's basic properties, both as options of `publish` and as the `properties` of a record.

use std::time::Duration;

use clap::Args;
use serde::{Deserialize, Serialize};

use super::values;
use crate::{
    model::time,
    pb::{self, DeliveryMode},
};

#[derive(Args, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Properties")]
#[serde(default, deny_unknown_fields)]
pub struct Properties {
    /// Without it: text/plain for BODY, application/json for --jsonl, otherwise none
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Such as gzip. The body is sent as it is
    #[arg(long, value_name = "NAME")]
    content_encoding: Option<String>,
    /// The broker need not keep it through a restart
    #[arg(long)]
    transient: bool,
    /// 0 to 255
    #[arg(long, value_name = "N")]
    priority: Option<u32>,
    /// Ties a reply to its request
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Where a reply should go
    #[arg(long, value_name = "QUEUE")]
    reply_to: Option<String>,
    /// How long it may wait in a queue
    #[arg(long, value_parser = values::duration, value_name = "DURATION")]
    #[serde(with = "humantime_serde")]
    expiration: Option<Duration>,
    /// Without it, the gateway assigns one
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    /// Since 1970
    #[arg(long, value_name = "SECONDS")]
    timestamp: Option<i64>,
    /// The application's name for this kind of message
    #[arg(long = "type", value_name = "NAME")]
    #[serde(rename = "type")]
    kind: Option<String>,
    /// Must be the gateway's own broker user
    #[arg(long, value_name = "USER")]
    user_id: Option<String>,
    /// The publishing application
    #[arg(long, value_name = "NAME")]
    app_id: Option<String>,
}

impl Properties {
    /// These, with `base` supplying whatever they leave unset.
    pub fn over(&self, base: Self) -> pb::MessageProperties {
        let mode = if self.transient || base.transient {
            DeliveryMode::Transient
        } else {
            DeliveryMode::Unspecified
        };
        pb::MessageProperties {
            content_type: self.content_type.clone().or(base.content_type),
            content_encoding: self.content_encoding.clone().or(base.content_encoding),
            delivery_mode: mode.into(),
            priority: self.priority.or(base.priority),
            correlation_id: self.correlation_id.clone().or(base.correlation_id),
            reply_to: self.reply_to.clone().or(base.reply_to),
            expiration: self.expiration.or(base.expiration).map(time::to_proto),
            message_id: self.message_id.clone().or(base.message_id),
            timestamp: self
                .timestamp
                .or(base.timestamp)
                .map(|seconds| prost_types::Timestamp { seconds, nanos: 0 }),
            r#type: self.kind.clone().or(base.kind),
            user_id: self.user_id.clone().or(base.user_id),
            app_id: self.app_id.clone().or(base.app_id),
        }
    }
}

impl From<pb::MessageProperties> for Properties {
    fn from(wire: pb::MessageProperties) -> Self {
        Self {
            transient: wire.delivery_mode() == DeliveryMode::Transient,
            content_type: wire.content_type,
            content_encoding: wire.content_encoding,
            priority: wire.priority,
            correlation_id: wire.correlation_id,
            reply_to: wire.reply_to,
            expiration: wire.expiration.and_then(|expiration| expiration.try_into().ok()),
            message_id: wire.message_id,
            timestamp: wire.timestamp.map(|timestamp| timestamp.seconds),
            kind: wire.r#type,
            user_id: wire.user_id,
            app_id: wire.app_id,
        }
    }
}
