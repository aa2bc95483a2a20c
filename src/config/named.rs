//! `[publishers.NAME]` and `[subscriptions.NAME]`.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::values::{List, any_case, duration};

/// Header values keep the type that TOML gives them.
pub type Headers = BTreeMap<String, serde_json::Value>;

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct PublisherSettings {
    pub broker: Option<String>,
    pub vhost: Option<String>,
    pub exchange: String,
    /// At most one of these three. A request's own key comes first.
    pub routing_key: Option<String>,
    /// A path such as `order.lines[0].sku` in a JSON body.
    pub routing_key_field: Option<String>,
    /// CEL over `body` and `headers`.
    pub routing_key_expression: Option<String>,
    /// In routing and binding keys, `/` becomes `.` and `+` becomes `*`.
    pub mqtt_keys: bool,
    pub body_field: Option<String>,
    pub headers_field: Option<String>,
    #[serde(deserialize_with = "any_case")]
    pub guarantee: Option<GuaranteeName>,
    pub allow_unroutable: bool,
    /// Further attempts after a CONFIRMED publish fails.
    pub retries: u32,
    /// Unset is one second.
    #[serde(with = "duration")]
    pub retry_delay: Option<Duration>,
    /// Most of this publisher's messages that await a confirm at once.
    pub batch_size: Option<u32>,
    /// The publisher that takes a message after a definite failure.
    pub failover: Option<String>,

    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    pub persistent: Option<bool>,
    pub priority: Option<u8>,
    /// `phash2` is computed from the routing key and body; anything else is a constant.
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    #[serde(with = "duration")]
    pub expiration: Option<Duration>,
    pub message_id: Option<String>,
    /// Stamp each message with the time of its publish.
    pub timestamp: bool,
    pub r#type: Option<String>,
    pub user_id: Option<String>,
    pub app_id: Option<String>,
    pub headers: Headers,

    pub declare_exchange: Option<ExchangeDeclaration>,
    pub declare_queue: Option<QueueDeclaration>,
    /// From the exchange to the declared queue.
    pub bindings: Vec<BindingDeclaration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum GuaranteeName {
    Confirmed,
    Stored,
    Buffered,
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExchangeDeclaration {
    pub r#type: String,
    pub durable: bool,
    pub auto_delete: bool,
}

impl Default for ExchangeDeclaration {
    fn default() -> Self {
        Self { r#type: "direct".into(), durable: true, auto_delete: false }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct QueueDeclaration {
    pub name: String,
    #[serde(default, deserialize_with = "any_case")]
    pub r#type: Option<QueueTypeName>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueTypeName {
    Classic,
    Quorum,
    Stream,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct BindingDeclaration {
    pub routing_key: String,
    pub headers: Headers,
    #[serde(deserialize_with = "any_case")]
    pub r#match: HeaderMatchName,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HeaderMatchName {
    #[default]
    All,
    Any,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct SubscriptionSettings {
    /// For static and dynamic sources alike; it names no queue or exchange.
    pub defaults: SourceSettings,
    pub sources: BTreeMap<String, SourceSettings>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct SourceSettings {
    /// Either this or `exchange`.
    pub queue: Option<String>,
    pub exchange: Option<String>,
    pub routing_keys: List<String>,
    pub broker: Option<String>,
    pub vhost: Option<String>,
    pub auto_ack: Option<bool>,
    pub charset: Option<String>,
    pub prefetch: Option<u16>,
    #[serde(with = "duration")]
    pub ack_deadline: Option<Duration>,
}
