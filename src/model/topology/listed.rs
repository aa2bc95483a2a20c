//! The way back: what the broker lists, as the request that would declare it.

use super::*;

impl From<Queue> for pb::QueueSpec {
    fn from(Queue { name, durable, auto_delete, mut arguments, .. }: Queue) -> Self {
        fn known<T: Into<i32> + Copy>(value: Option<pb::FieldValue>, names: &[(T, &str)]) -> i32 {
            let spelling = value.as_ref().and_then(pb::FieldValue::as_text);
            names
                .iter()
                .find(|(_, name)| Some(*name) == spelling)
                .map_or(0, |(known, _)| (*known).into())
        }
        let mut number = |name: &str| {
            let number = u64::try_from(arguments.get(name)?.as_integer()?).ok()?;
            arguments.remove(name).map(|_| number)
        };
        let millis = |number| time::to_proto(std::time::Duration::from_millis(number));
        let narrow = |number| u32::try_from(number).unwrap_or(u32::MAX);
        Self {
            name,
            transient: !durable,
            auto_delete,
            message_ttl: number(MESSAGE_TTL).map(millis),
            expires: number(EXPIRES).map(millis),
            max_length: number(MAX_LENGTH),
            max_length_bytes: number(MAX_LENGTH_BYTES),
            max_priority: number(MAX_PRIORITY).map(narrow),
            delivery_limit: number(DELIVERY_LIMIT).map(narrow),
            r#type: known(arguments.remove(QUEUE_TYPE), &QUEUE_TYPES),
            overflow: known(arguments.remove(OVERFLOW), &OVERFLOWS),
            dead_letter_exchange: take_text(&mut arguments, DEAD_LETTER_EXCHANGE),
            dead_letter_routing_key: take_text(&mut arguments, DEAD_LETTER_KEY),
            single_active_consumer: arguments.remove(SINGLE_ACTIVE_CONSUMER)
                == Some(Kind::BoolValue(true).into()),
            arguments,
        }
    }
}

impl From<Exchange> for pb::ExchangeSpec {
    fn from(
        Exchange { name, kind, durable, auto_delete, internal, mut arguments }: Exchange,
    ) -> Self {
        let alternate_exchange = take_text(&mut arguments, ALTERNATE_EXCHANGE);
        Self {
            name,
            r#type: kind,
            transient: !durable,
            auto_delete,
            internal,
            alternate_exchange,
            arguments,
        }
    }
}

impl From<Binding> for pb::Binding {
    fn from(Binding { exchange, destination, routing_key, mut arguments }: Binding) -> Self {
        let any = arguments
            .get(MATCH)
            .and_then(pb::FieldValue::as_text)
            .map(|mode| mode.starts_with("any"));
        let mut headers = arguments.clone();
        headers.remove(MATCH);
        // Only if it gives the same arguments back, so that Unbind can take what was listed.
        let header_match = any.map(|any| pb::HeaderMatch { any, headers }).filter(|found| {
            match_arguments(Some(found.clone())).is_ok_and(|again| again == arguments)
        });
        if header_match.is_some() {
            arguments.clear();
        }
        Self { exchange, destination: Some(destination), routing_key, header_match, arguments }
    }
}

fn take_text(arguments: &mut Fields, name: &str) -> Option<String> {
    arguments.remove(name)?.as_text().map(String::from)
}
