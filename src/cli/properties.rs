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
    #[serde(with = "crate::config::duration")]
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
    pub fn to_proto(&self) -> pb::MessageProperties {
        let mode = if self.transient { DeliveryMode::Transient } else { DeliveryMode::Unspecified };
        pb::MessageProperties {
            content_type: self.content_type.clone(),
            content_encoding: self.content_encoding.clone(),
            delivery_mode: mode.into(),
            priority: self.priority,
            correlation_id: self.correlation_id.clone(),
            reply_to: self.reply_to.clone(),
            expiration: self.expiration.map(time::to_proto),
            message_id: self.message_id.clone(),
            timestamp: self.timestamp.map(|seconds| prost_types::Timestamp { seconds, nanos: 0 }),
            r#type: self.kind.clone(),
            user_id: self.user_id.clone(),
            app_id: self.app_id.clone(),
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
