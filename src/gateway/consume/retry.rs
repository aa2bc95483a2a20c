//! NACK_ACTION_RETRY: a copy that comes back later, or goes to the dead-letter queue.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use prost::Message as _;

use super::{Held, source::Plan};
use crate::{
    auth::{Access, Verb},
    broker::{Message, Sending},
    gateway::delay::{RETURN_EXCHANGE, RETURN_HEADER},
    model::{
        Failure, Result,
        fields::{self, Fields},
        names, time,
        topology::Queue,
    },
    pb::{self, Reason, internal::RetryNote},
};

const NOTE_HEADER: &str = "x-rabbitgate-retry";
/// The first two would route the copy to other queues; the broker sets the others afresh.
const NOT_COPIED: [&str; 4] = ["CC", "BCC", "x-delivery-count", "x-acquired-count"];

pub(super) struct Policy {
    max_attempts: u32,
    initial_delay: Duration,
    max_delay: Duration,
    dead_letter_queue: String,
}

impl Policy {
    pub fn new(policy: pb::RetryPolicy) -> Result<Self> {
        let delay = |field, value| time::optional_duration(field, value, time::MAX_DELAY);
        let initial_delay =
            delay("retry.initial_delay", policy.initial_delay)?.unwrap_or(Duration::from_secs(1));
        Ok(Self {
            max_attempts: if policy.max_attempts == 0 { 5 } else { policy.max_attempts },
            initial_delay,
            max_delay: delay("retry.max_delay", policy.max_delay)?
                .unwrap_or(initial_delay.max(Duration::from_secs(600))),
            dead_letter_queue: policy.dead_letter_queue,
        })
    }

    pub fn names_its_queue(&self) -> bool {
        !self.dead_letter_queue.is_empty()
    }

    fn delay_after(&self, attempt: u32) -> Duration {
        self.initial_delay.saturating_mul(2u32.saturating_pow(attempt - 1)).min(self.max_delay)
    }
}

/// What an earlier retry noted, if the broker vouches that the gateway wrote it.
pub(super) fn note_of(message: &Message, user: &str) -> Option<RetryNote> {
    RetryNote::decode(message.trusted_header(NOTE_HEADER, user)?).ok()
}

impl RetryNote {
    /// The count starts again in another queue, such as the dead-letter queue.
    pub(super) fn attempt_in(&self, queue: &str) -> u32 {
        if self.queue == queue { self.attempt.max(1) } else { 1 }
    }
}

impl Plan {
    /// Checked against the rules in force.
    pub fn dead_letter_queue(&self) -> Result<String> {
        let policy = &self.options.retry;
        let name = match self.options.origin.name() {
            _ if policy.names_its_queue() => policy.dead_letter_queue.clone(),
            // The broker lets nobody declare a name with its own prefix.
            origin if origin.starts_with("amq.") => format!("dead.{origin}"),
            origin => format!("{origin}.dead"),
        };
        names::check_name("retry.dead_letter_queue", &name)?;
        if name.starts_with(names::REPLY_PREFIX) {
            return Err(Failure::invalid(
                "retry.dead_letter_queue is a reply address, which keeps nothing",
            ));
        }
        if name == self.queue {
            return Err(Failure::invalid(
                "retry.dead_letter_queue is the queue itself, so a failing message would never \
                 leave",
            ));
        }
        let allowed = self
            .consumer
            .call
            .caller
            .grants()?
            .check(self.place.scope(), Access::queue(Verb::Write, &name));
        allowed.map(|()| name).map_err(|failure| failure.during("the dead-letter queue"))
    }

    /// `Ok` once the copy is confirmed, and the original may be acknowledged.
    pub async fn retry(self: Arc<Self>, held: Held, delay: Option<Duration>) -> Result<()> {
        let (gateway, link, policy) =
            (&self.consumer.gateway, &self.place.link, &self.options.retry);
        if link.state().blocked() {
            return Err(link.alarm());
        }
        let asked_at = SystemTime::now();
        let _room = gateway.room_for(&self.consumer.call.tenant, &held).await;
        let (message, user) = (held.load()?.into_owned(), link.user()?);
        let mut note = note_of(&message, &user).unwrap_or_else(|| RetryNote {
            exchange: message.exchange.clone(),
            routing_key: message.routing_key.clone(),
            user_id: message.user_id().map(String::from),
            cc: message.header("CC"),
            raw_fields: message.raw_fields.clone(),
            ..RetryNote::default()
        });
        let attempt = note.attempt_in(&self.queue);
        let exhausted = attempt >= policy.max_attempts;
        (note.queue, note.attempt) = (self.queue.clone(), if exhausted { 1 } else { attempt + 1 });
        let mut marks = fields::table([(NOTE_HEADER, fields::bytes(note.encode_to_vec()))]);
        marks.extend((!exhausted).then(|| (RETURN_HEADER.into(), fields::text(&self.queue))));
        let copy = message.signed(&user, &NOT_COPIED, marks);
        let send = |message: Message| link.publish(Arc::new(message.into()), Sending::default());
        let is_missing = |outcome: &Result<()>| {
            outcome.as_ref().is_err_and(|failure| {
                matches!(failure.reason, Reason::Unroutable | Reason::NotFound)
            })
        };

        if exhausted {
            let dead = copy.kept_for_good().to("", self.dead_letter_queue()?, true);
            let outcome = send(dead.clone()).await;
            if !is_missing(&outcome) {
                return outcome;
            }
            link.declare_queue(&Queue::quorum(&dead.routing_key, Fields::new()), true).await?;
            return send(dead).await;
        }

        let (copy, not_before) = (
            copy.to(RETURN_EXCHANGE, note.routing_key, true),
            asked_at + delay.unwrap_or_else(|| policy.delay_after(attempt)),
        );
        let outcome = send(gateway.delayed(link, &copy, not_before.into()).await?).await;
        if is_missing(&outcome) {
            gateway.delays.forget(link);
            return send(gateway.delayed(link, &copy, not_before.into()).await?).await;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_limit() {
        let policy = Policy::new(pb::RetryPolicy::default()).unwrap();
        assert_eq!(
            [1, 2, 3, 10, 11, u32::MAX].map(|attempt| policy.delay_after(attempt).as_secs()),
            [1, 2, 4, 512, 600, 600]
        );
    }
}
