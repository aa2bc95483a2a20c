//! Writing to standard output and error, without letting other people's text drive a terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use super::{
    error::{Error, Exit, Result},
    safe_text::{safe_line, safe_text},
};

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

pub fn report(error: Error) -> ExitCode {
    // A reader that has seen enough, such as `head`, is no news.
    if error.exit != Exit::ClosedPipe {
        warn(&error);
    }
    ExitCode::from(error.exit as u8)
}
