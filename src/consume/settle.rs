//! Ack, Nack and ExtendDeadline: finding each id's channel, here or on another replica.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, future::join_all};

use super::{
    SourceContext,
    ids::{self, Locator},
    registry::Registry,
    settlement::{Action, Ending, stale},
};
use crate::{
    call::Call,
    model::{Failure, Result, time},
    pb::{self, NackAction, Reason, internal::forwarded_call},
    replicas::Replicas,
};

const IDS_PER_LETTER: usize = 1024;
const MAX_LETTERS: usize = 128;
/// No real id is as long. Longer ones are cut, which leaves them malformed.
const MAX_ID_BYTES: usize = 400;
/// Enough for the largest prefetch.
const MAX_IDS: usize = 1 << 16;

pub struct Settler {
    registry: Arc<Registry>,
    replicas: Arc<Replicas>,
}

/// An id that failed, and its place in its call.
pub(super) struct FailedId {
    pub index: usize,
    pub ack_id: String,
    pub failure: Failure,
}

/// A call's ids on one channel.
#[derive(Default)]
struct Group {
    indexes: Vec<usize>,
    tags: Vec<u64>,
}

impl From<FailedId> for pb::SettleFailure {
    fn from(FailedId { ack_id, failure, .. }: FailedId) -> Self {
        Self { ack_id, failure: Some(failure.into()) }
    }
}

/// One of the three requests.
pub(super) struct Settle {
    pub ack_ids: Vec<String>,
    action: Action,
    /// The request without its ids, for another replica.
    bare: forwarded_call::Call,
    pub partial_success: bool,
}

impl Settle {
    /// `None` for a call that is not about ack ids.
    pub fn of(request: &mut forwarded_call::Call) -> Result<Option<Self>> {
        use forwarded_call::Call::{Ack, Extend, Nack};
        let (action, partial_success) = match &*request {
            Ack(ack) => (Action::End(Ending::Acked), ack.return_partial_success),
            Nack(nack) => (nack_action(nack)?, nack.return_partial_success),
            Extend(extend) => {
                let deadline =
                    extend.deadline.ok_or_else(|| Failure::invalid("deadline is not set"))?;
                (
                    Action::Extend(time::duration("deadline", &deadline, time::MAX_TTL)?),
                    extend.return_partial_success,
                )
            }
            _ => return Ok(None),
        };
        let mut ack_ids = ids_of(request).map(std::mem::take).unwrap_or_default();
        for id in ack_ids.iter_mut().filter(|id| id.len() > MAX_ID_BYTES) {
            *id = id.chars().take(20).chain("...".chars()).collect();
        }
        if ack_ids.len() > MAX_IDS {
            return Err(Failure::new(
                Reason::TooLarge,
                format!("ack_ids holds {} ids; the limit is {MAX_IDS}", ack_ids.len()),
            ));
        }
        Ok(Some(Self { ack_ids, action, bare: request.clone(), partial_success }))
    }
}

fn ids_of(request: &mut forwarded_call::Call) -> Option<&mut Vec<String>> {
    match request {
        forwarded_call::Call::Ack(pb::AckRequest { ack_ids, .. })
        | forwarded_call::Call::Nack(pb::NackRequest { ack_ids, .. })
        | forwarded_call::Call::Extend(pb::ExtendDeadlineRequest { ack_ids, .. }) => Some(ack_ids),
        _ => None,
    }
}

fn nack_action(nack: &pb::NackRequest) -> Result<Action> {
    match (nack.action(), time::optional_duration("delay", nack.delay, time::MAX_DELAY)?) {
        (NackAction::Unspecified, _) => {
            Err(Failure::invalid("action must be REQUEUE, RETRY or REJECT"))
        }
        (NackAction::Retry, delay) => Ok(Action::Retry(delay)),
        (_, Some(_)) => Err(Failure::invalid("delay is only for NACK_ACTION_RETRY")),
        (NackAction::Requeue, None) => Ok(Action::End(Ending::Requeued)),
        (NackAction::Reject, None) => Ok(Action::End(Ending::Rejected)),
    }
}

