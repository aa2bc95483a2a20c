//! A file or standard input, read as one body or as numbered lines.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::fd::AsFd,
    path::Path,
};

use serde::de::IgnoredAny;

use crate::cli::error::{Error, Exit, Result};

/// Also bounds a batch, which is the lines that one read brought in.
const BUFFER_BYTES: usize = 256 << 10;
/// The most that any RabbitMQ can be set to take.
const MAX_BODY_MIB: usize = 512;
/// Leaves room for the rest of its batch in a request of the gateway's default size.
const MAX_LINE_MIB: usize = 30;

pub struct Input {
    reader: BufReader<Box<dyn Read + Send>>,
    name: String,
    /// Known only for a regular file, which is also the only input that can be read again.
    pub size: Option<u64>,
    pub bytes_read: u64,
    lines_read: u64,
    /// The last piece that was read did not end its line.
    in_long_line: bool,
    has_given_a_line: bool,
    /// The indented lines that follow belong to a JSON value that began on an earlier line.
    in_open_value: bool,
    /// Its first line only opens a JSON value, so none of its lines is a message.
    pub is_one_document: bool,
}

/// One line, or one piece of a line that is too long to hold.
pub struct Line<T> {
    pub number: u64,
    /// Exactly as it was read, with a line end.
    pub bytes: Vec<u8>,
    /// `None` for the pieces of a long line after its first.
    pub outcome: Option<Result<T>>,
}

impl Input {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let (name, file) = match path.filter(|path| *path != Path::new("-")) {
            Some(path) => (path.display().to_string(), File::open(path)),
            None => {
                ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from))
            }
        };
        let file =
            file.map_err(|error| Exit::NotFound.because(format!("cannot open {name}: {error}")))?;
        let size = file.metadata().ok().filter(|found| found.is_file()).map(|found| found.len());
        Ok(Self::new(Box::new(file), name, size))
    }

    fn new(source: Box<dyn Read + Send>, name: String, size: Option<u64>) -> Self {
        Self {
            reader: BufReader::with_capacity(BUFFER_BYTES, source),
            name,
            size,
            bytes_read: 0,
            lines_read: 0,
            in_long_line: false,
            has_given_a_line: false,
            in_open_value: false,
            is_one_document: false,
        }
    }

    fn failure(&self, error: io::Error) -> Error {
        Exit::Io.because(format!("cannot read {}: {error}", self.name))
    }

    pub fn read_whole(mut self) -> Result<Vec<u8>> {
        let limit = MAX_BODY_MIB << 20;
        let mut body = Vec::new();
        let read = self.reader.by_ref().take(limit as u64 + 1).read_to_end(&mut body);
        if read.map_err(|error| self.failure(error))? > limit {
            return Err(Exit::Data.because(format!("{} is over {MAX_BODY_MIB} MiB", self.name)));
        }
        Ok(body)
    }

    /// Waits for one line, then takes up to `most` of those at hand, so that a slow pipe's lines
    /// leave as they come. Blank lines are skipped. Empty means the end of the input.
    pub fn read_batch<T>(
        &mut self,
        most: usize,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Vec<Line<T>>> {
        let (mut batch, limit) = (Vec::new(), MAX_LINE_MIB << 20);
        while batch.is_empty() || (batch.len() < most && self.reader.buffer().contains(&b'\n')) {
            let mut bytes = Vec::new();
            let read = self.reader.by_ref().take(limit as u64).read_until(b'\n', &mut bytes);
            if read.map_err(|error| self.failure(error))? == 0 {
                break;
            }
            self.bytes_read += bytes.len() as u64;
            let is_cut = bytes.len() == limit && !bytes.ends_with(b"\n");
            let continues = std::mem::replace(&mut self.in_long_line, is_cut);
            self.lines_read += u64::from(!continues);
            if !is_cut && !bytes.ends_with(b"\n") {
                bytes.push(b'\n');
            }

            // On any line, because files that each start with one get concatenated.
            let content =
                bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_end();
            let outcome = match (continues, is_cut) {
                (true, _) => None,
                (_, true) => {
                    Some(Err(Exit::Data.because(format!("longer than {MAX_LINE_MIB} MiB"))))
                }
                _ if content.is_empty() => continue,
                _ => Some(self.parse_line(content, &parse)),
            };
            batch.push(Line { number: self.lines_read, bytes, outcome });
        }
        Ok(batch)
    }

    /// A line of an indented document, such as `"paid"`, can be JSON by itself, and is no message.
    fn parse_line<T>(&mut self, content: &[u8], parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        let is_first = !std::mem::replace(&mut self.has_given_a_line, true);
        self.in_open_value &= content.starts_with(b" ") || content.starts_with(b"\t");
        if self.in_open_value {
            return Err(Exit::Data.because("part of a JSON value that spans several lines"));
        }
        let text = str::from_utf8(content)
            .map_err(|error| Exit::Data.because(format!("not UTF-8: {error}")))?;
        parse(text).map_err(|error| {
            self.in_open_value = text.ends_with(['{', '[', ',', ':'])
                && serde_json::from_str::<IgnoredAny>(text).is_err_and(|error| error.is_eof());
            if !(self.in_open_value && is_first) {
                return error;
            }
            self.is_one_document = true;
            Exit::Data.because(format!(
                "{} is a JSON document that spans several lines, not JSON Lines. Publish it whole \
                 without --jsonl, or put each message on one line with `jq -c`",
                self.name
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(source: impl Read + Send + 'static) -> Vec<Line<String>> {
        let mut input = Input::new(Box::new(source), "test".into(), None);
        let batches =
            std::iter::repeat_with(|| input.read_batch(2, |line| Ok(line.to_owned())).unwrap());
        batches.take_while(|batch| !batch.is_empty()).flatten().collect()
    }

    fn outcomes(lines: Vec<Line<String>>) -> Vec<String> {
        let shown = |line: Line<String>| {
            let outcome = line.outcome?.unwrap_or_else(|error| error.to_string());
            Some(format!("{} {outcome}", line.number))
        };
        lines.into_iter().filter_map(shown).collect()
    }

    #[test]
    fn lines_keep_their_numbers_through_boms_crlf_and_blank_lines() {
        let file = "\u{feff}a\r\n\r\n  \nb\n\u{feff}c\n\nd";
        assert_eq!(outcomes(read(file.as_bytes())), ["1 a", "4 b", "5 c", "7 d"]);
    }

    #[test]
    fn an_overlong_line_fails_and_keeps_all_its_bytes() {
        let length = (MAX_LINE_MIB + 1) << 20;
        let lines = read(io::repeat(b'x').take(length as u64).chain("\nb\n".as_bytes()));
        assert_eq!(lines.iter().map(|line| line.bytes.len()).sum::<usize>(), length + 3);
        assert_eq!(outcomes(lines), ["1 longer than 30 MiB", "2 b"]);
    }
}
