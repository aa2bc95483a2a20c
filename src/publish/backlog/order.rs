//! Which of a backlog's messages to send, and when: a state machine with no I/O.
//!
//! Messages go in order and pipelined. Each exchange is a line of its own, as is each queue on the
//! default exchange. When a message fails for the time being, its line halts until nothing of it is
//! in flight, and after a pause starts again from its oldest message. The other lines go on.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    broker::Fence,
    model::{Failure, Fault, Result},
    pb::{Reason, internal::Publication},
};

const PAUSE: Duration = Duration::from_millis(250);
/// A message that is alone in flight when the connection ends this often in a row is the cause.
const LOSSES_TO_BLAME: u32 = 5;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum LineName {
    Exchange(String),
    Queue(String),
}

pub struct Order<T> {
    /// By place in the backlog.
    ready: BTreeMap<u64, Entry<T>>,
    lines: HashMap<LineName, Line<T>>,
    resumptions: VecDeque<(Instant, LineName)>,
    next_place: u64,
    in_flight: usize,
    suspect_in_flight: bool,
    /// Suspicions from before the latest culprit was found count for nothing.
    culprits_found: u32,
}

struct Line<T> {
    in_flight: usize,
    fence: Fence,
    /// Set while it is halted: the messages that wait for it to resume.
    held: Option<Vec<Entry<T>>>,
}

pub struct Entry<T> {
    pub message: T,
    place: u64,
    line: LineName,
    suspicion: Option<Suspicion>,
    is_alone: bool,
}

/// It was in flight when a connection ended, so it goes alone until it is known not to be why.
#[derive(Clone, Copy)]
struct Suspicion {
    losses_alone: u32,
    culprits_found: u32,
}

impl LineName {
    pub fn of(publication: &Publication) -> Self {
        match publication.exchange.as_str() {
            "" => Self::Queue(publication.routing_key.clone()),
            exchange => Self::Exchange(exchange.into()),
        }
    }
}

impl<T> Order<T> {
    pub fn new() -> Self {
        Self {
            ready: BTreeMap::new(),
            lines: HashMap::new(),
            resumptions: VecDeque::new(),
            next_place: 0,
            in_flight: 0,
            suspect_in_flight: false,
            culprits_found: 0,
        }
    }

    pub fn push(&mut self, line: LineName, message: T) {
        let place = self.next_place;
        self.next_place += 1;
        self.ready.insert(place, Entry { message, place, line, suspicion: None, is_alone: false });
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.lines.is_empty()
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.resumptions.front().map(|(at, _)| *at)
    }

    /// The next to send, and the fence to send it under. It must come back to [`Self::finish`].
    pub fn next(&mut self, now: Instant) -> Option<(Entry<T>, Fence)> {
        while let Some((_, name)) = self.resumptions.pop_front_if(|(at, _)| *at <= now) {
            let held = self.lines.remove(&name).and_then(|line| line.held).unwrap_or_default();
            self.ready.extend(held.into_iter().map(|entry| (entry.place, entry)));
        }
        while !self.suspect_in_flight {
            let first = self.ready.first_entry()?;
            if let Some(held) =
                self.lines.get_mut(&first.get().line).and_then(|line| line.held.as_mut())
            {
                held.push(first.remove());
                continue;
            }
            let suspicion =
                first.get().suspicion.filter(|own| own.culprits_found == self.culprits_found);
            if suspicion.is_some() && self.in_flight > 0 {
                break;
            }
            let entry = Entry { suspicion, is_alone: suspicion.is_some(), ..first.remove() };
            let new_line = || Line { in_flight: 0, fence: Fence::default(), held: None };
            let line = self.lines.entry(entry.line.clone()).or_insert_with(new_line);
            line.in_flight += 1;
            (self.in_flight, self.suspect_in_flight) = (self.in_flight + 1, entry.is_alone);
            return Some((entry, line.fence.clone()));
        }
        None
    }

