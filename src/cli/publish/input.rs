//! A file or standard input, read as one body or as numbered lines.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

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
    /// Known only for a regular file.
    pub size: Option<u64>,
    pub bytes_read: u64,
    lines_read: u64,
}

/// A line's number, and what became of it.
pub type Numbered<T> = (u64, Result<T>);

impl Input {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path.filter(|path| *path != Path::new("-")) else {
            return Ok(Self::new(Box::new(io::stdin()), "standard input".into(), None));
        };
        let name = path.display().to_string();
        let file = File::open(path)
            .map_err(|error| Exit::NotFound.because(format!("cannot open {name}: {error}")))?;
        let size = file
            .metadata()
            .ok()
            .filter(|metadata| metadata.is_file())
            .map(|metadata| metadata.len());
        Ok(Self::new(Box::new(file), name, size))
    }

    fn new(source: Box<dyn Read + Send>, name: String, size: Option<u64>) -> Self {
        Self {
            reader: BufReader::with_capacity(BUFFER_BYTES, source),
            name,
            size,
            bytes_read: 0,
            lines_read: 0,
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
    ) -> Result<Vec<Numbered<T>>> {
        let mut batch = Vec::new();
        let mut line = Vec::new();
        while batch.is_empty() || (batch.len() < most && self.reader.buffer().contains(&b'\n')) {
            let length = self.read_line(&mut line).map_err(|error| self.failure(error))?;
            if length == 0 {
                break;
            }
            self.bytes_read += length as u64;
            self.lines_read += 1;
            if length > line.len() {
                batch.push((
                    self.lines_read,
                    Err(Exit::Data.because(format!("longer than {MAX_LINE_MIB} MiB"))),
                ));
                continue;
            }
            // On any line, because files that each start with one get concatenated.
            let content =
                line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii_end();
            if !content.is_empty() {
                let text = str::from_utf8(content)
                    .map_err(|error| Exit::Data.because(format!("not UTF-8: {error}")));
                batch.push((self.lines_read, text.and_then(&parse)));
            }
        }
        Ok(batch)
    }

    /// Gives the line's whole length, but keeps no more of it than the limit.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<usize> {
        let limit = MAX_LINE_MIB << 20;
        line.clear();
        let kept = self.reader.by_ref().take(limit as u64).read_until(b'\n', line)?;
        let skipped = if kept == limit && !line.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?
        } else {
            0
        };
        Ok(kept + skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(source: impl Read + Send + 'static) -> Vec<String> {
        let mut input = Input::new(Box::new(source), "test".into(), None);
        let batches =
            std::iter::repeat_with(|| input.read_batch(2, |line| Ok(line.to_owned())).unwrap());
        let lines = batches.take_while(|batch| !batch.is_empty()).flatten();
        lines
            .map(|(number, line)| {
                format!("{number} {}", line.unwrap_or_else(|error| error.to_string()))
            })
            .collect()
    }

    #[test]
    fn lines_keep_their_numbers_through_boms_crlf_and_blank_lines() {
        let file = "\u{feff}a\r\n\r\n  \nb\n\u{feff}c\n\nd";
        assert_eq!(lines(file.as_bytes()), ["1 a", "4 b", "5 c", "7 d"]);
    }

    #[test]
    fn an_overlong_line_is_skipped_whole() {
        let long = io::repeat(b'x').take((MAX_LINE_MIB as u64 + 1) << 20);
        assert_eq!(lines(long.chain("\nb\n".as_bytes())), ["1 longer than 30 MiB", "2 b"]);
    }
}
