//! What a call means: guarantees, publishers, retries, subscriptions and deduplication.

mod catalog;
pub mod consume;
mod declared;
mod delay;
mod listing;
mod parked;
pub mod publish;
mod tenants;
mod topology;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::{
    catalog::Catalog,
    tenants::{Allowance, Tenant},
};
use self::{consume::Consumers, delay::Delays, publish::Relays, tenants::Tenants};
use crate::{
    auth::{Caller, LiveRules, Scope},
    broker::{Brokers, Link},
    config::{DEFAULT_BROKER, LiveSettings, Profile, Settings, schema::Limits},
    model::{Failure, Quoted, Result},
    outbox::Outbox,
    pb,
    telemetry::{METRICS, TraceContext},
};

pub struct Gateway {
    settings: LiveSettings,
    pub rules: LiveRules,
    catalog: watch::Receiver<Arc<Catalog>>,
    /// As they were at the start: these do not reload.
    pub limits: Limits,
    brokers: Brokers,
    outbox: Option<Arc<Outbox>>,
    tenants: Tenants,
    /// Bytes of publishes that are neither confirmed nor stored.
    in_flight: Arc<Semaphore>,
    relays: Relays,
    delays: Delays,
    consumers: Consumers,
    /// No new consumers; the open ones finish what they hold.
    pub draining: CancellationToken,
    /// Nothing new at all.
    pub stopping: CancellationToken,
    /// Work that shutdown waits for.
    pub unfinished: TaskTracker,
}

/// Who is calling, and until when.
#[derive(Clone)]
pub struct Call {
    pub caller: Arc<Caller>,
    pub tenant: Arc<Tenant>,
    /// A little before the caller's own deadline, so that it learns the reason.
    pub answer_by: Option<Instant>,
    pub trace: Option<TraceContext>,
}

impl Call {
    /// The end of a wait of `longest`, or of the call if that comes first.
    fn deadline(&self, longest: Duration) -> Instant {
        let limit = Instant::now() + longest;
        self.answer_by.map_or(limit, |answer_by| answer_by.min(limit))
    }
}

/// The broker and virtual host that a call chose.
#[derive(Clone)]
struct Place {
    profile: Arc<Profile>,
    link: Arc<Link>,
}

impl Place {
    fn scope(&self) -> Scope<'_> {
        scope(&self.profile, &self.link.vhost)
    }
}

fn scope<'a>(profile: &'a Profile, vhost: &'a str) -> Scope<'a> {
    Scope { broker: &profile.name, vhost, own_vhost: vhost == profile.vhost }
}

/// The profile and virtual host for a name that may be empty, and a host that may be unset.
fn choose<'a>(
    settings: &'a Settings,
    name: &str,
    vhost: Option<&'a str>,
) -> Result<(&'a Arc<Profile>, &'a str)> {
    let name = if name.is_empty() { DEFAULT_BROKER } else { name };
    let profile = settings
        .profiles
        .get(name)
        .ok_or_else(|| Failure::not_found(format!("there is no broker {}", Quoted(name))))?;
    Ok((profile, profile.choose_vhost(vhost)?))
}

impl Gateway {
    /// Opens the outbox, and starts the work that runs without a call.
    pub fn start(
        settings: LiveSettings,
        rules: LiveRules,
        catalog: watch::Receiver<Arc<Catalog>>,
    ) -> Result<Arc<Self>, String> {
        let schema = &settings.borrow().clone().schema;
        let limits = schema.limits.clone();
        let (stored, routes_with_messages) = mpsc::unbounded_channel();
        let open = |folder| {
            Outbox::open(folder, limits.clone(), move |route| _ = stored.send(route.clone()))
        };
        let gateway = Arc::new(Self {
            outbox: schema.server.data_dir.as_deref().map(open).transpose()?.map(Arc::new),
            brokers: Brokers::new(settings.clone()),
            tenants: Tenants::default(),
            in_flight: Arc::new(Semaphore::new(limits.in_flight_bytes.0)),
            relays: Relays::new(&limits),
            delays: Delays::default(),
            consumers: Consumers::new(&schema.server, &limits),
            draining: CancellationToken::new(),
            stopping: CancellationToken::new(),
            unfinished: TaskTracker::new(),
            settings,
            rules,
            catalog,
            limits,
        });
        tokio::spawn(gateway.clone().relay_outbox(routes_with_messages));
        tokio::spawn(gateway.clone().look_for_delays());
        tokio::spawn(gateway.clone().keep_default_broker());
        let tidied = gateway.clone();
        tokio::spawn(async move { tidied.brokers.tidy().await });
        Ok(gateway)
    }

