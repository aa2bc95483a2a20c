use proptest::prelude::*;
use tokio::{sync::oneshot, time::advance};

use super::*;
use crate::{consume::losses::Losses, pb::Reason, seeded};

const DEADLINE: Duration = Duration::from_secs(10);
const RULES: Rules = Rules {
    prefetch: 8,
    max_batch: usize::MAX,
    max_attempts: 3,
    ack_deadline: Some(DEADLINE),
    consumer_timeout: Duration::from_secs(60),
    is_temporary: false,
};

/// Each message is its job's key.
type State = ChannelState<JobKey, ()>;
type Answer = oneshot::Receiver<Vec<Result<()>>>;

fn receive(state: &mut State, tag: u64, key: JobKey, record: Record) {
    let facts =
        JobFacts { key, record, attempt: 1 + record.failed_attempts, ..JobFacts::default() };
    state.receive(tag, key, facts, Instant::now());
}

fn hand_all(state: &mut State) -> Vec<(u64, JobKey)> {
    let next = || {
        let (tag, key) = state.next_to_hand().map(|(tag, job)| (tag, job.message))?;
        state.hand(tag, Instant::now());
        Some((tag, key))
    };
    std::iter::from_fn(next).collect()
}

fn obey(state: &mut State, tag: u64, action: Action) -> Answer {
    let (verdicts, answer) = oneshot::channel();
    state.obey(Command { tags: vec![tag], action, verdicts }, Instant::now());
    answer
}

fn outcomes(state: &mut State) -> Vec<Outcome> {
    let notes = state.effects.drain(..).filter_map(|effect| match effect {
        Effect::Note { outcome, .. } => Some(outcome),
        _ => None,
    });
    notes.collect()
}

#[tokio::test(start_paused = true)]
async fn an_ack_is_answered_only_after_the_round_trip_that_follows_its_frame() {
    let mut state = State::new(RULES);
    (1..=2).for_each(|tag| receive(&mut state, tag, tag, Record::default()));
    hand_all(&mut state);

    let mut first = obey(&mut state, 1, Action::End(Ending::Acked));
    assert_eq!(state.take_frames(), (vec![Settlement::AckThrough(1)], true));
    let mut second = obey(&mut state, 2, Action::End(Ending::Acked));
    assert_eq!(state.take_frames(), (vec![], false));
    assert!(first.try_recv().is_err());

    state.round_trip_ended();
    assert_eq!(first.try_recv().unwrap(), [Ok(())]);
    assert_eq!(state.close().ending(2), Ending::Lost);
    assert_eq!(second.try_recv().unwrap()[0].as_ref().unwrap_err().reason, Reason::OutcomeUnknown);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_takes_a_delivery_back_unless_it_was_extended() {
    let mut state = State::new(RULES);
    (1..=2).for_each(|tag| receive(&mut state, tag, tag, Record::default()));
    hand_all(&mut state);
    obey(&mut state, 2, Action::Extend(2 * DEADLINE));

    advance(DEADLINE).await;
    state.expire(Instant::now());
    assert_eq!(state.take_frames().0, [Settlement::Requeue(1)]);
    assert_eq!(state.next_deadline(), Some(Instant::now() + DEADLINE));
}

#[tokio::test(start_paused = true)]
async fn a_suspect_that_waits_behind_an_overdue_job_is_not_blamed() {
    let (mut state, suspect) = (State::new(RULES), Record { returns: 2, ..Record::default() });
    (1..=2).for_each(|tag| receive(&mut state, tag, tag, suspect));
    for expected in [Outcome::LostAlone, Outcome::LostAmongOthers] {
        assert_eq!(hand_all(&mut state).len(), 1);
        advance(DEADLINE).await;
        state.expire(Instant::now());
        assert_eq!(outcomes(&mut state), [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_whose_copy_fails_leaves_the_delivery_unsettled() {
    let mut state = State::new(RULES);
    receive(&mut state, 1, 1, Record::default());
    hand_all(&mut state);
    let mut answer = obey(&mut state, 1, Action::Retry(None));

    advance(DEADLINE).await;
    state.expire(Instant::now());
    state.copy_finished(1, Err(Failure::unavailable("away")));
    assert_eq!((state.take_frames(), state.with_client()), ((vec![], true), 1));
    state.round_trip_ended();
    assert!(answer.try_recv().unwrap()[0].is_err());
    assert!(state.next_deadline().is_some());
}

proptest! {
    #![proptest_config(seeded(256))]

    /// Each worker takes its jobs in some order, and dies on reaching a poisoned one.
    #[test]
    fn exactly_the_jobs_that_kill_their_workers_are_set_aside(
        poisoned in prop::collection::vec(prop::bool::weighted(0.15), 1..30),
        works_backwards: bool,
    ) {
        let (losses, mut set_aside, mut done) = (Losses::default(), Vec::new(), Vec::new());
        let mut queue: Vec<JobKey> = (0..poisoned.len() as u64).collect();
        for _worker in 0..1000 {
            let mut state = State::new(RULES);
            for (key, tag) in queue.iter().take(RULES.prefetch).zip(1..) {
                receive(&mut state, tag, *key, losses.record_of(*key));
            }
            let mut is_dead = false;
            loop {
                for effect in std::mem::take(&mut state.effects) {
                    match effect {
                        Effect::Note { key, earlier, outcome } => losses.note(key, earlier, outcome),
                        Effect::Copy(order) => {
                            set_aside.push(order.message);
                            state.copy_finished(order.tag, Ok(()));
                        }
                        _ => {}
                    }
                }
                let mut jobs = if is_dead { Vec::new() } else { hand_all(&mut state) };
                if jobs.is_empty() {
                    break;
                }
                works_backwards.then(|| jobs.reverse());
                for (tag, key) in jobs {
                    is_dead |= poisoned[key as usize];
                    if !is_dead {
                        obey(&mut state, tag, Action::End(Ending::Acked));
                        done.push(key);
                    }
                }
                is_dead.then(|| state.prepare_to_close(true, Instant::now()));
            }
            queue.retain(|key| !done.contains(key) && !set_aside.contains(key));
        }
        set_aside.sort_unstable();
        prop_assert_eq!(queue, Vec::<JobKey>::new());
        prop_assert_eq!(set_aside, Vec::from_iter((0..poisoned.len() as u64).filter(|key| poisoned[*key as usize])));
    }
}
