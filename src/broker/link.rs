//! Everything the gateway has open towards one virtual host of one broker, and its reconnection.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{
    Mailbox,
    connection::Connection,
    lane::Lanes,
    management::ListingTurns,
    pool::{Lease, Pool, Role},
    reply_address::ReplyAddresses,
    topology::TopologyChannels,
};
use crate::{
    config::{LiveSettings, Profile},
    model::{Failure, Quoted, Result},
    pb::Reason,
    telemetry::METRICS,
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The next URL is tried after this long, without giving up on a silent one.
const HEAD_START: Duration = Duration::from_millis(500);

pub struct Link {
    /// The profile's name.
    pub name: String,
    /// Before the profile's prefix.
    pub vhost: String,
    settings: LiveSettings,
    state: watch::Sender<LinkState>,
    dialling: Mutex<Dialling>,
    closed: AtomicBool,
    pools: [Pool; 6],
    /// When the broker last dropped a consumer's connection through a fault of its own.
    pub(super) crashed_at: Mutex<Option<Instant>>,
    pub(super) lanes: Lanes,
    pub(super) listing: ListingTurns,
    pub(super) reply_addresses: ReplyAddresses,
    pub(super) topology: TopologyChannels,
    pub(super) mailbox: OnceLock<Arc<Mailbox>>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct LinkState {
    connections: usize,
    blocked: usize,
    /// Connections that have ended.
    pub ended: u64,
    /// Grows when a publishing connection ends, after which the broker may have forgotten what was
    /// declared. The others end for reasons of their own.
    pub epoch: u64,
}

impl LinkState {
    pub fn connected(&self) -> bool {
        self.connections > 0
    }

    pub fn blocked(&self) -> bool {
        self.blocked > 0
    }

    pub(super) fn count_blocked(&mut self, blocked: bool) {
        self.blocked = if blocked { self.blocked + 1 } else { self.blocked - 1 };
    }

    pub(super) fn count_ended(&mut self, role: Role, blocked: bool) {
        self.connections -= 1;
        self.blocked -= usize::from(blocked);
        self.ended += 1;
        self.epoch += u64::from(matches!(role, Role::Publish | Role::LonePublish));
    }
}

#[derive(Default)]
struct Dialling {
    failures: u32,
    /// The latest failure, and when to try again.
    pause: Option<(Failure, Instant)>,
    /// The endpoint that answered last.
    preferred: usize,
    /// The user that the latest connection logged in as.
    user: Option<Arc<str>>,
}

impl Link {
    pub(super) fn new(settings: LiveSettings, name: &str, vhost: &str) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            vhost: vhost.into(),
            settings,
            state: watch::Sender::default(),
            dialling: Mutex::default(),
            closed: AtomicBool::new(false),
            pools: Default::default(),
            crashed_at: Mutex::default(),
            lanes: Lanes::default(),
            listing: ListingTurns::default(),
            reply_addresses: ReplyAddresses::default(),
            topology: TopologyChannels::default(),
            mailbox: OnceLock::new(),
        })
    }

    /// Fails once a reload has taken away the profile or the virtual host.
    pub fn profile(&self) -> Result<Arc<Profile>> {
        let profile = self.settings.borrow().profiles.get(&self.name).cloned();
        let profile = profile.ok_or_else(|| {
            Failure::not_found(format!("broker {} is no longer configured", Quoted(&self.name)))
        })?;
        profile.choose_vhost(Some(&self.vhost))?;
        Ok(profile)
    }

    pub fn recovers(&self) -> bool {
        self.profile().is_ok_and(|profile| profile.settings.recovery)
    }

    pub fn state(&self) -> LinkState {
        *self.state.borrow()
    }

    pub fn states(&self) -> watch::Receiver<LinkState> {
        self.state.subscribe()
    }

    pub fn alarm(&self) -> Failure {
        let name = Quoted(&self.name);
        Failure::new(
            Reason::BrokerBlocked,
            format!("broker {name} has a memory or disk alarm; nothing was sent"),
        )
    }

    /// The user whose name marks the gateway's own messages.
    pub fn user(&self) -> Result<Arc<str>> {
        let known = self.dialling.lock().user.clone();
        let user = known.map(Ok).unwrap_or_else(|| {
            let profile = self.profile()?;
            let credentials = profile.credentials(&profile.endpoints[0]);
            credentials
                .map(|credentials| credentials.user.into())
                .map_err(|error| Failure::unavailable(error.0))
        })?;
        if user.is_empty() {
            let name = &self.name;
            return Err(Failure::unsupported(format!(
                "this needs brokers.{name}.user: the name that the certificate logs in as"
            )));
        }
        Ok(user)
    }

    /// Holds a connection open whenever the broker can be reached.
    pub async fn keep_connected(&self) {
        loop {
            match self.pools[Role::Publish as usize].seat(self, Role::Publish).await {
                Ok(seat) => {
                    seat.connection.ended.cancelled().await;
                    if !self.closed.load(Ordering::Relaxed) {
                        tracing::warn!(broker = self.name, "lost the connection to the broker");
                    }
                }
                Err(_) => self.pause().await,
            }
        }
    }

    /// Waits until another attempt to connect is due.
    pub async fn pause(&self) {
        let soon = Instant::now() + FIRST_PAUSE;
        let due = self.dialling.lock().pause.as_ref().map_or(soon, |(_, until)| soon.max(*until));
        sleep_until(due).await;
    }

    /// Repeats `attempt` while the broker cannot be reached, until `deadline`.
    pub async fn patiently<T, F: Future<Output = Result<T>>>(
        &self,
        deadline: Instant,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut cause = None;
        let attempts = async {
            loop {
                match attempt().await {
                    Err(failure)
                        if failure.reason == Reason::BrokerUnavailable && self.recovers() =>
                    {
                        cause = Some(failure)
                    }
                    outcome => return outcome,
                }
                self.pause().await;
            }
        };
        let outcome = timeout_at(deadline, attempts).await;
        outcome.unwrap_or_else(|_| Err(cause.unwrap_or_else(|| self.unreachable())))
    }

    /// Why nothing could be sent.
    pub fn unreachable(&self) -> Failure {
        let latest = self.dialling.lock().pause.as_ref().map(|(failure, _)| failure.clone());
        latest.unwrap_or_else(|| {
            Failure::unavailable(format!("broker {} did not answer in time", Quoted(&self.name)))
        })
    }

    /// One attempt. It runs to its end even if the caller leaves, as lapin's calls must.
    pub(super) async fn lease(self: &Arc<Self>, role: Role) -> Result<Lease> {
        let link = self.clone();
        detached(
            async move { Lease::open(link.pools[role as usize].seat(&link, role).await?).await },
        )
        .await
    }

    pub(super) async fn dial(&self, role: Role) -> Result<Arc<Connection>> {
        if self.closed.load(Ordering::Relaxed) {
            return Err(Failure::shutting_down());
        }
        let profile = self.profile()?;
        let (preferred, failures) = match &*self.dialling.lock() {
            Dialling { pause: Some((failure, until)), .. }
                if Instant::now() < *until && profile.settings.recovery =>
            {
                return Err(failure.clone());
            }
            dialling => (dialling.preferred, dialling.failures),
        };
        let state = self.state();
        if !state.connected() && (failures > 0 || (state.epoch > 0 && role == Role::Publish)) {
            let metrics = METRICS.broker(&self.name);
            metrics.reconnect_attempts.inc();
            metrics.latest_reconnect_attempts.set(i64::from(failures) + 1);
        }

        let outcome = self.race(&profile, preferred, role).await;
        let mut dialling = self.dialling.lock();
        match outcome {
            Ok((at, connection)) => {
                let is_news = failures > 0 || state.ended == 0 || role == Role::Publish;
                if is_news && !self.state().connected() {
                    let address = connection.endpoint.to_string();
                    tracing::info!(broker = self.name, address, "connected to the broker");
                }
                *dialling = Dialling {
                    preferred: at,
                    user: Some(connection.user.as_str().into()),
                    ..Dialling::default()
                };
                let connection = Arc::new(connection);
                self.state.send_modify(|state| state.connections += 1);
                tokio::spawn(connection.clone().watch(role, self.state.clone()));
                Ok(connection)
            }
            Err(causes) => {
                let failure = Failure::unavailable(format!(
                    "broker {} cannot be reached: {causes}",
                    Quoted(&self.name)
                ));
                if dialling.pause.as_ref().is_none_or(|(earlier, _)| *earlier != failure) {
                    tracing::warn!(
                        broker = self.name,
                        cause = causes,
                        "cannot connect to the broker"
                    );
                }
                let longest = FIRST_PAUSE
                    .saturating_mul(1 << failures.min(20))
                    .min(profile.settings.reconnect_interval);
                dialling.pause = Some((
                    failure.clone(),
                    Instant::now() + longest.mul_f64(rand::random_range(0.5..1.0)),
                ));
                dialling.failures = failures.saturating_add(1);
                Err(failure)
            }
        }
    }

    /// The first endpoint to answer, and its place in the profile's list.
    async fn race(
        &self,
        profile: &Profile,
        first: usize,
        role: Role,
    ) -> Result<(usize, Connection), String> {
        let (vhost, name) =
            (&profile.prefixed(&self.vhost), &format!("rabbitgate {role:?}").to_lowercase());
        let count = profile.endpoints.len();
        let mut untried = (first..first + count).map(|at| at % count);
        let (mut attempts, mut causes) = (FuturesUnordered::new(), Vec::new());
        loop {
            if let Some(at) = untried.next() {
                attempts.push(async move {
                    (at, Connection::dial(profile, &profile.endpoints[at], vhost, name).await)
                });
            }
            match timeout(HEAD_START, attempts.next()).await {
                Ok(Some((at, Ok(connection)))) => return Ok((at, connection)),
                Ok(Some((_, Err(cause)))) => causes.push(cause),
                Ok(None) => {
                    causes.sort();
                    return Err(causes.join("; "));
                }
                Err(_) => {}
            }
        }
    }

    pub(super) fn tidy(&self) {
        self.topology.forget_idle();
        let profile = self.profile();
        let still_listed = |connection: &Connection| {
            let place = |endpoint: &crate::config::Endpoint| (endpoint.to_string(), endpoint.tls);
            profile.as_ref().is_ok_and(|profile| {
                profile.prefixed(&self.vhost) == connection.vhost
                    && profile
                        .endpoints
                        .iter()
                        .any(|listed| place(listed) == place(&connection.endpoint))
            })
        };
        for connection in self.pools.iter().flat_map(|pool| pool.retire(still_listed)) {
            tokio::spawn(connection.close());
        }
    }

    pub(super) async fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        join_all(self.pools.iter().flat_map(|pool| pool.retire(|_| false)).map(Connection::close))
            .await;
    }
}

/// Runs `work` in a task of its own, because lapin's calls are not safe to cancel.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.unwrap_or_else(|error| {
        Err(Failure::unknown(format!("the gateway's task failed: {error}")))
    })
}
