//! What has been learnt about queues that AMQP does not tell, kept so that it is not asked often.

use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::pb::QueueType;

const QUEUES: usize = 4096;
/// Asking for a queue's type leaves a line in the broker's log.
const TYPE_MEMORY: Duration = Duration::from_mins(10);

pub struct KnownQueues(Mutex<LruCache<String, Known>>);

#[derive(Default, Clone, Copy)]
struct Known {
    kind: Option<(QueueType, Instant)>,
    declared_consumer_timeout: Option<Duration>,
}

impl Default for KnownQueues {
    fn default() -> Self {
        Self(LruCache::new(QUEUES).into())
    }
}

impl KnownQueues {
    fn get(&self, queue: &str) -> Known {
        self.0.lock().get(queue).copied().unwrap_or_default()
    }

    pub fn kind(&self, queue: &str) -> Option<QueueType> {
        self.get(queue)
            .kind
            .filter(|(_, learnt_at)| learnt_at.elapsed() < TYPE_MEMORY)
            .map(|(kind, _)| kind)
    }

    pub fn learn_kind(&self, queue: &str, kind: QueueType) {
        let known = Known { kind: Some((kind, Instant::now())), ..self.get(queue) };
        self.0.lock().insert(queue.into(), known);
    }

    pub fn declared_consumer_timeout(&self, queue: &str) -> Option<Duration> {
        self.get(queue).declared_consumer_timeout
    }

    /// A declaration may have made the queue anew, so it also ends what was known before.
    pub fn declared(&self, queue: &str, consumer_timeout: Option<Duration>) {
        self.0.lock().insert(
            queue.into(),
            Known { kind: None, declared_consumer_timeout: consumer_timeout },
        );
    }

    pub fn forget(&self, queue: &str) {
        self.0.lock().remove(queue);
    }
}
