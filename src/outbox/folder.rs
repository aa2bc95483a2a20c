//! The outbox's folder: its lock, its format, and a reserve of space for when the disk is full.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::segment::sync_folder;
use crate::{
    model::Failure,
    telemetry::{LogLimit, LogLine},
};

const FORMAT: &str = "2";
/// Parking a message needs space before its backlog can give any back.
const RESERVE_BYTES: usize = 1 << 20;

pub struct Folder {
    pub path: PathBuf,
    /// The file that holds the format is also the lock.
    _lock: File,
    has_reserve: AtomicBool,
    changing_reserve: Mutex<()>,
    errors_logged: LogLimit,
}

pub fn is_disk_full(error: &io::Error) -> bool {
    [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::FileTooLarge]
        .contains(&error.kind())
}

impl Folder {
    pub fn open(data_dir: &Path) -> io::Result<Self> {
        let path = data_dir.join("outbox");
        // Messages are nobody else's to read.
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let mut lock =
            File::options().read(true).append(true).create(true).open(path.join("format"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("another gateway is using it; each needs its own data_dir")
            }
            TryLockError::Error(error) => error,
        })?;

        let mut format = Vec::new();
        lock.read_to_end(&mut format)?;
        match String::from_utf8_lossy(&format).trim() {
            "" => {
                writeln!(lock, "{FORMAT}")?;
                sync_folder(&path).and_then(|()| sync_folder(data_dir))?;
            }
            // Anything else is damage, which is no reason to leave the messages unsent.
            later if later.parse::<u32>().is_ok() && later != FORMAT => {
                let cause =
                    format!("it has format {later}, and this release reads format {FORMAT}");
                return Err(io::Error::other(cause));
            }
            _ => {}
        }
        let has_reserve = path.join("reserve").exists().into();
        Ok(Self {
            path,
            _lock: lock,
            has_reserve,
            changing_reserve: Mutex::new(()),
            errors_logged: LogLimit::default(),
        })
    }

    /// Whether the reserve has had to be given up.
    pub fn is_short_of_space(&self) -> bool {
        !self.has_reserve.load(Relaxed)
    }

    /// No new message is taken without it.
    pub fn ensure_reserve(&self) -> io::Result<()> {
        if self.is_short_of_space() {
            let _changing = self.changing_reserve.lock();
            // Random, so that a file system that compresses cannot store it in no space.
            let (path, mut filler) = (self.path.join("reserve"), vec![0_u8; RESERVE_BYTES]);
            rand::fill(&mut filler[..]);
            fs::write(&path, filler).inspect_err(|_| drop(fs::remove_file(&path)))?;
            self.has_reserve.store(true, Relaxed);
        }
        Ok(())
    }

    pub fn give_up_reserve(&self) {
        let _changing = self.changing_reserve.lock();
        let _ = fs::remove_file(self.path.join("reserve"));
        self.has_reserve.store(false, Relaxed);
    }

    /// Logs a failure of the disk, and says what it means to a caller.
    pub fn explain(&self, error: &io::Error) -> Failure {
        if let Some(LogLine { skipped }) = self.errors_logged.next_line() {
            tracing::error!(%error, skipped, "the outbox's disk failed");
        }
        match is_disk_full(error) {
            true => Failure::limit("the outbox's disk is full; nothing was stored"),
            false => Failure::unknown(format!("the outbox's disk failed: {error}")),
        }
    }
}