    /// Returns the message once it is done with: confirmed, or refused for good.
    pub fn finish(
        &mut self,
        mut entry: Entry<T>,
        mut outcome: Result<()>,
        now: Instant,
    ) -> Option<(T, Result<()>)> {
        (self.in_flight, self.suspect_in_flight) = (self.in_flight - 1, false);
        if let Err(failure) = &outcome
            && failure.reason == Reason::OutcomeUnknown
        {
            entry.suspicion = self.suspect(&entry, failure);
        }
        if entry.suspicion.is_some_and(|own| own.losses_alone >= LOSSES_TO_BLAME) {
            self.culprits_found += 1;
            outcome = Err(Failure::invalid(format!(
                "the broker closed its connection each of the {LOSSES_TO_BLAME} times that this \
                 message was sent alone"
            )));
        }

        let name = entry.line.clone();
        let line = self.lines.get_mut(&name)?;
        line.in_flight -= 1;
        let done = if outcome.as_ref().is_err_and(Failure::is_transient) {
            line.fence.raise();
            line.held.get_or_insert_default().push(entry);
            None
        } else {
            Some((entry.message, outcome))
        };
        match (line.in_flight, &line.held) {
            (0, Some(_)) => self.resumptions.push_back((now + PAUSE, name)),
            (0, None) => _ = self.lines.remove(&name),
            _ => {}
        }
        done
    }

    fn suspect(&self, entry: &Entry<T>, failure: &Failure) -> Option<Suspicion> {
        let losses_alone =
            entry.suspicion.map_or(0, |own| own.losses_alone) + u32::from(entry.is_alone);
        let ended_connection =
            matches!(failure.fault, Some(Fault::Crashed | Fault::ConnectionLost));
        ended_connection.then_some(Suspicion { losses_alone, culprits_found: self.culprits_found })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn order_of(lines: impl IntoIterator<Item = u8>) -> Order<usize> {
        let mut order = Order::new();
        for (number, line) in lines.into_iter().enumerate() {
            order.push(LineName::Exchange(line.to_string()), number);
        }
        order
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_that_keeps_closing_the_connection_is_refused_and_no_other() {
        const POISON: usize = 2;
        let (mut order, mut outcomes) = (order_of([0; 6]), Vec::new());
        while !order.is_empty() {
            let sent: Vec<_> = std::iter::from_fn(|| order.next(Instant::now())).collect();
            let crashed = sent.iter().any(|(entry, _)| entry.message == POISON);
            for (entry, _) in sent {
                let lost = Failure { fault: Some(Fault::Crashed), ..Failure::unknown("lost") };
                let done =
                    order.finish(entry, if crashed { Err(lost) } else { Ok(()) }, Instant::now());
                outcomes.extend(done.map(|(number, outcome)| (number, outcome.is_ok())));
            }
            tokio::time::advance(PAUSE).await;
        }
        assert_eq!(outcomes, Vec::from_iter((0..6).map(|number| (number, number != POISON))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_halted_line_holds_up_no_other_and_resumes_after_the_pause() {
        let mut order = order_of([0, 0, 1]);
        let (first, fence) = order.next(Instant::now()).unwrap();
        assert!(order.finish(first, Err(Failure::unavailable("away")), Instant::now()).is_none());
        assert!(fence.check().is_err());
        assert_eq!(order.next(Instant::now()).unwrap().0.message, 2);
        assert!(order.next(Instant::now()).is_none());

        tokio::time::sleep_until(order.wake_at().unwrap()).await;
        assert_eq!([(); 2].map(|()| order.next(Instant::now()).unwrap().0.message), [0, 1]);
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn every_message_ends_once_and_none_is_sent_ahead_of_an_unsent_one_in_its_line(
            lines in prop::collection::vec(0..3u8, 0..30),
            mut steps in prop::collection::vec((0..4u8, any::<prop::sample::Index>()), 0..200),
        ) {
            let (mut order, mut now) = (order_of(lines.iter().copied()), Instant::now());
            let (mut in_flight, mut ended) = (Vec::<Entry<usize>>::new(), Vec::new());
            while !order.is_empty() {
                let step = steps.pop();
                now += PAUSE / 3;
                if let Some((entry, _)) = order.next(now) {
                    let is_unsent = |number: &usize| {
                        !ended.contains(number) && !in_flight.iter().any(|sent| sent.message == *number)
                    };
                    let mut earlier = (0..entry.message).filter(|number| lines[*number] == lines[entry.message]);
                    prop_assert!(!earlier.any(|number| is_unsent(&number)));
                    in_flight.push(entry);
                }
                let (kind, at) = step.map_or((1, 0), |(kind, at)| (kind, at.index(in_flight.len().max(1))));
                if kind > 0 && !in_flight.is_empty() {
                    let outcome = [Ok(()), Err(Failure::unknown("late")), Err(Failure::denied("no"))];
                    let done = order.finish(in_flight.remove(at), outcome[usize::from(kind) - 1].clone(), now);
                    ended.extend(done.map(|(number, _)| number));
                }
            }
            ended.sort_unstable();
            prop_assert_eq!(ended, Vec::from_iter(0..lines.len()));
        }
    }
}
