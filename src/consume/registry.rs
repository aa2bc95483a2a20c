//! This replica's source channels, by the part of an ack id that names one.

use std::{collections::HashMap, sync::Arc, time::Duration};

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout_at,
};

use super::settlement::{Action, Command, History, stale};
use crate::{
    call::Call,
    model::{Failure, Result},
};

const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// Ended channels whose settlements are still remembered.
const REMEMBERED_CHANNELS: usize = 4096;

pub struct Registry(Mutex<Channels>);

struct Channels {
    live: HashMap<String, Owned<mpsc::UnboundedSender<Command>>>,
    ended: LruCache<String, Owned<History>>,
}

struct Owned<T> {
    owner: Arc<str>,
    value: T,
}

impl Default for Registry {
    fn default() -> Self {
        Self(Channels { live: HashMap::new(), ended: LruCache::new(REMEMBERED_CHANNELS) }.into())
    }
}

impl Registry {
    pub fn open(&self, key: &str, owner: &Arc<str>) -> mpsc::UnboundedReceiver<Command> {
        let (value, commands) = mpsc::unbounded_channel();
        self.0.lock().live.insert(key.into(), Owned { owner: owner.clone(), value });
        commands
    }

    /// From now on, and for the commands that are still queued, the history answers.
    pub fn close(&self, key: &str, history: History) {
        let mut channels = self.0.lock();
        if let Some((key, Owned { owner, .. })) = channels.live.remove_entry(key) {
            channels.ended.insert(key, Owned { owner, value: history });
        }
    }

    /// Queues the command at once, so calls take effect in the order made.
    pub fn settle(
        self: &Arc<Self>,
        call: &Call,
        key: &str,
        tags: Vec<u64>,
        action: Action,
    ) -> impl Future<Output = Vec<Result<()>>> + use<> {
        let (owner, (verdicts, answered)) = (call.owner().clone(), oneshot::channel());
        let live_owner = self.0.lock().live.get(key).map(|live| {
            if live.owner == owner {
                let _ = live.value.send(Command { tags: tags.clone(), action, verdicts });
            }
            live.owner.clone()
        });

        let (registry, key, deadline) = (self.clone(), key.to_owned(), call.deadline(ANSWER_WAIT));
        async move {
            let failure = match timeout_at(deadline, answered).await {
                Ok(Ok(verdicts)) => return verdicts,
                Err(_) => Failure::unknown("the broker has not answered; call again"),
                Ok(Err(_)) => {
                    let mut channels = registry.0.lock();
                    let ended = channels.ended.get(&key);
                    match (ended, live_owner.as_ref().or(ended.map(|ended| &ended.owner))) {
                        (_, Some(holder)) if *holder != owner => Failure::denied(
                            "only the identity that received a delivery can settle it",
                        ),
                        (Some(ended), _) => {
                            return tags
                                .iter()
                                .map(|tag| action.after(ended.value.ending(*tag)))
                                .collect();
                        }
                        (None, _) => stale(),
                    }
                }
            };
            vec![Err(failure); tags.len()]
        }
    }
}
