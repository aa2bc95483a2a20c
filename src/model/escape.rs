//! Other people's text, made unable to drive a terminal.

use std::fmt::Write;

/// Escapes control characters but those `kept`. Uses JSON's escape, so a line of JSON keeps its
/// meaning.
pub fn escape(text: &str, kept: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (character.is_control() || reorders_text) && !kept.contains(&character) {
            let _ = write!(safe, "\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}
