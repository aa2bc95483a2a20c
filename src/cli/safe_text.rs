//! Keeps other people's text from driving a terminal.

use crate::model::escape;

/// For a name or a server's message, which must not pass for a line of its own either.
pub fn safe_line(text: &str) -> String {
    escape(text, &[])
}

pub fn safe_text(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_other_text_is_kept() {
        let text = "é\u{1b}[2J\u{9b}\u{7f}\u{202e}\r\t\n";
        assert_eq!(safe_text(text), "é\\u001b[2J\\u009b\\u007f\\u202e\\u000d\t\n");
        assert_eq!(safe_line("a\nb"), "a\\u000ab");
    }

    #[test]
    fn escaped_json_means_the_same() {
        let value = serde_json::json!({"body": "\u{1b}\\\u{9b}\u{202e}"});
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&safe_text(&value.to_string())).unwrap(),
            value
        );
    }
}
