//! The channels of topology calls. Many mistakes there close the whole connection, so each call has
//! a connection to itself, and an identity can use only a few at once.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lapin::Channel;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::known_queues::KnownQueues;
use crate::{
    broker::connection::{Connection, Connector, Lease, Role, UNSENT_WAIT, detached},
    model::{Failure, Result},
    pb::Reason,
    quota::{Budget, Limit, Permit, Pool},
};

const CONNECTIONS: Limit = Limit { amount: 24, of: "topology calls at once" };
const CONNECTIONS_PER_IDENTITY: Limit = Limit { amount: 6, of: "topology calls at once" };
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const IDLE_LIFETIME: Duration = Duration::from_secs(30);

pub struct TopologyChannels {
    connector: Arc<Connector>,
    pub(super) turns: Pool,
    pub(super) known_queues: KnownQueues,
    /// The most recently used comes last.
    idle: Arc<Mutex<Vec<IdleConnection>>>,
}

struct IdleConnection {
    connection: Arc<Connection>,
    lease: Option<Lease>,
    since: Instant,
}

impl TopologyChannels {
    pub fn new(connector: Arc<Connector>) -> Self {
        Self {
            connector,
            known_queues: KnownQueues::default(),
            turns: Pool::new(CONNECTIONS, CONNECTIONS_PER_IDENTITY),
            idle: Arc::default(),
        }
    }

    /// Also closes every idle channel, which bounds lapin's record of what each has declared.
    pub fn close_idle(&self) {
        let mut idle = self.idle.lock();
        idle.iter_mut().for_each(|idle| idle.lease = None);
        for unused in idle.extract_if(.., |idle| idle.since.elapsed() > IDLE_LIFETIME) {
            tokio::spawn(unused.connection.close());
        }
    }

    pub(super) async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        turns: &Budget,
        call: impl for<'a> FnOnce(&'a Channel) -> BoxFuture<'a, lapin::Result<T>> + Send + 'static,
    ) -> Result<T> {
        // In an outage each call fails after its own wait, and not one after the other.
        let mut states = self.connector.states();
        let early_turn = Mutex::new(tokio::select! {
            biased;
            turn = turns.take(1) => Some(turn),
            _ = states.wait_for(|state| !state.connected()) => None,
        });
        let acquire = || async {
            let early_turn = early_turn.lock().take();
            let turn = match early_turn {
                Some(turn) => turn,
                None => turns.take(1).await,
            };
            detached(self.clone().borrow(turn)).await
        };
        let mut borrowed = self.connector.patiently(Instant::now() + UNSENT_WAIT, acquire).await?;

        detached(async move {
            let Some(lease) = borrowed.lease.take() else { return Err(Failure::shutting_down()) };
            let answer = timeout(CALL_TIMEOUT, lease.call(call(&lease.channel))).await;
            let outcome = answer.unwrap_or_else(|_| {
                lease.connection.cut();
                Err(Failure::unavailable(format!(
                    "the broker did not answer within {CALL_TIMEOUT:?}"
                )))
            });
            let connected = lease.connection.is_open();
            borrowed.lease = outcome.is_ok().then_some(lease);
            drop(borrowed);
            outcome.map_err(|failure| match failure.reason {
                Reason::BrokerUnavailable if !connected => {
                    failure.with_reason(Reason::OutcomeUnknown).during("sent, but not answered")
                }
                _ => failure,
            })
        })
        .await
    }

    async fn borrow(self: Arc<Self>, turn: Permit) -> Result<Borrowed> {
        let idle =
            std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| idle.connection.is_open());
        let (connection, lease) = match idle {
            Some(idle) => (idle.connection, idle.lease.filter(Lease::is_open)),
            None => (self.connector.dial(Role::Topology, "").await?, None),
        };
        let mut borrowed = Borrowed { idle: self.idle.clone(), connection, lease, _turn: turn };
        if borrowed.lease.is_none() {
            let connection = borrowed.connection.clone();
            borrowed.lease =
                Some(Lease::open(&self.connector, connection, &"topology".into()).await?);
        }
        Ok(borrowed)
    }
}

/// A connection that one call has. It goes back to the idle ones however the call ends.
struct Borrowed {
    idle: Arc<Mutex<Vec<IdleConnection>>>,
    connection: Arc<Connection>,
    lease: Option<Lease>,
    _turn: Permit,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let (connection, lease) = (self.connection.clone(), self.lease.take());
        self.idle.lock().push(IdleConnection { connection, lease, since: Instant::now() });
    }
}
