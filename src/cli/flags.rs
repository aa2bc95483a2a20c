//! The gateway's messages name the API's fields. A command's user typed flags.

/// Fields whose flag is not simply their last part, with dashes.
const RENAMED: [(&str, &str); 18] = [
    ("queue.name", "the queue's name"),
    ("exchange.name", "the exchange's name"),
    ("queue.arguments", "--argument"),
    ("exchange.arguments", "--argument"),
    ("binding.arguments", "--argument"),
    ("binding.destination_exchange", "--to-exchange"),
    ("exchange.routing_keys", "--routing-key"),
    ("header_match", "--header"),
    ("header_match.headers", "--header"),
    ("header_match.any", "--any"),
    ("message.headers", "--header"),
    ("message.json", "the body"),
    ("options.offset.offset", "--offset"),
    ("options.offset.time", "--offset"),
    ("max_response_bytes", "--max-mib"),
    ("routing_key", "--routing-key"),
    ("allow_unroutable", "--allow-unroutable"),
    ("idempotency_key", "--idempotency-key"),
];
const FIELD_OWNERS: [&str; 5] =
    ["message.properties.", "queue.", "exchange.", "binding.", "options."];

/// Leaves alone what is in double quotes, which is a user's own text, and what the broker said.
pub fn name_flags(message: &str) -> String {
    let (ours, brokers) =
        message.split_at(message.find("the broker says: ").unwrap_or(message.len()));
    let (mut reworded, mut word) = (String::new(), String::new());
    let (mut quoted, mut escaped) = (false, false);
    for character in ours.chars() {
        if !quoted && (character.is_ascii_alphanumeric() || "._".contains(character)) {
            word.push(character);
            continue;
        }
        reworded.push_str(&flag_for(std::mem::take(&mut word), &reworded));
        reworded.push(character);
        quoted ^= character == '"' && !escaped;
        escaped = quoted && character == '\\' && !escaped;
    }
    reworded.push_str(&flag_for(word, &reworded));
    reworded + brokers
}

fn flag_for(word: String, before: &str) -> String {
    if let Some((_, flag)) = RENAMED.iter().find(|(field, _)| *field == word) {
        return (*flag).into();
    }
    let is_subject = before.is_empty() && ["delay", "charset"].contains(&word.as_str());
    let field = match FIELD_OWNERS.iter().find_map(|owner| word.strip_prefix(owner)) {
        Some(field) if !field.is_empty() => field,
        _ if is_subject || (word == "force" && before.ends_with("set ")) => &word,
        _ => return word,
    };
    format!("--{}", field.replace('_', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_become_flags_and_quoted_text_stays() {
        for (message, reworded) in [
            ("queue.max_length is 1; set force", "--max-length is 1; set --force"),
            (r#"routing_key "a\" queue.type""#, r#"--routing-key "a\" queue.type""#),
            ("the broker says: no queue 'queue.x'", "the broker says: no queue 'queue.x'"),
            ("it is over limits.header_bytes", "it is over limits.header_bytes"),
        ] {
            assert_eq!(name_flags(message), reworded);
        }
    }
}
