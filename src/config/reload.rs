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
    mut review: impl FnMut(Result<Settings, ConfigError>) -> Option<Settings>,
) {
    let mut seen = live.borrow().fingerprint();
    // Unusable settings may name a file that is still to be written.
    let mut failing = false;
    loop {
        let forced = tokio::time::timeout(POLL_INTERVAL, hangup.recv()).await.is_ok();
        let current = live.borrow().clone();
        let checked = spawn_blocking(move || {
            let fingerprint = current.fingerprint();
            let changed = forced || fingerprint != seen;
            (
                fingerprint,
                changed,
                (changed || failing).then(|| Settings::load(current.file.as_deref())),
            )
        });
        let Ok((fingerprint, changed, Some(loaded))) = checked.await else { continue };
        seen = fingerprint;
        failing = loaded.is_err();
        if let Some(settings) = (changed || !failing).then(|| review(loaded)).flatten() {
            live.send_replace(Arc::new(settings));
        }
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
