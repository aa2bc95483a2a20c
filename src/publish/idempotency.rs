//! One identity's recent idempotency keys, as a state machine with no I/O. Only successes are
//! remembered.

use std::collections::HashMap;

use prost::Message;
use tokio::sync::oneshot;

use crate::{
    model::{Digest, Failure, Result, digest, names},
    pb::{PublishRequest, PublishResponse, Reason, amqp_message::Body},
    quota::{Budget, RecentKeys},
};

/// About what a remembered response holds on the heap: its message id.
const RESPONSE_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Keyed {
    key: Digest,
    content: Digest,
}

pub(super) struct Idempotency {
    capacity: usize,
    under_way: HashMap<Digest, UnderWay>,
    succeeded: RecentKeys<Success>,
}

struct UnderWay {
    content: Digest,
    repeats: Vec<oneshot::Sender<Result<PublishResponse>>>,
}

struct Success {
    content: Digest,
    response: PublishResponse,
}

pub(super) enum Claim {
    /// The caller publishes, and must then [`Idempotency::finish`].
    First,
    /// Gets the first one's outcome.
    Repeat(oneshot::Receiver<Result<PublishResponse>>),
}

impl Keyed {
    pub fn of(request: &PublishRequest, owner: &str) -> Result<Option<Self>> {
        if request.idempotency_key.is_empty() {
            return Ok(None);
        }
        names::check_short("idempotency_key", &request.idempotency_key)?;
        // A body of bytes is shared by the clone, and hashed where it is.
        let mut rest = request.clone();
        let data = match rest.message.as_mut().and_then(|message| message.body.as_mut()) {
            Some(Body::Data(data)) => std::mem::take(data),
            _ => Default::default(),
        };
        Ok(Some(Self {
            key: digest(&[owner.as_bytes(), request.idempotency_key.as_bytes()]),
            content: digest(&[&rest.encode_to_vec(), &data]),
        }))
    }

    /// The same on every replica, so that consumers can deduplicate across them.
    pub fn message_id(&self) -> String {
        names::hex_id(self.key)
    }
}

fn as_duplicate(response: &PublishResponse) -> PublishResponse {
    PublishResponse { duplicate: true, ..response.clone() }
}

impl Idempotency {
    pub fn new(capacity: usize, budget: &Budget) -> Self {
        Self {
            capacity,
            under_way: HashMap::new(),
            succeeded: RecentKeys::new(budget, RESPONSE_BYTES),
        }
    }

    pub fn claim(&mut self, Keyed { key, content }: Keyed) -> Result<Claim> {
        let (answer, answered) = oneshot::channel();
        match (self.succeeded.get(&key), self.under_way.get_mut(&key)) {
            (Some(success), _) if success.content == content => {
                let _ = answer.send(Ok(as_duplicate(&success.response)));
            }
            (None, Some(first)) if first.content == content => first.repeats.push(answer),
            (None, None) => {
                self.under_way.insert(key, UnderWay { content, repeats: Vec::new() });
                return Ok(Claim::First);
            }
            _ => {
                let cause = "idempotency_key was used recently for a request with other content";
                return Err(Failure::new(Reason::Conflict, cause));
            }
        }
        Ok(Claim::Repeat(answered))
    }

    pub fn finish(&mut self, Keyed { key, content }: Keyed, outcome: &Result<PublishResponse>) {
        for repeat in self.under_way.remove(&key).into_iter().flat_map(|first| first.repeats) {
            let _ = repeat.send(outcome.as_ref().map(as_duplicate).map_err(Failure::clone));
        }
        if let Ok(response) = outcome {
            self.succeeded.insert(
                key,
                Success { content, response: response.clone() },
                self.capacity,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{quota::Limit, seeded};

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_key_is_published_once_until_it_fails_and_repeats_share_the_outcome(
            steps in prop::collection::vec((0..3u8, 0..2u8, prop::option::of(any::<bool>())), 0..60),
        ) {
            let mut keys = Idempotency::new(10, &Budget::alone(Limit::NONE));
            let (mut first, mut done, mut repeats) = (HashMap::new(), HashMap::new(), Vec::new());
            for (key, content, ending) in steps {
                let keyed = |content| Keyed { key: [key; 16], content: [content; 16] };
                let Some(succeeds) = ending else {
                    let known = first.get(&key).or(done.get(&key)).copied();
                    match keys.claim(keyed(content)) {
                        Ok(Claim::First) => prop_assert_eq!(known.or(first.insert(key, content)), None),
                        Ok(Claim::Repeat(mut answer)) => {
                            prop_assert_eq!(known, Some(content));
                            match done.contains_key(&key) {
                                true => prop_assert!(answer.try_recv().unwrap().unwrap().duplicate),
                                false => repeats.push((key, answer)),
                            }
                        }
                        Err(_) => prop_assert_eq!(known, Some(1 - content)),
                    }
                    continue;
                };
                let Some(content) = first.remove(&key) else { continue };
                keys.finish(keyed(content), &succeeds.then(PublishResponse::default).ok_or(Failure::unknown("lost")));
                done.extend(succeeds.then_some((key, content)));
                for (_, mut answer) in repeats.extract_if(.., |(awaited, _)| *awaited == key) {
                    prop_assert_eq!(answer.try_recv().unwrap().is_ok(), succeeds);
                }
            }
        }
    }
}
