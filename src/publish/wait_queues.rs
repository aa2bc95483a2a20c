//! Delays without plugins: a message waits in the broker, inside an envelope that says when it is due.
//!
//! Messages expire only at the head of a queue, so each wait queue has one fixed time to live, and
//! dead-letters to the due queue. The mover takes it from there, and believes only the envelope:
//! what is not yet due waits again. So no policy that shortens a wait can make a message early.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use prost::Message as _;
use prost_types::Timestamp;
use tokio::{sync::mpsc, time::Instant};

use super::VhostPublisher;
use crate::{
    broker::{Declarer, Message, Vhost, VhostKey},
    model::{
        Failure, Result,
        fields::{self, Fields},
        time,
        topology::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, MESSAGE_TTL, OVERFLOW, Queue},
    },
    pb::{MessageProperties, Reason, internal::Parcel},
    topology::Declared,
};

/// Waiting messages depend on these names and numbers, so they never change.
pub const DUE: &str = "rabbitgate.wait.due";
/// Takes what a policy pushes out of [`DUE`], and what the first release's queues deliver.
pub const OVERDUE: &str = "rabbitgate.due";
pub const PARKED: &str = "rabbitgate.parked";
pub const PARCEL_HEADER: &str = "x-rabbitgate-parcel";
/// A retry returns through this headers exchange, which knows its queue by [`RETRY_HEADER`]. So it
/// reaches no sibling, and keeps the routing key that its queue's dead-letter exchange may need.
pub const RETRY_EXCHANGE: &str = "rabbitgate.retry";
pub const RETRY_HEADER: &str = "x-rabbitgate-queue";
/// The default retry delays each take one wait. A week takes about fifty.
const WAITS_IN_MILLIS: [u64; 12] =
    [100, 300, 1000, 2000, 4000, 8000, 16_000, 64_000, 256_000, 1_024_000, 4_096_000, 16_384_000];
/// A message may be this late, if that saves it a second wait.
pub const PRECISION: Duration = Duration::from_millis(100);
/// A larger parcel goes in front of the body, since all headers together must fit in one frame.
const LARGEST_PARCEL_HEADER: usize = 100 << 10;
/// How long new delays are refused after a policy was seen to push waiting messages out.
const OVERFLOW_MEMORY: Duration = Duration::from_secs(10);

pub struct WaitQueues {
    vhosts: Mutex<HashMap<VhostKey, Arc<Layout>>>,
    /// Each virtual host goes here when its queues have been declared, to get a mover.
    in_use: mpsc::UnboundedSender<Arc<Vhost>>,
}

#[derive(Default)]
struct Layout {
    declared: Declared,
    overflowed_at: Mutex<Option<Instant>>,
}

/// What an envelope holds.
pub struct Opened {
    pub message: Message,
    /// Unset in the first release's envelopes, which come only when they are due.
    pub due: Option<Timestamp>,
    pub owner: String,
}

fn wait_queue(millis: u64) -> String {
    format!("rabbitgate.wait.{millis}")
}

pub fn wait_queue_names() -> impl Iterator<Item = String> {
    WAITS_IN_MILLIS.into_iter().map(wait_queue)
}

/// The longest wait that does not make the message late.
fn wait_for(remaining: Duration) -> u64 {
    let fits = |millis: &u64| Duration::from_millis(*millis) <= remaining + PRECISION / 2;
    WAITS_IN_MILLIS.into_iter().rfind(fits).unwrap_or(WAITS_IN_MILLIS[0])
}

impl WaitQueues {
    pub fn new(in_use: mpsc::UnboundedSender<Arc<Vhost>>) -> Self {
        Self { vhosts: Mutex::default(), in_use }
    }

    fn layout(&self, vhost: &Vhost) -> Arc<Layout> {
        let mut vhosts = self.vhosts.lock();
        vhosts
            .get(vhost.key())
            .cloned()
            .unwrap_or_else(|| vhosts.entry(vhost.key().clone()).or_default().clone())
    }

    /// For when the broker shows that a queue has gone.
    pub fn forget(&self, vhost: &Vhost) {
        self.layout(vhost).declared.forget();
    }

    pub fn note_overflow(&self, vhost: &Vhost) {
        *self.layout(vhost).overflowed_at.lock() = Some(Instant::now());
    }

    pub async fn declare(&self, vhost: &Arc<Vhost>, owner: &Arc<str>) -> Result<()> {
        let layout = self.layout(vhost);
        if layout.declared.is_current(&vhost.connector) {
            return Ok(());
        }
        let declare = async { declare_queues(&vhost.declarer(owner)).await };
        let declared = layout.declared.ensure(&vhost.connector, Box::pin(declare)).await;
        declared.map_err(|failure| failure.during("declaring the delay queues"))?;
        let _ = self.in_use.send(vhost.clone());
        Ok(())
    }

