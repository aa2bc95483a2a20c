//! Dials one virtual host of one broker, with a pause after each failure.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{Connection, FirstContact, Role, VhostState, channel_limit::ChannelLimit};
use crate::{
    broker::wire::version::BrokerVersion,
    config::{Endpoint, LiveSettings, Profile},
    model::{Failure, Fault, Quoted, Result},
    pb::Reason,
    telemetry::{Counted, METRICS},
};

/// How long an unsent publish, or any other call, waits for a connection.
pub const UNSENT_WAIT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The next URL is tried after this long, without giving up on a silent one.
const HEAD_START: Duration = Duration::from_millis(500);
/// After the broker's limit on connections is met, none is opened merely to be safer.
const CONNECTION_LIMIT_MEMORY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VhostKey {
    /// The profile's name.
    pub broker: String,
    /// Before the profile's prefix.
    pub vhost: String,
}

pub struct Connector {
    pub key: VhostKey,
    pub(super) channel_limit: ChannelLimit,
    settings: LiveSettings,
    state: watch::Sender<VhostState>,
    dialling: Mutex<Dialling>,
    /// Held while reconnecting, so that one attempt stands for all who are waiting.
    reconnecting: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Dialling {
    /// Set from a loss or a failure until the next success.
    outage: Option<Outage>,
    /// Counts the outages that have ended, so that one is not begun again by a late loss.
    generation: u64,
    /// The endpoint that answered last.
    preferred: usize,
    /// The user that the latest connection logged in as.
    user: Option<Arc<str>>,
    met_connection_limit_at: Option<Instant>,
    open: Vec<Weak<Connection>>,
    closed: bool,
}

struct Outage {
    attempts: i64,
    pauses: ExponentialBackoff,
    failure: Option<Failure>,
    retry_at: Instant,
}

impl Outage {
    fn new() -> Self {
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE / 2).with_jitter();
        let pauses = pauses.with_max_delay(Duration::from_hours(1)).without_max_times().build();
        Self { attempts: 0, pauses, failure: None, retry_at: Instant::now() }
    }
}

impl Connector {
    pub(in crate::broker) fn new(settings: LiveSettings, key: VhostKey) -> Self {
        Self {
            key,
            channel_limit: ChannelLimit::default(),
            settings,
            state: watch::Sender::default(),
            dialling: Mutex::default(),
            reconnecting: Default::default(),
        }
    }

    /// Fails once a reload has taken away the profile or the virtual host.
    pub fn profile(&self) -> Result<Arc<Profile>> {
        let profile = self.settings.borrow().profiles.get(&self.key.broker).cloned();
        let profile = profile.ok_or_else(|| {
            Failure::not_found(format!("broker {} is no longer configured", self.name()))
        })?;
        profile.choose_vhost(Some(&self.key.vhost))?;
        Ok(profile)
    }

