//! The process: its runtime, its ports, its signals and the order of shutdown.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpSocket},
    runtime::Builder,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{reload::Reloadable, wiring::Parts};
use crate::{
    api::{self, Health, Listener, ListenerSettings, Routes},
    auth::ServerTls,
    config::{self, ConfigError, Settings},
    telemetry::{Logs, METRICS, Traces},
};

/// Confirms and last responses get this long each, even when the drain time is used up.
const LAST_MOMENT: Duration = Duration::from_millis(500);
const BACKLOG: u32 = 4096;
/// For files and name look-ups.
const BLOCKING_THREADS: usize = 32;
const MEMORY_RETURN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}")]
    Start(String),
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(settings: Settings) -> Result<(), ServeError> {
    let reloadable = Reloadable::new(&settings)?;
    let logs = Logs::start(&settings.schema.log);
    settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // The usual soft limit of 1024 is below limits.connections, and the broker needs sockets too.
    let _ = rlimit::increase_nofile_limit(u64::MAX);

    // Each broker connection has a thread of its own besides, and idle workers cost wake-ups.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = settings.schema.server.threads.unwrap_or(cores.div_ceil(2));
    // A lone worker of the multi-thread runtime runs each woken task at once, which splits writes.
    let mut builder =
        if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime =
        builder.worker_threads(threads).max_blocking_threads(BLOCKING_THREADS).enable_all().build();
    let runtime =
        runtime.map_err(|error| ServeError::Start(format!("cannot start threads: {error}")))?;
    let outcome = runtime.block_on(run(settings.into(), reloadable, &logs));
    runtime.shutdown_background();
    outcome
}

async fn run(
    settings: Arc<Settings>,
    mut reloadable: Reloadable,
    logs: &Logs,
) -> Result<(), ServeError> {
    let server = &settings.schema.server;
    let on = |kind| {
        signal(kind).map_err(|error| ServeError::Start(format!("cannot handle signals: {error}")))
    };
    let (mut terminate, mut interrupt, hangup) =
        (on(SignalKind::terminate())?, on(SignalKind::interrupt())?, on(SignalKind::hangup())?);
    // A write past `ulimit -f` then fails like one to a full disk, and does not end the process.
    let _file_too_large = on(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let mut told_to_stop = std::pin::pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    let traces = Traces::start(&settings.schema.tracing)?;
    let (api, listen) = bind("server.listen", server.listen)?;
    let (admin, admin_listen) = bind("server.admin_listen", server.admin_listen)?;

    // Liveness has to answer while the outbox is being opened.
    let (health, started) = (Health::starting(), Arc::new(OnceLock::<Parts>::new()));
    tokio::spawn(api::serve_admin(admin, health.clone(), metrics_refresher(started.clone(), logs)));
    tokio::spawn(ServerTls::report(reloadable.tls.subscribe()));
    tokio::spawn(return_unused_memory());
    let live = watch::Sender::new(settings.clone());
    let parts = tokio::select! {
        parts = Parts::start(live.subscribe(), &reloadable) => parts.map_err(ServeError::Start)?,
        () = &mut told_to_stop => return Ok(()),
    };
    let parts = started.get_or_init(|| parts);

    let (tls, rules) = (reloadable.tls.subscribe(), reloadable.rules.subscribe());
    let listener = Arc::new(Listener {
        settings: ListenerSettings {
            server: server.clone(),
            limits: parts.limits.clone(),
            tls,
            rules,
        },
        routes: Routes::new(&parts.services, &health),
        quotas: parts.quotas.clone(),
        replicas: parts.replicas.clone(),
        traces: traces.clone(),
        shutdown: parts.shutdown.clone(),
        connections: TaskTracker::new(),
    });
    tokio::spawn(listener.clone().serve(api));
    tokio::spawn(health.follow(
        parts.brokers.clone(),
        parts.shutdown.draining.clone(),
        parts.outbox.is_some(),
    ));
    let at_start = settings.clone();
    tokio::spawn(config::watch_files(live, hangup, move |loaded| {
        reloadable.reload(loaded, &at_start)
    }));
    tracing::info!(%listen, %admin_listen, version = env!("CARGO_PKG_VERSION"), "listening");

    told_to_stop.await;
    tracing::info!(drain_time = ?server.drain_time, "draining");
    let deadline = Instant::now() + server.drain_time;
    parts.drain(deadline).await;
    // Only now does every connection get GOAWAY: until here, acks had to be able to reach this replica.
    parts.flush(deadline.max(Instant::now() + LAST_MOMENT)).await;
    listener.connections.close();
    let _ = timeout(LAST_MOMENT, listener.connections.wait()).await;
    tokio::join!(parts.close(), traces.flush());
    tracing::info!("stopped");
    Ok(())
}

fn metrics_refresher(
    started: Arc<OnceLock<Parts>>,
    logs: &Logs,
) -> impl Fn() -> bool + Clone + use<> {
    let dropped_lines = Arc::new(logs.dropped_lines());
    move || {
        let counter = &METRICS.log_lines_dropped;
        counter.inc_by((dropped_lines() as u64).saturating_sub(counter.get()));
        let Some(parts) = started.get() else { return false };
        parts.brokers.refresh_metrics();
        parts.outbox.iter().for_each(|outbox| outbox.refresh_metrics());
        true
    }
}

/// The allocator gives memory back only while it is being used, so an idle process would keep it.
async fn return_unused_memory() {
    loop {
        sleep(MEMORY_RETURN_INTERVAL).await;
        mimalloc::collect(false);
    }
}

fn bind(setting: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr), ServeError> {
    let bound = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        listener.local_addr().map(|address| (listener, address))
    };
    bound().map_err(|error| {
        ServeError::Start(format!("cannot listen on {address} ({setting}): {error}"))
    })
}
