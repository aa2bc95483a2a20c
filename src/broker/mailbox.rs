//! This replica's direct reply-to address, where replies and other replicas' calls arrive.
//!
//! It needs no queue, and so no permission to declare one.

use std::{
    collections::HashMap,
    sync::{Arc, Once},
    time::Duration,
};

use futures_util::StreamExt;
use lapin::{
    BasicProperties, Confirmation,
    options::{BasicConsumeOptions, BasicPublishOptions},
};
use parking_lot::Mutex;
use tokio::{
    sync::{broadcast, oneshot, watch},
    time::{Instant, timeout_at},
};

use super::{
    Message,
    connection::{Connection, Connector, Lease, Role},
    wire::values::short,
};
use crate::{
    model::{Failure, Result, names},
    pb::Reason,
};

/// No such queue can exist, so a message for it comes back, with the address filled in.
const NOWHERE: &str = "rabbitgate.nowhere";

const LARGEST_LETTER: usize = 1 << 20;

pub struct Mailbox {
    connector: Arc<Connector>,
    started: Once,
    /// `None` while the first attempt to open is under way.
    state: watch::Sender<Option<Result<Open>>>,
    awaited: AwaitedReplies,
    calls: broadcast::Sender<Arc<Message>>,
}

/// By correlation id.
type AwaitedReplies = Arc<Mutex<HashMap<String, oneshot::Sender<Message>>>>;

#[derive(Clone)]
struct Open {
    address: Arc<str>,
    lease: Arc<Lease>,
}

/// One expected reply. Once this is dropped, the reply is discarded.
pub struct Reply {
    pub correlation_id: String,
    arrived: oneshot::Receiver<Message>,
    awaited: AwaitedReplies,
}

impl Reply {
    /// `None` if the address was lost first.
    pub async fn arrived(&mut self) -> Option<Message> {
        (&mut self.arrived).await.ok()
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.awaited.lock().remove(&self.correlation_id);
    }
}

impl Mailbox {
    pub(super) fn new(connector: Arc<Connector>) -> Self {
        let (state, awaited) = Default::default();
        Self {
            connector,
            started: Once::new(),
            state,
            awaited,
            calls: broadcast::Sender::new(1024),
        }
    }

    /// Opens it at its first use, and keeps it open from then on.
    pub fn start(self: &Arc<Self>) -> &Arc<Self> {
        self.started.call_once(|| drop(tokio::spawn(self.clone().run())));
        self
    }
    /// The header that tells a forwarded call from a reply.
    pub const CALL_HEADER: &str = "x-rabbitgate-call";

    pub fn address(&self) -> Option<Arc<str>> {
        Some(self.state.borrow().as_ref()?.as_ref().ok()?.address.clone())
    }

    /// Waits, until `deadline`, for an address or a lasting refusal.
    pub async fn opened(&self, deadline: Instant) -> Result<Arc<str>> {
        let mut state = self.state.subscribe();
        let settled = |state: &Option<Result<Open>>| {
            state.as_ref().is_some_and(|open| !open.as_ref().is_err_and(Failure::is_transient))
        };
        let _ = timeout_at(deadline, state.wait_for(settled)).await;
        self.current().map(|open| open.address)
    }

    /// Waits, until `deadline`, only if the very first attempt to open is still under way.
    pub async fn first_attempt(&self, deadline: Instant) {
        let _ = timeout_at(deadline, self.state.subscribe().wait_for(Option::is_some)).await;
    }

    /// Resolves once it is open at an address other than `known`.
    pub async fn moved_from(&self, known: Option<Arc<str>>) {
        let moved = |state: &Option<Result<Open>>| match state {
            Some(Ok(open)) => Some(&open.address) != known.as_ref(),
            _ => false,
        };
        let _ = self.state.subscribe().wait_for(moved).await;
    }

    fn current(&self) -> Result<Open> {
        self.state.borrow().clone().unwrap_or_else(|| {
            Err(Failure::unavailable("the broker has not given a reply address yet"))
        })
    }

