//! Writing to standard output and error, without letting other people's text drive a terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use super::error::{Error, Exit, Result};
use crate::model::escape;

/// For a name or a server's message, which must not pass for a line of its own either.
pub fn safe_line(text: &str) -> String {
    escape(text, &[])
}

fn safe_text(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// Safe text for a terminal, and the same bytes for anything else.
pub fn for_stdout(bytes: Vec<u8>) -> Vec<u8> {
    if io::stdout().is_terminal() {
        safe_text(&String::from_utf8_lossy(&bytes)).into_bytes()
    } else {
        bytes
    }
}

pub fn stdout_failure(error: io::Error) -> Error {
    let exit = if error.kind() == io::ErrorKind::BrokenPipe { Exit::ClosedPipe } else { Exit::Io };
    exit.because(format!("cannot write to standard output: {error}"))
}

pub fn print(bytes: impl Into<Vec<u8>>) -> Result<()> {
    let mut stdout = io::stdout();
    stdout
        .write_all(&for_stdout(bytes.into()))
        .and_then(|()| stdout.flush())
        .map_err(stdout_failure)
}

pub fn say(line: impl Display) -> Result<()> {
    print(safe_line(&line.to_string()) + "\n")
}

pub fn warn(message: impl Display) {
    let line = format!("rabbitgate: {}\n", safe_text(&message.to_string()));
    // A closed standard error leaves nowhere to complain.
    let _ = io::stderr().write_all(line.as_bytes());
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
