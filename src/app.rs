//! Wiring, ownership of tasks, and the order of shutdown.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket},
    runtime::Builder,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    auth::{Rules, ServerTls},
    config::{self, ConfigError, Settings},
    gateway::{Catalog, Gateway},
    grpc::{self, Health, Listener},
    telemetry::{self, METRICS, Traces},
};

/// Confirms and last responses get this long each, even when the drain time is used up.
const LAST_MOMENT: Duration = Duration::from_millis(500);
const BACKLOG: u32 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}")]
    Start(String),
}

/// What is built from the settings, and built again when they change.
struct Reloadable {
    tls: watch::Sender<Arc<ServerTls>>,
    /// Where the certificates in use came from.
    tls_files: config::schema::ServerTls,
    rules: watch::Sender<Arc<Rules>>,
    catalog: watch::Sender<Arc<Catalog>>,
}

impl Reloadable {
    fn new(settings: &Settings) -> Result<Self, ConfigError> {
        Traces::check(&settings.schema.tracing)?;
        Ok(Self {
            rules: watch::Sender::new(Rules::new(&settings.schema.clients)?.into()),
            catalog: watch::Sender::new(Catalog::new(settings)?.into()),
            tls: watch::Sender::new(ServerTls::load(&settings.tls)?.into()),
            tls_files: settings.tls.clone(),
        })
    }

    /// Bad certificates do not hold back good rules, nor the other way round.
    fn reload(
        &mut self,
        loaded: Result<Settings, ConfigError>,
        at_start: &Settings,
    ) -> Option<Settings> {
        let refused = |what: &str, error: ConfigError| {
            METRICS.reload_failures.inc();
            tracing::error!(cause = error.0, "kept the old {what}, because the new cannot be used");
        };

        let files = loaded.as_ref().map_or(&self.tls_files, |settings| &settings.tls).clone();
        match ServerTls::load(&files) {
            Ok(tls) => {
                self.tls.send_replace(tls.into());
                self.tls_files = files;
            }
            Err(error) => refused("certificates", error),
        }
        let built = loaded.and_then(|settings| {
            Ok((Rules::new(&settings.schema.clients)?, Catalog::new(&settings)?, settings))
        });
        let (rules, catalog, settings) = built.map_err(|error| refused("settings", error)).ok()?;
        self.rules.send_replace(rules.into());
        self.catalog.send_replace(catalog.into());

        let fixed = |Settings { schema, .. }: &Settings| {
            (
                config::schema::Server { tls: None, ..schema.server.clone() },
                schema.limits.clone(),
                schema.log.clone(),
                schema.tracing.clone(),
            )
        };
        if fixed(&settings) != fixed(at_start) {
            tracing::warn!(
                "changes to [server], [limits], [log] and [tracing] take effect at the next start"
            );
        }
        tracing::info!("reloaded the settings");
        Some(settings)
    }
}

/// Makes every check that [`serve`] would, without binding a port.
pub fn check(settings: &Settings) -> Result<(), ConfigError> {
    Reloadable::new(settings).map(drop)
}

/// Serves until SIGTERM or SIGINT.
pub fn serve(settings: Settings) -> Result<(), ServeError> {
    let reloadable = Reloadable::new(&settings)?;
    telemetry::start_logs(&settings.schema.log);
    settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // The usual soft limit of 1024 is below limits.connections, and the broker needs sockets too.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    // Each broker connection has a thread of its own besides, and idle workers cost wake-ups.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = settings.schema.server.threads.unwrap_or(cores.div_ceil(2));
    // A lone worker of the multi-thread runtime runs each woken task at once, which splits writes.
    let runtime = match threads {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    };
    let runtime =
        runtime.map_err(|error| ServeError::Start(format!("cannot start threads: {error}")))?;
    let outcome = runtime.block_on(run(settings.into(), reloadable));
    runtime.shutdown_background();
    outcome
}

async fn run(settings: Arc<Settings>, mut reloadable: Reloadable) -> Result<(), ServeError> {
    let server = &settings.schema.server;
    let on = |kind| {
        signal(kind).map_err(|error| ServeError::Start(format!("cannot handle signals: {error}")))
    };
    let (mut terminate, mut interrupt, hangup) =
        (on(SignalKind::terminate())?, on(SignalKind::interrupt())?, on(SignalKind::hangup())?);
    let traces = Traces::start(&settings.schema.tracing)?;
    let live = watch::Sender::new(settings.clone());
    let gateway = Gateway::start(
        live.subscribe(),
        reloadable.rules.subscribe(),
        reloadable.catalog.subscribe(),
    )
    .map_err(ServeError::Start)?;
    let ((api, listen), (admin, admin_listen)) =
        (bind("server.listen", server.listen)?, bind("server.admin_listen", server.admin_listen)?);

    let health = Health::follow(gateway.clone());
    let listener =
        Listener::new(gateway.clone(), reloadable.tls.subscribe(), &health, traces.clone(), server);
    tokio::spawn(ServerTls::report(reloadable.tls.subscribe()));
    tokio::spawn(listener.clone().serve(api));
    tokio::spawn(grpc::serve_admin(admin, gateway.clone(), health));
    let at_start = settings.clone();
    tokio::spawn(config::watch_files(live, hangup, move |loaded| {
        reloadable.reload(loaded, &at_start)
    }));
    tracing::info!(%listen, %admin_listen, version = env!("CARGO_PKG_VERSION"), "listening");

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!(drain_time = ?server.drain_time, "draining");
    let deadline = Instant::now() + server.drain_time;
    gateway.drain(deadline).await;
    // Only now GOAWAY: until here, a worker's ack had to be able to reach this replica.
    gateway.flush(deadline.max(Instant::now() + LAST_MOMENT)).await;
    listener.connections.close();
    let _ = timeout(LAST_MOMENT, listener.connections.wait()).await;
    tokio::join!(gateway.close(), traces.flush());
    tracing::info!("stopped");
    Ok(())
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
