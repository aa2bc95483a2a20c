//! The file that gives back the lines that were not published. Where the input is a pipe, it may
//! hold the only copy.

use std::{
    env,
    fs::File,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::cli::{
    error::{Exit, Result},
    terminal,
};

pub struct FailedLines {
    /// Made at the first failure, unless the user named it.
    file: Option<(File, PathBuf)>,
    has_lines: bool,
}

impl FailedLines {
    pub fn new(chosen: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::options().append(true).create(true).mode(0o600).open(path);
            file.map(|file| (file, path.to_owned())).map_err(|error| {
                Exit::Io.because(format!("cannot write {} (--failed): {error}", path.display()))
            })
        };
        Ok(Self { file: chosen.map(open).transpose()?, has_lines: false })
    }

    /// Where no file can take the bytes they go to standard output, which is better than nowhere.
    pub fn write(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        if let Err(error) = self.append(bytes) {
            terminal::warn(format!(
                "cannot save a failed line, so it follows on standard output: {error}"
            ));
            let _ = terminal::print(bytes);
        }
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (file, path) = match &mut self.file {
            Some(open) => open,
            unopened => {
                let mut builder = tempfile::Builder::new();
                builder.prefix("rabbitgate-failed-").suffix(".jsonl");
                let made =
                    builder.tempfile_in(".").or_else(|_| builder.tempfile_in(env::temp_dir()));
                unopened.insert(made?.keep()?)
            }
        };
        file.write_all(bytes)?;
        if !std::mem::replace(&mut self.has_lines, true) {
            terminal::warn(format!("lines that are not published go to {}", path.display()));
        }
        Ok(())
    }

    pub fn sync(&self) {
        // A device or a pipe cannot be synced, and needs none.
        let _ = self.file.as_ref().map(|(file, _)| file.sync_all());
    }
}
