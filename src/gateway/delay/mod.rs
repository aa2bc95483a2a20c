//! Delays without plugins: a cascade of queues in the broker, one for each bit of the delay.
//!
//! Messages expire only at the head of a queue, so each level has one fixed time to live. A
//! message's routing key spells its delay, lowest bit first. Each level's exchange sends it to that
//! level's queue for a one, or on down for a zero, and an expired message goes down too. Below the
//! last level is the due queue, from which any replica's [`mover`] takes it.

mod mover;
mod targets;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use prost::Message as _;
use prost_types::Timestamp;

use super::{Gateway, declared::Declared};
use crate::{
    broker::{Link, Message},
    model::{
        Failure, Result,
        fields::{self, Fields},
        time,
        topology::{
            Binding, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Exchange, MESSAGE_TTL, OVERFLOW, Queue,
        },
    },
    pb::{MessageProperties, binding::Destination},
};

/// Waiting messages depend on these names and numbers, so they never change.
const DUE: &str = "rabbitgate.due";
const PARKED: &str = "rabbitgate.parked";
const PARCEL_HEADER: &str = "x-rabbitgate-parcel";
/// A retry returns through this headers exchange, which knows its queue by [`RETURN_HEADER`]. So it
/// reaches no sibling, and keeps the routing key that its queue's dead-letter exchange may need.
pub(super) const RETURN_EXCHANGE: &str = "rabbitgate.return";
pub(super) const RETURN_HEADER: &str = "x-rabbitgate-queue";
const UNIT: Duration = Duration::from_millis(100);
/// Enough for [`time::MAX_DELAY`].
const LEVELS: usize = 23;

#[derive(Default)]
pub(super) struct Delays(Mutex<BTreeMap<(String, String), Arc<Cascade>>>);

#[derive(Default)]
struct Cascade {
    /// Each is declared after all those below it.
    levels: [Declared; LEVELS],
    has_mover: AtomicBool,
}

impl Delays {
    fn cascade(&self, link: &Link) -> Arc<Cascade> {
        self.0.lock().entry((link.name.clone(), link.vhost.clone())).or_default().clone()
    }

    pub fn forget(&self, link: &Link) {
        self.cascade(link).levels.iter().for_each(Declared::forget);
    }
}

fn level_name(level: usize) -> String {
    format!("rabbitgate.delay.{level:02}")
}

/// Rounded up, so that a message is never early.
fn units_until(time: Timestamp) -> u32 {
    time::until(time).as_nanos().div_ceil(UNIT.as_nanos()).clamp(1, (1 << LEVELS) - 1) as u32
}

impl Gateway {
    /// The message that, once published, makes the broker hold `message` until `not_before`.
    pub(super) async fn delayed(
        self: &Arc<Self>,
        link: &Arc<Link>,
        message: &Message,
        not_before: Timestamp,
    ) -> Result<Message> {
        if !link.profile()?.settings.delays {
            return Err(Failure::unsupported(format!(
                "delays and retries need brokers.{}.delays",
                link.name
            )));
        }
        let (cascade, top) = (self.delays.cascade(link), units_until(not_before).ilog2() as usize);
        if !cascade.levels[top].is_current(link) {
            for (level, declared) in cascade.levels[..=top].iter().enumerate() {
                declared
                    .ensure(link, declare_level(link, level))
                    .await
                    .map_err(|failure| failure.during("declaring the delay queues"))?;
            }
            self.start_mover(link);
        }
        let user = link.user()?;
        message.check_user(&user)?;

        // Inside the parcel, nothing of the message's own can steer or shorten its way.
        let units = units_until(not_before);
        let bits: Vec<_> = (0..=units.ilog2())
            .map(|level| if units >> level & 1 == 1 { "1" } else { "0" })
            .collect();
        let parcel =
            fields::table([(PARCEL_HEADER, fields::bytes(message.to_parcel().encode_to_vec()))]);
        let properties = MessageProperties {
            message_id: message.message_id().map(String::from),
            ..Default::default()
        };
        let envelope = Message::new(properties, Fields::new(), 0, message.body.clone()).signed(
            &user,
            &[],
            parcel,
        );
        Ok(envelope.to(level_name(units.ilog2() as usize), bits.join("."), true))
    }
}

async fn declare_level(link: &Arc<Link>, level: usize) -> Result<()> {
    let name = level_name(level);
    let mut arguments = fields::table([
        (MESSAGE_TTL, fields::integer((UNIT.as_millis() as i64) << level)),
        // Only with both of these does a quorum queue keep a message until the next one has it.
        ("x-dead-letter-strategy", fields::text("at-least-once")),
        (OVERFLOW, fields::text("reject-publish")),
    ]);
    let below = match level.checked_sub(1) {
        Some(below) => {
            arguments.insert(DEAD_LETTER_EXCHANGE.into(), fields::text(level_name(below)));
            Destination::DestinationExchange(level_name(below))
        }
        None => {
            declare_parked(link).await?;
            link.declare_queue(&Queue::quorum(DUE, Fields::new()), false).await?;
            arguments.extend(fields::table([
                (DEAD_LETTER_EXCHANGE, fields::text("")),
                (DEAD_LETTER_KEY, fields::text(DUE)),
            ]));
            Destination::Queue(DUE.into())
        }
    };
    link.declare_exchange(&Exchange::durable(&name, "topic"), false).await?;
    link.declare_queue(&Queue::quorum(&name, arguments), false).await?;
    for (bit, destination) in [(0, below), (1, Destination::Queue(name.clone()))] {
        let routing_key = format!("{}{bit}.#", "*.".repeat(level));
        link.set_binding(
            Binding { exchange: name.clone(), destination, routing_key, arguments: Fields::new() },
            true,
        )
        .await?;
    }
    Ok(())
}

async fn declare_parked(link: &Arc<Link>) -> Result<()> {
    link.declare_queue(&Queue::quorum(PARKED, Fields::new()), false).await.map(drop)
}
