//! Header values, between the contract's types and lapin's.

use std::collections::BTreeMap;

use lapin::types::{AMQPValue, DecimalValue, FieldTable, ShortString};

use crate::{
    model::{
        fields::{self, Fields, MAX_DEPTH},
        time,
    },
    pb::{self, FieldValue, field_value::Kind},
};

/// Lengths were checked on the way in; this only keeps lapin's panicking conversions away.
pub fn short(text: impl Into<String>) -> ShortString {
    ShortString::truncated(text)
}

pub fn to_table(fields: Fields) -> FieldTable {
    fields
        .into_iter()
        .map(|(name, value)| (short(name), to_amqp(value)))
        .collect::<BTreeMap<_, _>>()
        .into()
}

pub fn to_amqp(value: FieldValue) -> AMQPValue {
    match value.kind {
        None | Some(Kind::NullValue(_)) => AMQPValue::Void,
        Some(Kind::StringValue(text)) => AMQPValue::LongString(text.into()),
        Some(Kind::BytesValue(bytes)) => AMQPValue::ByteArray(Vec::from(bytes).into()),
        Some(Kind::BoolValue(flag)) => AMQPValue::Boolean(flag),
        Some(Kind::Int32Value(number)) => AMQPValue::LongInt(number),
        Some(Kind::Int64Value(number)) => AMQPValue::LongLongInt(number),
        Some(Kind::FloatValue(number)) => AMQPValue::Float(number),
        Some(Kind::DoubleValue(number)) => AMQPValue::Double(number),
        // Other clients read these 32 bits as signed.
        Some(Kind::DecimalValue(decimal)) => AMQPValue::DecimalValue(DecimalValue {
            scale: decimal.scale as u8,
            value: decimal.unscaled as u32,
        }),
        Some(Kind::TimestampValue(timestamp)) => AMQPValue::Timestamp(timestamp.seconds as u64),
        Some(Kind::ArrayValue(array)) => {
            AMQPValue::FieldArray(array.values.into_iter().map(to_amqp).collect::<Vec<_>>().into())
        }
        Some(Kind::TableValue(table)) => AMQPValue::FieldTable(to_table(table.fields)),
    }
}

/// `None` where the contract cannot carry the value: nested too deep, or a time out of range.
pub fn from_amqp(value: &AMQPValue) -> Option<FieldValue> {
    from_nested(value, 0)
}

fn from_nested(value: &AMQPValue, depth: usize) -> Option<FieldValue> {
    let kind = match value {
        AMQPValue::Void => return Some(fields::null()),
        AMQPValue::Boolean(flag) => Kind::BoolValue(*flag),
        AMQPValue::ShortShortInt(number) => Kind::Int32Value((*number).into()),
        AMQPValue::ShortShortUInt(number) => Kind::Int32Value((*number).into()),
        AMQPValue::ShortInt(number) => Kind::Int32Value((*number).into()),
        AMQPValue::ShortUInt(number) => Kind::Int32Value((*number).into()),
        AMQPValue::LongInt(number) => Kind::Int32Value(*number),
        AMQPValue::LongUInt(number) => Kind::Int64Value((*number).into()),
        AMQPValue::LongLongInt(number) => Kind::Int64Value(*number),
        AMQPValue::Float(number) => Kind::FloatValue(*number),
        AMQPValue::Double(number) => Kind::DoubleValue(*number),
        AMQPValue::DecimalValue(decimal) => Kind::DecimalValue(pb::DecimalValue {
            scale: decimal.scale.into(),
            unscaled: decimal.value as i32,
        }),
        AMQPValue::ShortString(text) => Kind::StringValue(text.as_str().into()),
        AMQPValue::LongString(text) => match String::from_utf8(text.as_bytes().to_vec()) {
            Ok(text) => Kind::StringValue(text),
            Err(not_text) => Kind::BytesValue(not_text.into_bytes().into()),
        },
        AMQPValue::ByteArray(bytes) => Kind::BytesValue(bytes.as_slice().to_vec().into()),
        AMQPValue::Timestamp(seconds) => Kind::TimestampValue(time::timestamp(*seconds)?),
        AMQPValue::FieldArray(_) | AMQPValue::FieldTable(_) if depth == MAX_DEPTH => return None,
        AMQPValue::FieldArray(array) => {
            let values = array.into_iter().map(|value| from_nested(value, depth + 1));
            Kind::ArrayValue(pb::FieldArray { values: values.collect::<Option<_>>()? })
        }
        AMQPValue::FieldTable(table) => {
            let entries = table
                .into_iter()
                .map(|(name, value)| Some((name.as_str().into(), from_nested(value, depth + 1)?)));
            Kind::TableValue(pb::FieldTable { fields: entries.collect::<Option<_>>()? })
        }
    };
    Some(kind.into())
}

#[cfg(test)]
mod tests {
    use lapin::types::{generation::gen_field_table, parsing::parse_field_table};
    use proptest::{collection, prelude::*};

    use super::*;
    use crate::{model::fields::FieldLimits, seeded};

    fn value() -> impl Strategy<Value = FieldValue> {
        let leaf = prop_oneof![
            any::<String>().prop_map(Kind::StringValue),
            any::<Vec<u8>>().prop_map(|bytes| Kind::BytesValue(bytes.into())),
            any::<bool>().prop_map(Kind::BoolValue),
            any::<i32>().prop_map(Kind::Int32Value),
            any::<i64>().prop_map(Kind::Int64Value),
            any::<f32>().prop_map(Kind::FloatValue),
            any::<f64>().prop_map(Kind::DoubleValue),
            (0..256u32, any::<i32>()).prop_map(|(scale, unscaled)| Kind::DecimalValue(
                pb::DecimalValue { scale, unscaled }
            )),
            any::<u32>()
                .prop_map(|seconds| Kind::TimestampValue(time::timestamp(seconds.into()).unwrap())),
            Just(Kind::NullValue(0)),
        ];
        leaf.prop_map(FieldValue::from).prop_recursive(6, 40, 4, |inner| {
            prop_oneof![
                collection::vec(inner.clone(), 0..4)
                    .prop_map(|values| Kind::ArrayValue(pb::FieldArray { values })),
                collection::btree_map(r"\PC{0,8}", inner, 0..4)
                    .prop_map(|fields| Kind::TableValue(pb::FieldTable { fields })),
            ]
            .prop_map(FieldValue::from)
        })
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn headers_cross_the_wire_unchanged_at_the_size_that_was_checked(headers in collection::btree_map(r"\PC{0,8}", value(), 0..5)) {
            let size = FieldLimits { bytes: usize::MAX, depth: MAX_DEPTH }.check("headers", &headers).unwrap();
            let wire = gen_field_table(&to_table(headers.clone()))(Vec::new().into()).unwrap().write;
            prop_assert_eq!(wire.len(), 4 + size);

            let (_, parsed) = parse_field_table(&wire[..]).unwrap();
            let back: Fields = parsed.inner().iter().map(|(name, value)| (name.to_string(), from_amqp(value).unwrap())).collect();
            prop_assert_eq!(back, headers);
        }
    }
}
