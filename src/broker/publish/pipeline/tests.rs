use std::collections::HashMap;

use futures_util::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::{
    broker::{Sending, Verdict},
    seeded,
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A pipeline whose confirms are known by their messages' bodies.
struct Bench {
    pipeline: Pipeline<usize>,
    verdicts: Vec<Verdict>,
    sent: Vec<usize>,
    confirms: HashMap<usize, Result<bool>>,
}

impl Bench {
    fn new(is_shared: bool) -> Self {
        let mut bench = Self {
            pipeline: Pipeline::new(),
            verdicts: vec![],
            sent: vec![],
            confirms: HashMap::new(),
        };
        bench.open(is_shared);
        bench
    }

    fn open(&mut self, is_shared: bool) {
        let facts = ChannelFacts { user: "guest".into(), frame_max: 131_072, is_shared };
        self.pipeline.opened(facts, Instant::now());
    }

    fn publish(&mut self, count: usize, fence: Option<&Fence>) {
        for _ in 0..count {
            let body = self.verdicts.len().to_be_bytes().to_vec().into();
            let message =
                Message::new(Default::default(), Default::default(), 0, body).to("x", "k", true);
            let sending = Sending { deadline: None, fence: fence.cloned() };
            let (request, verdict) =
                Request::new(Arc::new(message.into()), sending, Instant::now());
            self.pipeline.enqueue(request);
            self.verdicts.push(verdict);
        }
    }

    fn send(&mut self) -> Progress {
        self.pipeline.send(Instant::now(), |outgoing| {
            Ok(*self
                .sent
                .push_mut(usize::from_be_bytes(outgoing.message.body[..].try_into().unwrap())))
        })
    }

    fn send_past_the_trial(&mut self) {
        assert_eq!(self.send(), Progress::SentOnTrial);
        self.pipeline.trial_survived();
        self.send();
    }

    fn poll(
        confirms: &mut HashMap<usize, Result<bool>>,
    ) -> impl FnMut(&mut usize) -> Option<Result<Confirm>> {
        |number| Some(confirms.remove(number)?.map(|acked| Confirm { acked, some_return: None }))
    }

    fn take_confirms(&mut self) -> Result<()> {
        self.pipeline.take_confirms(Instant::now(), Self::poll(&mut self.confirms))
    }

    fn tick(&mut self, is_blocked: bool) -> Result<()> {
        self.pipeline.tick(Instant::now(), is_blocked, TIMEOUT, Self::poll(&mut self.confirms))
    }

    fn close(&mut self, cause: Failure) {
        self.pipeline.closed(cause, Instant::now(), Self::poll(&mut self.confirms));
    }

    /// `None` while it has no answer, and the unspecified reason for OK.
    fn answer(&mut self, number: usize) -> Option<Reason> {
        let verdict =
            tokio::task::coop::unconstrained(&mut self.verdicts[number]).now_or_never()?;
        Some(verdict.map_or_else(|failure| failure.reason, |()| Reason::Unspecified))
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_exchange_fails_the_first_publish_and_sends_no_other() {
    let mut bench = Bench::new(false);
    bench.publish(3, None);
    assert_eq!((bench.send(), bench.send()), (Progress::SentOnTrial, Progress::None));
    bench.close(Failure::not_found("no exchange"));
    assert_eq!([0, 1, 2].map(|number| bench.answer(number)), [Some(Reason::NotFound); 3]);
    assert_eq!(bench.sent, [0]);
}

#[tokio::test(start_paused = true)]
async fn a_shared_connection_never_gets_enough_to_stall_it() {
    for (is_shared, expected) in [(true, CREDIT_SAFE_WINDOW), (false, 800)] {
        let mut bench = Bench::new(is_shared);
        bench.publish(800, None);
        bench.send_past_the_trial();
        assert_eq!(bench.sent.len(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stuck_confirm_holds_up_no_other_and_ends_the_channel_at_the_timeout() {
    let mut bench = Bench::new(false);
    bench.publish(2, None);
    bench.send_past_the_trial();
    bench.confirms.insert(1, Ok(true));

    tokio::time::advance(LATE).await;
    bench.tick(false).unwrap();
    assert_eq!((bench.answer(0), bench.answer(1)), (None, Some(Reason::Unspecified)));

    tokio::time::advance(TIMEOUT).await;
    let cause = bench.tick(false).unwrap_err();
    bench.close(cause);
    assert_eq!(bench.answer(0), Some(Reason::OutcomeUnknown));
}

#[tokio::test(start_paused = true)]
async fn an_alarm_answers_within_a_second_and_does_not_use_up_the_confirm_timeout() {
    let mut bench = Bench::new(false);
    bench.publish(1, None);
    bench.publish(1, Some(&Fence::default()));
    bench.send_past_the_trial();
    bench.tick(true).unwrap();

    tokio::time::advance(ALARM_GRACE).await;
    bench.tick(true).unwrap();
    assert_eq!((bench.answer(0), bench.answer(1)), (Some(Reason::OutcomeUnknown), None));

    tokio::time::advance(2 * TIMEOUT).await;
    bench.tick(true).unwrap();
    bench.tick(false).unwrap();
}

#[tokio::test(start_paused = true)]
async fn only_a_typed_topic_refusal_puts_keys_on_trial() {
    let mut bench = Bench::new(false);
    bench.close(Failure::not_found("no exchange 'x access to topic'"));
    assert!(!bench.pipeline.doubts_keys(Instant::now()));

    bench.open(false);
    bench.close(Failure { fault: Some(Fault::TopicPermission), ..Failure::denied("refused") });
    assert!(bench.pipeline.doubts_keys(Instant::now()));
    assert!(!bench.pipeline.doubts_keys(Instant::now() + KEY_DOUBT));
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn every_publish_is_sent_once_in_order_and_told_the_truth(
        steps in prop::collection::vec((0..7u8, any::<prop::sample::Index>()), 0..120),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let (mut bench, mut truth) = (Bench::new(false), HashMap::new());
            for (step, which) in steps {
                let outcome = match step {
                    0 => {
                        bench.publish(3, None);
                        Ok(())
                    }
                    1 => {
                        bench.send();
                        Ok(())
                    }
                    2 => {
                        bench.pipeline.trial_survived();
                        Ok(())
                    }
                    3 | 4 if !bench.sent.is_empty() => {
                        let number = *which.get(&bench.sent);
                        truth.entry(number).or_insert_with(|| {
                            bench.confirms.insert(number, Ok(step == 3));
                            step == 3
                        });
                        bench.take_confirms()
                    }
                    5 => {
                        tokio::time::advance(Duration::from_secs(11)).await;
                        bench.tick(false)
                    }
                    _ => Err(Failure::unavailable("lost")),
                };
                if let Err(cause) = outcome {
                    bench.close(cause);
                    bench.open(false);
                }
            }
            bench.close(Failure::unavailable("lost"));
            bench.pipeline.refuse_waiting(|| Failure::unavailable("unsent"), |_| true);

            assert!(bench.sent.is_sorted_by(|a, b| a < b));
            for number in 0..bench.verdicts.len() {
                match bench.answer(number).unwrap() {
                    Reason::Unspecified => assert_eq!(truth.get(&number), Some(&true)),
                    Reason::Rejected => assert_eq!(truth.get(&number), Some(&false)),
                    Reason::OutcomeUnknown => assert!(bench.sent.contains(&number)),
                    _ => assert!(!bench.sent.contains(&number)),
                }
            }
        });
    }
}
