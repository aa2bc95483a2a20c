//! One identity's recent idempotency keys. Only successes are remembered.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::{
    model::{Digest, Failure, Result, Window, digest, names},
    pb::{PublishRequest, PublishResponse, Reason},
};

type Outcome = Option<Result<PublishResponse>>;

pub(super) struct Keyed {
    key: Digest,
    content: Digest,
}

impl Keyed {
    pub fn of(request: &PublishRequest, owner: &str) -> Result<Option<Self>> {
        let key = request.idempotency_key.as_str();
        if key.is_empty() {
            return Ok(None);
        }
        names::check_short("idempotency_key", key)?;
        Ok(Some(Self {
            key: digest(&[owner.as_bytes(), key.as_bytes()]),
            content: digest(&[&request.encode_to_vec()]),
        }))
    }

    /// The same on every replica, so that consumers can deduplicate across them.
    pub fn message_id(&self) -> String {
        names::hex_id(self.key)
    }
}

pub struct Idempotency(Arc<Mutex<Keys>>);

struct Keys {
    capacity: usize,
    under_way: HashMap<Digest, (Digest, watch::Receiver<Outcome>)>,
    succeeded: Window<Digest, (Digest, PublishResponse)>,
}

pub(super) enum Claim<F> {
    First(First),
    Repeat(F),
}

/// The right to publish under a key. Dropping it frees the key.
pub(super) struct First {
    keyed: Keyed,
    keys: Arc<Mutex<Keys>>,
    outcome: watch::Sender<Outcome>,
}

impl Idempotency {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(
            Keys { capacity, under_way: HashMap::new(), succeeded: Window::default() }.into(),
        ))
    }

    pub(super) fn claim(
        &self,
        keyed: Keyed,
    ) -> Result<Claim<impl Future<Output = Result<PublishResponse>> + use<>>> {
        let mut keys = self.0.lock();
        let succeeded = keys
            .succeeded
            .get(&keyed.key)
            .map(|(content, response)| (*content, watch::channel(Some(Ok(response.clone()))).1));
        match succeeded.or_else(|| keys.under_way.get(&keyed.key).cloned()) {
            Some((content, _)) if content != keyed.content => Err(Failure::new(
                Reason::Conflict,
                "idempotency_key was used recently for a request with other content",
            )),
            Some((_, mut first)) => Ok(Claim::Repeat(async move {
                let outcome =
                    first.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
                let abandoned = || {
                    Err(Failure::unavailable(
                        "the first call with this idempotency_key left before anything was sent",
                    ))
                };
                outcome
                    .unwrap_or_else(abandoned)
                    .map(|response| PublishResponse { duplicate: true, ..response })
            })),
            None => {
                let (outcome, awaited) = watch::channel(None);
                keys.under_way.insert(keyed.key, (keyed.content, awaited));
                Ok(Claim::First(First { keyed, keys: self.0.clone(), outcome }))
            }
        }
    }
}

impl First {
    pub fn finish(self, outcome: Result<PublishResponse>) -> Result<PublishResponse> {
        if let Ok(response) = &outcome {
            let Keys { capacity, succeeded, .. } = &mut *self.keys.lock();
            succeeded.insert(self.keyed.key, (self.keyed.content, response.clone()), *capacity);
        }
        self.outcome.send_replace(Some(outcome.clone()));
        outcome
    }
}

impl Drop for First {
    fn drop(&mut self) {
        self.keys.lock().under_way.remove(&self.keyed.key);
    }
}
