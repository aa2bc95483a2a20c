//! Everything that the gateway has open towards each virtual host of each broker.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{
    Connector, Declarer, Mailbox, VhostKey,
    consume::Subscriber,
    publish::Publishers,
    reply_address::ReplyAddresses,
    topology::{Management, TopologyChannels},
};
use crate::{
    auth::Scope,
    config::{LiveSettings, Profile},
    model::Result,
    pb,
    telemetry::METRICS,
};

const TIDY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Vhost {
    pub connector: Arc<Connector>,
    pub publishers: Publishers,
    pub subscriber: Subscriber,
    pub management: Management,
    pub mailbox: Arc<Mailbox>,
    pub reply_addresses: ReplyAddresses,
    topology: Arc<TopologyChannels>,
}

/// The profile and virtual host that a call chose.
#[derive(Clone)]
pub struct VhostTarget {
    pub profile: Arc<Profile>,
    pub vhost: Arc<Vhost>,
}

/// Every virtual host that has been asked for. The settings bound their number.
pub struct Brokers {
    settings: LiveSettings,
    vhosts: Mutex<BTreeMap<VhostKey, Arc<Vhost>>>,
}

impl Vhost {
    fn new(settings: LiveSettings, key: VhostKey) -> Self {
        let connector = Arc::new(Connector::new(settings, key));
        Self {
            publishers: Publishers::new(connector.clone()),
            subscriber: Subscriber::new(connector.clone()),
            management: Management::new(connector.clone()),
            mailbox: Mailbox::new(connector.clone()).into(),
            reply_addresses: ReplyAddresses::default(),
            topology: TopologyChannels::new(connector.clone()).into(),
            connector,
        }
    }

    pub fn key(&self) -> &VhostKey {
        &self.connector.key
    }

    /// Topology calls that count against that identity's share of the connections.
    pub fn declarer(&self, owner: &Arc<str>) -> Declarer {
        Declarer::new(self.topology.clone(), owner)
    }
}

impl VhostTarget {
    pub fn scope(&self) -> Scope<'_> {
        Scope::new(&self.profile, &self.vhost.key().vhost)
    }
}

impl Brokers {
    pub fn new(settings: LiveSettings) -> Self {
        Self { settings, vhosts: Mutex::default() }
    }

    /// `vhost` is one that the profile lists, before its prefix.
    pub fn vhost(&self, profile: &Profile, vhost: &str) -> Arc<Vhost> {
        let key = VhostKey { broker: profile.name.clone(), vhost: vhost.into() };
        let mut vhosts = self.vhosts.lock();
        let entry = vhosts.entry(key);
        entry
            .or_insert_with_key(|key| Vhost::new(self.settings.clone(), key.clone()).into())
            .clone()
    }

    /// For a profile's name that may be empty, and a virtual host that may be unset.
    pub fn target(&self, name: &str, vhost: Option<&str>) -> Result<VhostTarget> {
        let profile = self.settings.borrow().profile(name)?.clone();
        Ok(VhostTarget { vhost: self.vhost(&profile, profile.choose_vhost(vhost)?), profile })
    }

    pub fn target_of(&self, broker: Option<&pb::Broker>) -> Result<VhostTarget> {
        let vhost = broker.and_then(|broker| broker.vhost.as_deref());
        self.target(broker.map_or("", |broker| &broker.name), vhost)
    }

    /// The default profile's own virtual host. Readiness and forwarded calls use it.
    pub fn default_vhost(&self) -> Arc<Vhost> {
        self.target_of(None).expect("settings without a default broker are refused").vhost
    }

    /// Runs `work` on the default virtual host, and starts it again whenever a reload moves that.
    pub async fn follow_default<F: Future>(&self, work: impl Fn(Arc<Vhost>) -> F) {
        let mut settings = self.settings.clone();
        loop {
            let vhost = self.default_vhost();
            let moved = async {
                while Arc::ptr_eq(&vhost, &self.default_vhost()) {
                    if settings.changed().await.is_err() {
                        std::future::pending().await
                    }
                }
            };
            tokio::select! {
                _ = work(vhost.clone()) => return,
                () = moved => {}
            }
        }
    }

    fn all(&self) -> Vec<Arc<Vhost>> {
        self.vhosts.lock().values().cloned().collect()
    }

    /// Closes the connections that are idle, or that a reload has left without a profile.
    pub async fn tidy(&self) {
        let mut settings = self.settings.clone();
        while !matches!(tokio::time::timeout(TIDY_INTERVAL, settings.changed()).await, Ok(Err(_))) {
            for vhost in self.all() {
                vhost.topology.close_idle();
                vhost.publishers.pool.close_idle();
                vhost.subscriber.pool.close_idle();
                vhost.connector.apply_settings();
            }
        }
    }

    pub fn refresh_metrics(&self) {
        let vhosts = self.all();
        for name in self.settings.borrow().profiles.keys() {
            let own = vhosts.iter().filter(|vhost| vhost.key().broker == *name);
            let states: Vec<_> = own.map(|vhost| vhost.connector.state()).collect();
            let metrics = METRICS.broker(name);
            metrics.connected.set(states.iter().any(|state| state.connected()).into());
            metrics.blocked.set(states.iter().any(|state| state.blocked()).into());
        }
    }

    pub async fn close(&self) {
        join_all(self.all().iter().map(|vhost| vhost.connector.close())).await;
    }
}
