//! AMQP's basic properties.

use super::{Failure, Result, names, time};
use crate::pb::{DeliveryMode, MessageProperties};

pub fn check(properties: &MessageProperties) -> Result<()> {
    let texts = [
        ("message.properties.content_type", &properties.content_type),
        ("message.properties.content_encoding", &properties.content_encoding),
        ("message.properties.correlation_id", &properties.correlation_id),
        ("message.properties.reply_to", &properties.reply_to),
        ("message.properties.message_id", &properties.message_id),
        ("message.properties.type", &properties.r#type),
        ("message.properties.user_id", &properties.user_id),
        ("message.properties.app_id", &properties.app_id),
    ];
    for (field, text) in texts {
        if let Some(text) = text {
            names::check_short(field, text)?;
        }
    }
    if properties.reply_to.as_deref() == names::REPLY_PREFIX.strip_suffix('.') {
        // The broker closes a channel that names it without consuming from it.
        return Err(Failure::invalid(
            "message.properties.reply_to cannot be amq.rabbitmq.reply-to; use Call",
        ));
    }
    if DeliveryMode::try_from(properties.delivery_mode).is_err() {
        return Err(Failure::invalid("message.properties.delivery_mode is not a known value"));
    }
    if let Some(priority @ 256..) = properties.priority {
        return Err(Failure::invalid(format!(
            "message.properties.priority is {priority}; the limit is 255"
        )));
    }
    if let Some(expiration) = &properties.expiration {
        time::ttl_millis("message.properties.expiration", expiration)?;
    }
    if let Some(timestamp) = &properties.timestamp {
        time::seconds("message.properties.timestamp", timestamp)?;
    }
    Ok(())
}

/// Gives each unset property its value in `defaults`.
pub fn fill(properties: &mut MessageProperties, defaults: &MessageProperties) {
    fn or<T: Clone>(value: &mut Option<T>, default: &Option<T>) {
        if value.is_none() {
            value.clone_from(default);
        }
    }
    or(&mut properties.content_type, &defaults.content_type);
    or(&mut properties.content_encoding, &defaults.content_encoding);
    or(&mut properties.priority, &defaults.priority);
    or(&mut properties.correlation_id, &defaults.correlation_id);
    or(&mut properties.reply_to, &defaults.reply_to);
    or(&mut properties.expiration, &defaults.expiration);
    or(&mut properties.message_id, &defaults.message_id);
    or(&mut properties.r#type, &defaults.r#type);
    or(&mut properties.user_id, &defaults.user_id);
    or(&mut properties.app_id, &defaults.app_id);
    if properties.delivery_mode == DeliveryMode::Unspecified as i32 {
        properties.delivery_mode = defaults.delivery_mode;
    }
}