    fn name(&self) -> Quoted<'_> {
        Quoted(&self.key.broker)
    }

    pub fn recovers(&self) -> bool {
        self.profile().is_ok_and(|profile| profile.settings.recovery)
    }

    pub fn state(&self) -> VhostState {
        *self.state.borrow()
    }

    pub fn states(&self) -> watch::Receiver<VhostState> {
        self.state.subscribe()
    }

    pub fn alarm(&self) -> Failure {
        let cause = format!("broker {} has a memory or disk alarm; nothing was sent", self.name());
        Failure::new(Reason::BrokerBlocked, cause)
    }

    /// Why nothing could be sent.
    pub fn unreachable(&self) -> Failure {
        let latest = self.dialling.lock().outage.as_ref().and_then(|outage| outage.failure.clone());
        latest.unwrap_or_else(|| {
            Failure::unavailable(format!("broker {} did not answer in time", self.name()))
        })
    }

    /// The user whose name marks the gateway's own messages.
    pub fn user(&self) -> Result<Arc<str>> {
        let known = self.dialling.lock().user.clone();
        let user = known.map_or_else(|| self.profile().map(|profile| profile.user.clone()), Ok)?;
        if user.is_empty() {
            return Err(Failure::unsupported(format!(
                "this needs brokers.{}.user: the name that the certificate logs in as",
                self.key.broker
            )));
        }
        Ok(user)
    }

    /// The oldest and the newest version among the nodes in use. They differ during an upgrade.
    pub fn versions(&self) -> Option<(BrokerVersion, BrokerVersion)> {
        let open = self.open_connections();
        let versions = || open.iter().filter_map(|connection| connection.version);
        versions().min().zip(versions().max())
    }

    pub(super) fn may_open_more(&self) -> bool {
        let met_at = self.dialling.lock().met_connection_limit_at;
        met_at.is_none_or(|at| at.elapsed() > CONNECTION_LIMIT_MEMORY)
    }

    /// Waits until another attempt to connect is due.
    pub async fn pause(&self) {
        let soon = Instant::now() + FIRST_PAUSE;
        let due = self.dialling.lock().outage.as_ref().map_or(soon, |outage| outage.retry_at);
        sleep_until(due.max(soon)).await;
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

    /// One attempt. The broker shows the connection under its role and its `owner`.
    pub(in crate::broker) async fn dial(
        self: &Arc<Self>,
        role: Role,
        owner: &str,
    ) -> Result<Arc<Connection>> {
        self.dial_at(None, role, owner).await
    }

    /// With an `address`, only that one of the profile's is tried, and its failure is no outage.
    pub(super) async fn dial_at(
        self: &Arc<Self>,
        address: Option<usize>,
        role: Role,
        owner: &str,
    ) -> Result<Arc<Connection>> {
        let name = format!("rabbitgate {} {owner}", format!("{role:?}").to_lowercase());
        let (name, profile) = (name.trim_end(), self.profile()?);
        if let Some(endpoint) = address.and_then(|at| profile.endpoints.get(at)) {
            let connection =
                Connection::dial(&profile, endpoint, &profile.prefixed(&self.key.vhost), name)
                    .await?;
            let preferred = self.dialling.lock().preferred;
            return Ok(self.adopt(connection, preferred, role));
        }

        let turn = self.reconnecting.lock().await;
        let (preferred, is_reconnect) = self.begin_attempt(&profile)?;
        let _turn = (is_reconnect || !self.state().connected()).then_some(turn);

        match self.race(&profile, preferred, name).await {
            Ok((at, connection)) => Ok(self.adopt(connection, at, role)),
            Err(causes) => Err(self.note_failure(&profile, causes)),
        }
    }

    /// The endpoint to try first, and whether this attempt follows a loss or a failure.
    fn begin_attempt(&self, profile: &Profile) -> Result<(usize, bool)> {
        let dialling = &mut *self.dialling.lock();
        if dialling.closed {
            return Err(Failure::shutting_down());
        }
        let Some(outage) = &mut dialling.outage else { return Ok((dialling.preferred, false)) };
        if let Some(failure) = &outage.failure
            && Instant::now() < outage.retry_at
            && profile.settings.recovery
        {
            return Err(failure.clone());
        }
        outage.attempts += 1;
        let metrics = METRICS.broker(&self.key.broker);
        metrics.reconnect_attempts.inc();
        metrics.latest_reconnect_attempts.set(outage.attempts);
        Ok((dialling.preferred, true))
    }

    /// The first endpoint to answer, and its place in the profile's list; or each one's failure.
    async fn race(
        &self,
        profile: &Profile,
        first: usize,
        name: &str,
    ) -> Result<(usize, Connection), Vec<Failure>> {
        let (vhost, count) = (&profile.prefixed(&self.key.vhost), profile.endpoints.len());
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
                Ok(None) => return Err(causes),
                Err(_) => {}
            }
        }
    }

    fn adopt(
        self: &Arc<Self>,
        connection: Connection,
        endpoint: usize,
        role: Role,
    ) -> Arc<Connection> {
        let (connection, mut dialling) = (Arc::new(connection), self.dialling.lock());
        if dialling.outage.take().is_some() || dialling.user.is_none() {
            let address = connection.endpoint.to_string();
            tracing::info!(broker = self.key.broker, address, "connected to the broker");
            dialling.generation += 1;
        }
        dialling.preferred = endpoint;
        dialling.user = Some(connection.credentials.lock().user.as_str().into());
        dialling.open.retain(|open| open.strong_count() > 0);
        dialling.open.push(Arc::downgrade(&connection));
        self.state.send_modify(|state| {
            state.connections += 1;
            state.first_contact = FirstContact::LoggedIn;
        });
        tokio::spawn(self.clone().watch(connection.clone(), role, dialling.generation));
        connection
    }

    /// Counts a connection and its alarms, until it ends.
    async fn watch(self: Arc<Self>, connection: Arc<Connection>, role: Role, generation: u64) {
        let _counted = Counted::new(&METRICS.broker_connections, 1);
        let count_alarm = |raised: bool| {
            self.state.send_modify(|state| match raised {
                true => state.blocked += 1,
                false => state.blocked -= 1,
            })
        };
        connection.watch(count_alarm).await;

        // A caller's mistake can close a topology connection, which says nothing about the broker.
        if connection.was_lost() && role != Role::Topology {
            let mut dialling = self.dialling.lock();
            if dialling.generation == generation && dialling.outage.is_none() {
                tracing::warn!(broker = self.key.broker, "lost the connection to the broker");
                dialling.outage = Some(Outage::new());
            }
        }
        self.state.send_modify(|state| {
            state.connections -= 1;
            state.ended += 1;
            state.epoch += u64::from(role == Role::Publish);
        });
        connection.ended.cancel();
    }

    fn note_failure(&self, profile: &Profile, causes: Vec<Failure>) -> Failure {
        let mut dialling = self.dialling.lock();
        // Only the one who needed another connection fails, and nobody else has to pause.
        if let Some(limit) = causes.iter().find(|cause| cause.reason == Reason::LimitReached)
            && self.state().connected()
        {
            dialling.met_connection_limit_at = Some(Instant::now());
            return limit.clone();
        }
        let contact = match causes.iter().any(|cause| cause.fault == Some(Fault::Login)) {
            true => FirstContact::Refused,
            false => FirstContact::Unreachable,
        };
        self.state.send_modify(|state| state.first_contact = state.first_contact.max(contact));

        let mut causes: Vec<_> = causes.into_iter().map(|cause| cause.message).collect();
        causes.sort();
        let cause = causes.join("; ");
        let failure =
            Failure::unavailable(format!("broker {} cannot be reached: {cause}", self.name()));
        let outage = dialling.outage.get_or_insert_with(Outage::new);
        if outage.failure.replace(failure.clone()).as_ref() != Some(&failure) {
            tracing::warn!(broker = self.key.broker, cause, "cannot connect to the broker");
        }
        let longest = profile.settings.reconnect_interval.mul_f64(rand::random_range(0.5..1.0));
        outage.retry_at = Instant::now() + outage.pauses.next().unwrap_or(longest).min(longest);
        failure
    }

    fn open_connections(&self) -> Vec<Arc<Connection>> {
        self.dialling.lock().open.iter().filter_map(Weak::upgrade).collect()
    }

    /// Closes the connections that the settings no longer list, and renews the others' tokens.
    pub(in crate::broker) fn apply_settings(&self) {
        let is_listed = |profile: &Arc<Profile>, connection: &Connection| {
            let place = |endpoint: &Endpoint| (endpoint.to_string(), endpoint.tls);
            profile.prefixed(&self.key.vhost) == connection.vhost
                && profile
                    .endpoints
                    .iter()
                    .any(|listed| place(listed) == place(&connection.endpoint))
        };
        for connection in self.open_connections() {
            match self.profile().ok().filter(|profile| is_listed(profile, &connection)) {
                Some(profile) => tokio::spawn(connection.renew_token(profile)),
                None => tokio::spawn(connection.close()),
            };
        }
    }

    pub(in crate::broker) async fn close(&self) {
        self.dialling.lock().closed = true;
        join_all(self.open_connections().into_iter().map(Connection::close)).await;
    }
}

/// Starts `work` in a task of its own, because lapin's calls are not safe to cancel.
pub fn detached<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let task = tokio::spawn(work);
    async {
        let failed = |error| Err(Failure::unknown(format!("the gateway's task failed: {error}")));
        task.await.unwrap_or_else(failed)
    }
}
