//! Gives the client the deliveries that are waiting.

use tokio::time::Instant;

use super::state::ChannelState;
use crate::{
    consume::{
        delivery, duplicates::Deduplicator, output::Slot, plan::Plan, settlement::Ending,
        spill::Held,
    },
    model::Result,
    pb::{ConsumeStreamResponse, Delivery},
    telemetry::METRICS,
};

/// Larger responses gain nothing, and make the client wait longer for the first delivery.
const FULL_RESPONSE: usize = 256 << 10;

pub type State = ChannelState<Held, Box<(ConsumeStreamResponse, Slot)>>;

pub struct Dispatcher {
    /// Names the channel in ack ids.
    pub key: String,
    /// The user that the channel's connection logged in as.
    pub user: String,
    /// What one response may still hold. Only a Pull ever uses it up.
    pub bytes_left: usize,
}

impl Dispatcher {
    /// Sends one response with as many as are ready and fit.
    pub async fn hand_over(
        &mut self,
        state: &mut State,
        plan: &Plan,
        duplicates: Option<&Deduplicator>,
        mut slot: Slot,
    ) -> Result<()> {
        let (options, now, prefix) =
            (&plan.options, Instant::now(), plan.stream.with_address(&self.key));
        let (mut deliveries, mut bytes, mut is_full) = (Vec::<Delivery>::new(), 0, false);

        while deliveries.len() < options.max_batch
            && let Some((tag, job)) = state.next_to_hand()
            && (deliveries.is_empty() || bytes + job.message.size() <= FULL_RESPONSE)
        {
            let message = job.message.load().await?;
            let mut delivery = Delivery {
                ack_id: if options.auto_ack { String::new() } else { format!("{prefix}.{tag}") },
                attempt: job.facts.attempt,
                redelivered: job.facts.redelivered,
                stream_offset: job.facts.stream_offset,
                source: plan.key.clone(),
                ..delivery::describe(&message, plan, &self.user)
            };
            let duplicate_key =
                duplicates.and_then(|seen| seen.key(&message, &delivery.routing_key));
            if duplicates.zip(duplicate_key).is_some_and(|(seen, key)| seen.contains(&key)) {
                state.end(tag, Ending::Acked);
                continue;
            }

            let (mut size, limit) = (delivery::size(&delivery), options.max_response_bytes);
            if size > limit {
                let failure = delivery::too_large(&message, size, limit);
                match (options.auto_ack, deliveries.is_empty()) {
                    (true, true) => return Err(failure),
                    (true, false) => break,
                    (false, _) => delivery::cut_down(&mut delivery, failure, limit),
                }
                size = delivery::size(&delivery);
            }
            if bytes + size > self.bytes_left && (bytes > 0 || self.bytes_left < limit) {
                is_full = true;
                break;
            }

            bytes += size;
            deliveries.push(delivery);
            job.duplicate_key = duplicate_key;
            state.hand(tag, now);
            if options.auto_ack {
                state.end(tag, Ending::Acked);
                METRICS.acked.inc();
                duplicates.zip(duplicate_key).into_iter().for_each(|(seen, key)| seen.record(key));
            }
        }

        if options.single_response {
            self.bytes_left = if is_full { 0 } else { self.bytes_left.saturating_sub(bytes) };
            is_full.then(|| plan.stream.draining.cancel());
        }
        if !deliveries.is_empty() {
            METRICS.deliveries.inc_by(deliveries.len() as u64);
            slot.cover(bytes);
            let response = ConsumeStreamResponse { deliveries, ..Default::default() };
            match options.auto_ack {
                true => state.respond_after_acks(Box::new((response, slot))),
                false => plan.stream.output.send(response, slot),
            }
        }
        Ok(())
    }
}
