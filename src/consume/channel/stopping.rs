//! How to stop a channel's deliveries while its client still holds some.
//!
//! A cancel is simplest, but it passes a single active consumer's turn on at once, ahead of the jobs
//! that are still being done. AMQP does not say whether a queue has one.

use std::sync::Arc;

use crate::{consume::plan::Plan, model::Result, pb::QueueType};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stop {
    Cancel,
    /// A classic queue can be made to send nothing more.
    Pause,
    /// A quorum queue with a single active consumer: nobody else could have what still comes.
    Keep,
    /// A quorum queue that sends nothing for now, because the prefetch is used up. Asking it about
    /// its consumers would mark a message as redelivered, so that waits until one comes.
    AskLater,
}

pub async fn choose(plan: Arc<Plan>, has_unhanded: bool) -> Stop {
    let (declarer, queue) = (plan.declarer(), &plan.queue);
    let chosen: Result<_> = async {
        Ok(match declarer.queue_type(queue).await? {
            QueueType::Stream => Stop::Cancel,
            QueueType::Classic | QueueType::Unspecified => Stop::Pause,
            QueueType::Quorum
                if !has_unhanded && declarer.get_queue(queue).await?.ready_messages > 0 =>
            {
                Stop::AskLater
            }
            QueueType::Quorum if declarer.has_single_active_consumer(queue).await? => Stop::Keep,
            QueueType::Quorum => Stop::Cancel,
        })
    }
    .await;
    chosen.unwrap_or(Stop::Cancel)
}
