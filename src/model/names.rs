//! What a queue, an exchange, a routing key and a header may be called.

use super::{Failure, Quoted, Result};

/// Queues and exchanges that only the gateway may name.
pub const INTERNAL_PREFIX: &str = "rabbitgate.";
/// Headers that only the gateway may set or see.
pub const INTERNAL_HEADER_PREFIX: &str = "x-rabbitgate-";
/// RabbitMQ's direct reply-to addresses.
pub const REPLY_PREFIX: &str = "amq.rabbitmq.reply-to.";

const SHORT_STRING_BYTES: usize = 255;
/// RabbitMQ 4.2 drops the whole connection when an error text has to be cut and is not ASCII.
const NON_ASCII_NAME_BYTES: usize = 128;

/// Checks text that AMQP carries with a one-byte length.
pub fn check_short(field: &str, text: &str) -> Result<()> {
    if text.len() > SHORT_STRING_BYTES {
        let size = text.len();
        return Err(Failure::invalid(format!(
            "{field} is {size} bytes; the limit is {SHORT_STRING_BYTES}"
        )));
    }
    if text.contains('\0') {
        return Err(Failure::invalid(format!(
            "{field} holds a NUL character, which AMQP does not allow"
        )));
    }
    Ok(())
}

/// Checks the name of a queue, or of an exchange other than the default one.
pub fn check_name(field: &str, name: &str) -> Result<()> {
    check_short(field, name)?;
    if name.is_empty() {
        return Err(Failure::invalid(format!("{field} is empty")));
    }
    if name.bytes().any(|byte| byte == b'\r' || byte == b'\n') {
        // The broker would strip them, and act on a name that no rule has seen.
        return Err(Failure::invalid(format!("{field} {} holds a line break", Quoted(name))));
    }
    if name.len() > NON_ASCII_NAME_BYTES && !name.is_ascii() {
        let size = name.len();
        return Err(Failure::invalid(format!(
            "{field} is {size} bytes; the limit for a name that is not ASCII is \
             {NON_ASCII_NAME_BYTES}"
        )));
    }
    if name.starts_with(INTERNAL_PREFIX) {
        let name = Quoted(name);
        return Err(Failure::denied(format!(
            "{field} {name}: names that start with {INTERNAL_PREFIX} are the gateway's own"
        )));
    }
    Ok(())
}

/// Whether RabbitMQ 4.2 would drop the connection over quoting both, as it does where its topic
/// permissions refuse the key.
pub fn is_unquotable_route(exchange: &str, key: &str) -> bool {
    !exchange.is_empty()
        && exchange.len() + key.len() > NON_ASCII_NAME_BYTES
        && !(exchange.is_ascii() && key.is_ascii())
}

pub fn is_internal_header(name: &str) -> bool {
    name.get(..INTERNAL_HEADER_PREFIX.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(INTERNAL_HEADER_PREFIX))
}

/// An MQTT topic as an AMQP routing or binding key.
pub fn from_mqtt(topic: &str) -> String {
    topic.replace('/', ".").replace('+', "*")
}

/// An id that nobody can guess or will repeat.
pub fn random_id() -> String {
    hex_id(rand::random())
}

/// 32 hexadecimal digits. Every publish gets one, so this avoids `format!`.
pub fn hex_id(bytes: [u8; 16]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    let mut id = String::with_capacity(32);
    for byte in bytes {
        id.push(digit(byte >> 4));
        id.push(digit(byte & 15));
    }
    id
}
