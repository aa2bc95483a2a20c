//! Noticing that a file has changed.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use tokio::{signal::unix::Signal, sync::watch, task::spawn_blocking};

use super::{ConfigError, Settings};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Loads the settings again when any file's contents change, or on `hangup`. They take effect if
/// `review` passes them on. Reading contents, not events, also sees a swapped symlink.
pub async fn watch_files(
    live: watch::Sender<Arc<Settings>>,
    mut hangup: Signal,
    review: impl FnMut(Result<Settings, ConfigError>) -> Option<Settings> + Send + 'static,
) {
    let seen = live.borrow().fingerprint();
    let mut watcher = Watcher { live, review, seen, is_failing: false };
    loop {
        let forced = tokio::time::timeout(POLL_INTERVAL, hangup.recv()).await.is_ok();
        let Ok(looked) = spawn_blocking(move || watcher.look(forced)).await else { return };
        watcher = looked;
    }
}

struct Watcher<R> {
    live: watch::Sender<Arc<Settings>>,
    review: R,
    seen: u64,
    /// Unusable settings may name a file that is still to be written, so they are loaded again.
    is_failing: bool,
}

impl<R: FnMut(Result<Settings, ConfigError>) -> Option<Settings>> Watcher<R> {
    fn look(mut self, forced: bool) -> Self {
        let current = self.live.borrow().clone();
        let fingerprint = current.fingerprint();
        let changed = std::mem::replace(&mut self.seen, fingerprint) != fingerprint || forced;
        if changed || self.is_failing {
            let loaded = Settings::load(current.file.as_deref());
            self.is_failing = loaded.is_err();
            if let Some(settings) =
                (changed || !self.is_failing).then(|| (self.review)(loaded)).flatten()
            {
                self.live.send_replace(Arc::new(settings));
            }
        }
        self
    }
}

impl Settings {
    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let mut named = super::schema::Schema {
            server: self.schema.server.clone(),
            brokers: self.schema.brokers.clone(),
            ..Default::default()
        };
        for path in named.files().map(|path| &*path).chain(&self.file) {
            std::fs::read(path).ok().hash(&mut hasher);
        }
        hasher.finish()
    }
}
