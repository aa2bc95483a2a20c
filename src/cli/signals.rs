//! Ctrl-C for commands that have something to finish.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::error::{Exit, Result};

/// The first SIGINT or SIGTERM cancels the token. A second ends the process at once.
pub fn stop_requests() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let mut signals = signal(kind)
            .map_err(|error| Exit::System.because(format!("cannot catch signals: {error}")))?;
        let stop = stop.clone();
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if stop.is_cancelled() {
                    std::process::exit(Exit::Interrupted as i32);
                }
                stop.cancel();
            }
        });
    }
    Ok(stop)
}
