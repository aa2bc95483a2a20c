//! Ack, Nack and ExtendDeadline: finding each id's channel, here or on another replica.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all, ready},
};
use tokio::{sync::oneshot, time::timeout_at};

use super::{
    ids::{self, Locator},
    unsettled::Ending,
};
use crate::{
    gateway::{Call, Gateway},
    model::{Failure, Result, time},
    pb::{self, NackAction, Reason, internal::forwarded_call},
    telemetry::METRICS,
};

const ANSWER_WAIT: Duration = Duration::from_secs(10);
const IDS_PER_LETTER: usize = 1024;
const MAX_LETTERS: usize = 128;
/// No real id is as long. Longer ones are cut, which leaves them malformed.
const MAX_ID_BYTES: usize = 400;
/// Enough for the largest prefetch.
const MAX_IDS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(super) enum Action {
    End(Ending),
    Retry(Option<Duration>),
    Extend(Duration),
}

pub(super) struct Command {
    pub tags: Vec<u64>,
    pub action: Action,
    pub verdicts: oneshot::Sender<Vec<Result<()>>>,
}

/// One of the three requests.
pub(super) struct Settle {
    pub ack_ids: Vec<String>,
    action: Action,
    /// The request without its ids, for another replica.
    bare: forwarded_call::Call,
    pub partial_success: bool,
}

pub(super) fn stale() -> Failure {
    Failure::new(
        Reason::StaleAck,
        "the delivery is no longer held: its deadline passed, or its channel or stream ended; it \
         may come again",
    )
}

impl Action {
    /// The verdict on a delivery that has already ended.
    pub fn after(self, ending: Ending) -> Result<()> {
        match (self, ending) {
            (_, Ending::Lost) => Err(stale()),
            (Self::Retry(_), Ending::Retried) => Ok(()),
            (Self::End(asked), _) if asked == ending => Ok(()),
            _ => Err(Failure::new(
                Reason::Conflict,
                format!("the delivery was already {ending:?}").to_lowercase(),
            )),
        }
    }

    pub fn count(self, settled: usize) {
        let counter = match self {
            Self::End(Ending::Acked) => &METRICS.acked,
            Self::End(Ending::Rejected) => &METRICS.rejected,
            Self::End(_) => &METRICS.requeued,
            Self::Retry(_) => &METRICS.retried,
            Self::Extend(_) => return,
        };
        counter.inc_by(settled as u64);
    }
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

impl Gateway {
    /// Hands the ids to their channels at once, so calls take effect in the order made. The
    /// future gives the ids that failed, with their places, in order.
    pub(super) fn settle(
        self: &Arc<Self>,
        call: &Call,
        request: Settle,
        may_forward: bool,
    ) -> BoxFuture<'static, Vec<(usize, String, Failure)>> {
        let Settle { mut ack_ids, action, bare, .. } = request;
        let (mut groups, mut failures) =
            (BTreeMap::<&str, (Vec<usize>, Vec<u64>)>::new(), Vec::new());
        for (at, ack_id) in ack_ids.iter().enumerate() {
            match ids::split_tag(ack_id) {
                Ok((attachment, tag)) => {
                    let (places, tags) = groups.entry(attachment).or_default();
                    places.push(at);
                    tags.push(tag);
                }
                Err(failure) => failures.push((at, failure)),
            }
        }

        let (mut answers, mut elsewhere) =
            (Vec::new(), BTreeMap::<Option<String>, Vec<usize>>::new());
        for (attachment, (places, tags)) in groups {
            let all = |failure: Failure| ready(vec![Err(failure); tags.len()]).boxed();
            let verdicts = match Locator::of_attachment(attachment) {
                Err(failure) => all(failure),
                Ok(locator) if locator.replica == self.consumers.replica => {
                    self.settle_here(call, locator.key, tags, action)
                }
                Ok(locator) if may_forward => {
                    elsewhere.entry(locator.address()).or_default().extend(places);
                    continue;
                }
                Ok(_) => all(stale()),
            };
            answers.push(verdicts.map(|verdicts| (places, verdicts)).boxed());
        }
        let letters = elsewhere.iter().flat_map(|(address, places)| {
            places.chunks(IDS_PER_LETTER).map(|places| (address.clone(), places.to_vec()))
        });
        for (count, (address, places)) in letters.enumerate() {
            if count >= MAX_LETTERS {
                let failure = Failure::new(
                    Reason::WrongReplica,
                    "the call names too many other replicas; call again",
                );
                failures.extend(places.into_iter().map(|at| (at, failure.clone())));
                continue;
            }
            let (gateway, call, mut request) = (self.clone(), call.clone(), bare.clone());
            let theirs: Vec<_> = places.iter().map(|at| ack_ids[*at].clone()).collect();
            ids_of(&mut request).into_iter().for_each(|ids| ids.clone_from(&theirs));
            let forwarded = async move {
                let answer = gateway.forward(&call, address, request, stale).await;
                let failed = answer.map(|answer| {
                    answer
                        .failures
                        .into_iter()
                        .map(|failed| (failed.ack_id, failed.failure))
                        .collect::<BTreeMap<_, _>>()
                });
                let verdict = |id| match &failed {
                    Ok(failed) => failed
                        .get(id)
                        .map_or(Ok(()), |failure| Err(failure.clone().unwrap_or_default().into())),
                    Err(failure) => Err(failure.clone()),
                };
                (places, theirs.iter().map(verdict).collect())
            };
            answers.push(forwarded.boxed());
        }

        async move {
            for (places, verdicts) in join_all(answers).await {
                failures.extend(
                    places
                        .into_iter()
                        .zip(verdicts)
                        .filter_map(|(at, verdict): (_, Result<()>)| Some((at, verdict.err()?))),
                );
            }
            failures.sort_by_key(|(at, _)| *at);
            failures
                .into_iter()
                .map(|(at, failure)| (at, std::mem::take(&mut ack_ids[at]), failure))
                .collect()
        }
        .boxed()
    }

    fn settle_here(
        self: &Arc<Self>,
        call: &Call,
        key: &str,
        tags: Vec<u64>,
        action: Action,
    ) -> BoxFuture<'static, Vec<Result<()>>> {
        let (owner, (verdicts, answered)) = (call.caller.owner().clone(), oneshot::channel());
        let count = tags.len();
        let not_yours = move || {
            vec![
                Err(Failure::denied("only the identity that received a delivery can settle it"));
                count
            ]
        };
        match self.consumers.attachments.lock().live.get(key) {
            Some((holder, _)) if *holder != owner => return ready(not_yours()).boxed(),
            Some((_, commands)) => {
                _ = commands.send(Command { tags: tags.clone(), action, verdicts })
            }
            None => drop(verdicts),
        }
        let (gateway, key, deadline) = (self.clone(), key.to_owned(), call.deadline(ANSWER_WAIT));
        async move {
            match timeout_at(deadline, answered).await {
                Ok(Ok(verdicts)) => verdicts,
                Err(_) => {
                    vec![Err(Failure::unknown("the broker has not answered; call again")); count]
                }
                Ok(Err(_)) => match gateway.consumers.attachments.lock().ended.get(&key) {
                    Some((holder, _)) if *holder != owner => not_yours(),
                    Some((_, history)) => {
                        tags.iter().map(|tag| action.after(history.ending(*tag))).collect()
                    }
                    None => vec![Err(stale()); count],
                },
            }
        }
        .boxed()
    }
}
