//! One identity's publishing on one virtual host: it finds or starts each exchange's channel.

use std::sync::Arc;

use tokio::{sync::mpsc, time::Instant};

use super::{
    Outgoing, Sending, Verdict,
    channel_task::{ChannelSet, ChannelTask},
    request::Request,
};
use crate::{
    broker::connection::{self, Connector, Owner, Role},
    model::Failure,
    quota::{self, InUse, Limit},
};

/// Channels that are open at once. Publishes to further exchanges wait for one to fall idle.
const CHANNELS: Limit = Limit { amount: 8192, of: "publish channels" };
const CHANNELS_PER_IDENTITY: Limit =
    Limit { amount: 1024, of: "publish channels for each identity" };
/// Exchanges with publishes under way, each of which has a task.
const EXCHANGES_PER_IDENTITY: usize = 16_384;

pub struct Publishers {
    pub pool: Arc<connection::Pool>,
    connector: Arc<Connector>,
    channels: quota::Pool,
    by_identity: InUse<Arc<str>, ChannelSet>,
}

#[derive(Clone)]
pub struct Publisher(Arc<ChannelSet>);

impl Publishers {
    pub(in crate::broker) fn new(connector: Arc<Connector>) -> Self {
        Self {
            pool: connection::Pool::new(connector.clone(), Role::Publish).into(),
            connector,
            channels: quota::Pool::new(CHANNELS, CHANNELS_PER_IDENTITY),
            by_identity: InUse::default(),
        }
    }

    pub fn of(&self, identity: &Arc<str>) -> Publisher {
        Publisher(self.by_identity.get_or_make(identity.clone(), || {
            let (owner, budget) = (Owner::Identity(identity.clone()), self.channels.new_budget());
            ChannelSet::new(owner, self.connector.clone(), self.pool.clone(), budget)
        }))
    }
}

impl Publisher {
    /// Queues the message at once, so calls made in order are sent in order for each exchange.
    pub fn publish(&self, outgoing: Arc<Outgoing>, sending: Sending) -> Verdict {
        let (mut request, verdict) = Request::new(outgoing, sending, Instant::now());
        let (mut queues, exchange) = (self.0.queues.lock(), &request.message().exchange);
        // A task leaves the map before it stops, so neither of these sends can fail.
        match queues.get(exchange).filter(|queue| !queue.is_closed()) {
            Some(queue) => drop(queue.send(request)),
            None if queues.len() >= EXCHANGES_PER_IDENTITY => request.answer(Err(Failure::limit(
                format!("this identity has publishes to {EXCHANGES_PER_IDENTITY} other exchanges under way"),
            ))),
            None => {
                let (queue, requests) = mpsc::unbounded_channel();
                tokio::spawn(ChannelTask::new(self.0.clone(), exchange.clone()).run(requests));
                drop(queues.entry(exchange.clone()).insert_entry(queue).get().send(request));
            }
        }
        verdict
    }
}