    pub fn tenant(&self, caller: &Caller) -> Arc<Tenant> {
        self.tenants.get(caller.owner(), &self.limits)
    }

    fn place(&self, name: &str, vhost: Option<&str>) -> Result<Place> {
        let settings = self.settings.borrow().clone();
        let (profile, vhost) = choose(&settings, name, vhost)?;
        Ok(Place { link: self.brokers.link(profile, vhost), profile: profile.clone() })
    }

    fn place_of(&self, broker: Option<&pb::Broker>) -> Result<Place> {
        self.place(
            broker.map_or("", |broker| &broker.name),
            broker.and_then(|broker| broker.vhost.as_deref()),
        )
    }

    /// What health follows, and where replicas meet. A reload can move it.
    pub fn default_link(&self) -> Arc<Link> {
        self.place_of(None).expect("settings without a default broker are refused").link
    }

    pub fn settings_changed(&self) -> LiveSettings {
        let mut settings = self.settings.clone();
        settings.mark_unchanged();
        settings
    }

    pub fn has_outbox(&self) -> bool {
        self.outbox.is_some()
    }

    async fn keep_default_broker(self: Arc<Self>) {
        loop {
            let (mut settings, link) = (self.settings_changed(), self.default_link());
            let moved = async {
                while Arc::ptr_eq(&link, &self.default_link()) {
                    if settings.changed().await.is_err() {
                        std::future::pending().await
                    }
                }
            };
            tokio::select! {
                () = link.keep_connected() => {}
                () = self.answer_replicas(&link) => {}
                () = moved => {}
            }
        }
    }

    /// Brings up to date the gauges that are read, not counted.
    pub async fn refresh_metrics(&self) {
        self.brokers.refresh_metrics();
        let Some(outbox) = &self.outbox else { return };
        let usage = outbox.usage();
        METRICS.outbox_messages.set(usage.waiting.values().sum::<usize>() as i64);
        METRICS.outbox_parked.set(usage.parked as i64);
        METRICS.outbox_bytes.set(usage.bytes as i64);
        if let Ok(Ok(age)) = tokio::time::timeout(Duration::from_secs(1), outbox.oldest_age()).await
        {
            METRICS.outbox_oldest_seconds.set(age.as_secs() as i64);
        }
    }

    /// Stops deliveries, and waits until those already sent are settled.
    pub async fn drain(&self, deadline: Instant) {
        self.draining.cancel();
        self.consumers.running.close();
        let _ = timeout_at(deadline, self.consumers.running.wait()).await;
    }

    /// Ends the streams, and waits for calls, confirms and buffered messages.
    pub async fn flush(&self, deadline: Instant) {
        self.stopping.cancel();
        self.unfinished.close();
        let flushed = async {
            self.consumers.running.wait().await;
            self.unfinished.wait().await;
            let _ = self.in_flight.acquire_many(self.limits.in_flight_bytes.0 as u32).await;
            self.relays.emptied().await;
        };
        let _ = timeout_at(deadline, flushed).await;
        self.relays.give_up();
    }

    pub async fn close(&self) {
        self.brokers.close().await;
        if let Some(outbox) = &self.outbox {
            outbox.close().await;
        }
    }
}