impl Settler {
    pub fn new(context: &SourceContext) -> Self {
        Self { registry: context.registry.clone(), replicas: context.replicas.clone() }
    }

    /// Hands the ids to their channels at once, so calls take effect in the order made. The future
    /// gives the ids that failed, in order.
    pub(super) fn settle(
        &self,
        call: &Call,
        request: Settle,
        may_forward: bool,
    ) -> impl Future<Output = Vec<FailedId>> + use<> {
        let Settle { mut ack_ids, action, bare, .. } = request;
        let (mut groups, mut failures) = (BTreeMap::<&str, Group>::new(), Vec::new());
        for (index, ack_id) in ack_ids.iter().enumerate() {
            match ids::split_tag(ack_id) {
                Ok((channel, tag)) => {
                    let group = groups.entry(channel).or_default();
                    group.indexes.push(index);
                    group.tags.push(tag);
                }
                Err(failure) => failures.push((index, failure)),
            }
        }

        let (mut answers, mut elsewhere) =
            (Vec::new(), BTreeMap::<Option<String>, Vec<usize>>::new());
        for (channel, Group { indexes, tags }) in groups {
            let failure = match Locator::of_channel(channel) {
                Ok(locator) if locator.replica == self.replicas.own_id => {
                    let verdicts = self.registry.settle(call, locator.key, tags, action);
                    answers.push(verdicts.map(|verdicts| (indexes, verdicts)).boxed());
                    continue;
                }
                Ok(locator) if may_forward => {
                    elsewhere.entry(locator.address()).or_default().extend(indexes);
                    continue;
                }
                Ok(_) => stale(),
                Err(failure) => failure,
            };
            failures.extend(indexes.into_iter().map(|index| (index, failure.clone())));
        }

        let letters = elsewhere.iter().flat_map(|(address, indexes)| {
            indexes.chunks(IDS_PER_LETTER).map(move |indexes| (address, indexes.to_vec()))
        });
        for (count, (address, indexes)) in letters.enumerate() {
            if count >= MAX_LETTERS {
                let failure = Failure::new(
                    Reason::WrongReplica,
                    "the call names too many other replicas; call again",
                );
                failures.extend(indexes.into_iter().map(|index| (index, failure.clone())));
                continue;
            }
            let theirs = indexes.iter().map(|index| ack_ids[*index].clone()).collect();
            let verdicts =
                forward(self.replicas.clone(), call.clone(), address.clone(), bare.clone(), theirs);
            answers.push(verdicts.map(|verdicts| (indexes, verdicts)).boxed());
        }

        async move {
            for (indexes, verdicts) in join_all(answers).await {
                failures.extend(
                    indexes
                        .into_iter()
                        .zip(verdicts)
                        .filter_map(|(index, verdict)| Some((index, verdict.err()?))),
                );
            }
            failures.sort_by_key(|(index, _)| *index);
            let named = |(index, failure): (usize, _)| FailedId {
                index,
                ack_id: std::mem::take(&mut ack_ids[index]),
                failure,
            };
            failures.into_iter().map(named).collect()
        }
    }
}

/// Each id's verdict from the replica at that address.
async fn forward(
    replicas: Arc<Replicas>,
    call: Call,
    address: Option<String>,
    mut request: forwarded_call::Call,
    ack_ids: Vec<String>,
) -> Vec<Result<()>> {
    ids_of(&mut request).into_iter().for_each(|ids| ids.clone_from(&ack_ids));
    let failures = match replicas.forward(&call, address, request, stale).await {
        Ok(answer) => answer.failures,
        Err(failure) => return vec![Err(failure); ack_ids.len()],
    };
    let failed: BTreeMap<_, _> = failures
        .into_iter()
        .map(|failed| (failed.ack_id, failed.failure.unwrap_or_default()))
        .collect();
    ack_ids
        .iter()
        .map(|id| failed.get(id).map_or(Ok(()), |failure| Err(failure.clone().into())))
        .collect()
}