    /// Messages with [`Self::CALL_HEADER`] that were sent as the gateway's own user.
    pub fn calls(&self) -> broadcast::Receiver<Arc<Message>> {
        self.calls.subscribe()
    }

    pub fn expect_reply(&self) -> Reply {
        let (correlation_id, (sender, arrived)) = (names::random_id(), oneshot::channel());
        self.awaited.lock().insert(correlation_id.clone(), sender);
        Reply { correlation_id, arrived, awaited: self.awaited.clone() }
    }

    /// Sends to another replica, unconfirmed, and past the queues of ordinary publishes.
    pub async fn send(&self, address: &str, message: Message) -> Result<()> {
        // A body that the broker refused would close the channel, and the address with it.
        if message.body.len() > LARGEST_LETTER {
            return Err(Failure::too_large(
                "a call between replicas",
                message.body.len(),
                LARGEST_LETTER,
                "fixed",
            ));
        }
        let Open { lease, .. } = self.current()?;
        let publish = lease.channel.basic_publish(
            short(""),
            short(address),
            Default::default(),
            &message.body,
            message.properties,
        );
        lease.call(lease.call(publish).await?).await.map(drop)
    }

    async fn run(self: Arc<Self>) {
        let connector = &self.connector;
        loop {
            let served = async {
                let connection = connector.dial(Role::Mailbox, "").await?;
                let outcome = self.serve(connection.clone()).await;
                if connection.is_open() {
                    connection.close().await;
                }
                outcome
            };
            let failure = served.await.err().unwrap_or_else(|| connector.unreachable());
            let reason = failure.reason;
            self.state.send_replace(Some(Err(failure.during("getting a reply address"))));
            self.awaited.lock().clear();
            match reason {
                Reason::ShuttingDown => return,
                Reason::AccessDenied => {
                    tracing::info!(
                        broker = connector.key.broker,
                        "without write permission on amq.default, Call and forwarding between \
                         replicas are off"
                    );
                    tokio::time::sleep(Duration::from_secs(300)).await;
                }
                // The broker logs each refusal, and its limits are not soon raised.
                Reason::LimitReached => tokio::time::sleep(Duration::from_secs(5)).await,
                _ => connector.pause().await,
            }
        }
    }

    async fn serve(&self, connection: Arc<Connection>) -> Result<()> {
        let user = connection.user();
        let lease = Arc::new(Lease::open(&self.connector, connection, &"mailbox".into()).await?);
        let (channel, pseudo_queue) =
            (&lease.channel, short(names::REPLY_PREFIX.trim_end_matches('.')));
        lease.call(channel.confirm_select(Default::default())).await?;
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut consumer = lease
            .call(channel.basic_consume(
                pseudo_queue.clone(),
                short(""),
                no_ack,
                Default::default(),
            ))
            .await?;

        let (mandatory, properties) =
            (BasicPublishOptions { mandatory: true, immediate: false }, BasicProperties::default());
        let probe = channel.basic_publish(
            short(""),
            short(NOWHERE),
            mandatory,
            &[],
            properties.with_reply_to(pseudo_queue),
        );
        let returned = Confirmation::take_message(lease.call(lease.call(probe).await?).await?);
        let address =
            returned.as_ref().and_then(|returned| returned.properties.reply_to().as_ref());
        let address = address.ok_or_else(|| {
            Failure::unsupported(format!("a queue called {NOWHERE} exists; delete it"))
        })?;
        self.state.send_replace(Some(Ok(Open {
            address: address.as_str().into(),
            lease: lease.clone(),
        })));

        while let Some(delivery) = lease.call(async { consumer.next().await.transpose() }).await? {
            let message = Message::from(delivery);
            let awaiting = message.correlation_id().and_then(|id| self.awaited.lock().remove(id));
            if let Some(awaiting) = awaiting {
                let _ = awaiting.send(message);
            } else if message.trusted_header(Self::CALL_HEADER, &user).is_some() {
                let _ = self.calls.send(message.into());
            }
        }
        Ok(())
    }
}
