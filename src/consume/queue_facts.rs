//! What a source has to find out about its queue before it starts.

use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::plan::Plan;
use crate::{
    broker::{Arrival, Owner, Settlement, SubscriptionSpec},
    model::{fields, topology::STREAM_OFFSET},
};

const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// How long the last chunk of a stream may take to start, to go on, and to end.
const FIRST_MESSAGE_WAIT: Duration = Duration::from_millis(200);
const NEXT_MESSAGE_WAIT: Duration = Duration::from_millis(30);
const LAST_CHUNK_WAIT: Duration = Duration::from_millis(500);

/// How long the broker lets a delivery stay unsettled. AMQP does not say, so a queue's own setting
/// is known only through the management API, or from having declared it.
pub async fn consumer_timeout(plan: &Plan) -> Duration {
    let (vhost, profile) = (&plan.target.vhost, &plan.target.profile);
    let listed = match profile.management.is_some() && !plan.is_temporary() {
        true => timeout(ANSWER_WAIT, vhost.management.consumer_timeout(&plan.queue)).await.ok(),
        false => None,
    };
    let own = listed
        .and_then(Result::ok)
        .unwrap_or_else(|| plan.declarer().declared_consumer_timeout(&plan.queue));
    let is_obeyed =
        vhost.connector.versions().is_none_or(|(oldest, _)| oldest.has_queue_consumer_timeouts());
    own.filter(|_| is_obeyed).unwrap_or(profile.settings.consumer_timeout)
}

/// The offset that a stream's next message will have, so that "next" can mean the same after a
/// reconnect. `None` for a stream that is empty, or so busy that a delivery will soon tell.
pub async fn next_offset(plan: &Plan, owner: &Owner) -> Option<i64> {
    let spec = reading(plan, "last", 1000);
    let mut last_chunk = plan.target.vhost.subscriber.subscribe(owner, spec).await.ok()?;
    let (give_up_at, mut wait, mut next) =
        (Instant::now() + LAST_CHUNK_WAIT, FIRST_MESSAGE_WAIT, None);
    while let Ok(arrival) = timeout_at(Instant::now() + wait, last_chunk.next()).await {
        let Arrival::Delivery(incoming) = arrival else { return None };
        last_chunk.settle(Settlement::Ack(incoming.tag));
        (wait, next) =
            (NEXT_MESSAGE_WAIT, Some(incoming.message.header(STREAM_OFFSET)?.as_integer()? + 1));
        if Instant::now() > give_up_at {
            return None;
        }
    }
    last_chunk.close().await;
    next
}

/// Offsets also skip where a stream keeps records of its own, so a gap alone does not show a loss.
pub async fn still_holds(plan: &Plan, offset: i64) -> bool {
    // The reader's own connection is not being read meanwhile, so it could not answer.
    let owner = Owner::Alone(plan.stream.call.owner().clone());
    let first_offset = async {
        let subscriber = &plan.target.vhost.subscriber;
        let mut reader = subscriber.subscribe(&owner, reading(plan, "first", 1)).await.ok()?;
        let Arrival::Delivery(first) = reader.next().await else { return None };
        reader.close().await;
        first.message.header(STREAM_OFFSET)?.as_integer()
    };
    timeout(ANSWER_WAIT, first_offset).await.ok().flatten().is_some_and(|first| first <= offset)
}

fn reading(plan: &Plan, position: &str, prefetch: u16) -> SubscriptionSpec {
    let arguments = fields::table([(STREAM_OFFSET, fields::text(position))]);
    SubscriptionSpec { arguments, ..SubscriptionSpec::plain(&plan.queue, prefetch) }
}