    /// The message that, once published, makes the broker hold a new `message` until `due`.
    pub async fn envelope(
        &self,
        publisher: &VhostPublisher,
        message: &Message,
        due: Timestamp,
    ) -> Result<Message> {
        let vhost = &publisher.vhost;
        if !vhost.connector.profile()?.settings.delays {
            let broker = &vhost.key().broker;
            return Err(Failure::unsupported(format!(
                "delays and retries need brokers.{broker}.delays"
            )));
        }
        if self.layout(vhost).overflowed_at.lock().is_some_and(|at| at.elapsed() < OVERFLOW_MEMORY)
        {
            return Err(Failure::limit(
                "the delay queues are full: a policy limits the length of rabbitgate.wait.*",
            ));
        }
        self.envelope_again(publisher, message, due).await
    }

    /// The same for a message that has been accepted already, and so is refused for no reason here.
    pub async fn envelope_again(
        &self,
        publisher: &VhostPublisher,
        message: &Message,
        due: Timestamp,
    ) -> Result<Message> {
        self.declare(&publisher.vhost, &publisher.owner).await?;
        let user = publisher.vhost.connector.user()?;
        message.check_user(&user)?;
        let parcel =
            Parcel { owner: publisher.owner.to_string(), due: Some(due), ..message.to_parcel() };
        let queue = wait_queue(wait_for(time::until(due)));
        Ok(seal(&parcel, message, Fields::new(), &user).to("", queue, true))
    }

    /// Holds `message` until `due`. `Ok` once the broker has confirmed that.
    pub async fn hold(
        &self,
        publisher: &VhostPublisher,
        message: &Message,
        due: Timestamp,
    ) -> Result<()> {
        match publisher.send(self.envelope(publisher, message, due).await?).await {
            Err(failure) if failure.reason == Reason::Unroutable => {
                self.forget(&publisher.vhost);
                publisher.send(self.envelope(publisher, message, due).await?).await
            }
            outcome => outcome,
        }
    }
}

/// Inside the parcel, nothing of the message's own can steer or shorten its way.
pub fn seal(parcel: &Parcel, message: &Message, mut headers: Fields, user: &str) -> Message {
    let (header, body) = if parcel.encoded_len() <= LARGEST_PARCEL_HEADER {
        (parcel.encode_to_vec(), message.body.clone())
    } else {
        let mut body = BytesMut::from(&parcel.encode_length_delimited_to_vec()[..]);
        body.extend_from_slice(&message.body);
        (Parcel { is_in_body: true, ..Parcel::default() }.encode_to_vec(), body.freeze())
    };
    headers.insert(PARCEL_HEADER.into(), fields::bytes(header));
    let properties = MessageProperties {
        message_id: message.message_id().map(String::from),
        ..Default::default()
    };
    Message::new(properties, Fields::new(), 0, body).signed(user, &[], headers)
}

/// `None` unless the broker vouches that `user`, the gateway's own, sealed it.
pub fn open(envelope: &Message, user: &str) -> Option<Opened> {
    let mut parcel = Parcel::decode(envelope.trusted_header(PARCEL_HEADER, user)?).ok()?;
    let mut body: Bytes = envelope.body.clone();
    if parcel.is_in_body {
        parcel = Parcel::decode_length_delimited(&mut body).ok()?;
    }
    let (due, owner) = (parcel.due, std::mem::take(&mut parcel.owner));
    Some(Opened { message: Message::from_parcel(parcel, body)?, due, owner })
}

async fn declare_queues(declarer: &Declarer) -> Result<()> {
    // A queue's own exchange and key beat a policy's. Only with the last two arguments does a quorum
    // queue keep a message until the next one has it.
    let leading_to = |queue: &str| {
        fields::table([
            (DEAD_LETTER_EXCHANGE, fields::text("")),
            (DEAD_LETTER_KEY, fields::text(queue)),
            ("x-dead-letter-strategy", fields::text("at-least-once")),
            (OVERFLOW, fields::text("reject-publish")),
        ])
    };
    let ends = [
        Queue::quorum(PARKED, Fields::new()),
        Queue::quorum(OVERDUE, Fields::new()),
        Queue::quorum(DUE, leading_to(OVERDUE)),
    ];
    let waits = WAITS_IN_MILLIS.map(|millis| {
        let mut arguments = leading_to(DUE);
        arguments.insert(MESSAGE_TTL.into(), fields::integer(millis as i64));
        Queue::quorum(wait_queue(millis), arguments)
    });
    for queue in ends.iter().chain(&waits) {
        declarer.declare_queue(queue, false).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_default_retry_delay_takes_one_wait_and_no_wait_is_too_long() {
        for seconds in [1, 2, 4, 8] {
            assert_eq!(
                wait_for(Duration::from_secs(seconds) - Duration::from_millis(5)),
                seconds * 1000
            );
        }
        for millis in (100..100_000).step_by(37) {
            assert!(wait_for(Duration::from_millis(millis)) <= millis + 50);
        }
    }
}
