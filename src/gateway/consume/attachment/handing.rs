//! Giving the client the deliveries that are waiting.

use tokio::time::Instant;

use super::{Attachment, settling::Waiter};
use crate::{
    gateway::consume::{delivery, output::Room, unsettled::Ending},
    model::Result,
    pb::{ConsumeStreamResponse, Delivery},
    telemetry::METRICS,
};

/// Larger responses gain nothing, and make the client wait longer for the first delivery.
const FULL_RESPONSE: usize = 256 << 10;

impl Attachment<'_> {
    /// Sends one response with as many as are ready and fit.
    pub(super) fn hand_over(&mut self, room: Room) -> Result<()> {
        let plan = self.source.plan.clone();
        let (options, now) = (&plan.options, Instant::now());
        let prefix = plan.consumer.with_address(&self.key);
        self.gathering.reset();
        let (mut deliveries, mut bytes) = (Vec::<Delivery>::new(), 0);
        while deliveries.len() < options.max_batch
            && bytes < FULL_RESPONSE
            && self.table.handed() < options.prefetch.into()
        {
            let Some((tag, entry)) = self.table.next_waiting() else { break };
            let message = entry.held.load()?;
            let mut delivery = Delivery {
                ack_id: if options.auto_ack { String::new() } else { format!("{prefix}.{tag}") },
                redelivered: entry.redelivered,
                stream_offset: entry.stream_offset,
                source: self.source.key.clone(),
                ..delivery::describe(&message, &plan, self.subscription.user())
            };
            let duplicates = self.source.deduplicator.as_ref();
            let duplicate_key =
                duplicates.and_then(|duplicates| duplicates.key(&message, &delivery.routing_key));
            if duplicates
                .zip(duplicate_key)
                .is_some_and(|(duplicates, key)| duplicates.has_seen(&key))
            {
                self.table.settle(tag, Ending::Acked);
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
                if options.single_response {
                    self.bytes_left = 0;
                    plan.consumer.draining.cancel();
                }
                break;
            }
            bytes += size;
            deliveries.push(delivery);

            entry.duplicate_key = duplicate_key;
            let latest = entry.received_at + plan.place.profile.settings.consumer_timeout;
            entry.deadline = options.ack_deadline.map(|deadline| latest.min(now + deadline));
            self.deadlines.extend(entry.deadline.map(|deadline| (deadline, tag)));
            self.table.hand(tag);
            if options.auto_ack {
                self.end(tag, Ending::Acked);
                METRICS.acked.inc();
            }
        }
        if options.single_response {
            self.bytes_left = self.bytes_left.saturating_sub(bytes);
        }
        if !deliveries.is_empty() {
            METRICS.deliveries.inc_by(deliveries.len() as u64);
            let response = ConsumeStreamResponse { deliveries, ..Default::default() };
            match options.auto_ack {
                // At most once: the broker has the acks before the client has the messages.
                true => self.waiting.push(Waiter::Delivery(response.into(), room)),
                false => plan.consumer.output.send(response, room),
            }
        }
        Ok(())
    }
}
