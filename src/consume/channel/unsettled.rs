//! One channel's deliveries: which are waiting, which the client has, and how the rest ended.

use std::collections::BTreeMap;

use crate::{
    broker::Settlement,
    consume::settlement::{Ending, History},
};

pub struct Unsettled<T> {
    entries: BTreeMap<u64, T>,
    handed: usize,
    pub history: History,
    acks: Vec<u64>,
    nacks: Vec<Settlement>,
}

impl<T> Default for Unsettled<T> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            handed: 0,
            history: History::default(),
            acks: Vec::new(),
            nacks: Vec::new(),
        }
    }
}

impl<T> Unsettled<T> {
    /// Tags arrive in rising order.
    pub fn receive(&mut self, tag: u64, entry: T) {
        self.entries.insert(tag, entry);
    }

    /// How many the client has.
    pub fn handed(&self) -> usize {
        self.handed
    }

    /// Oldest first, so those that the client has come before those that wait.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().map(|(tag, entry)| (*tag, entry))
    }

    /// Whether or not the client has been given it.
    pub fn any(&mut self, tag: u64) -> Option<&mut T> {
        self.entries.get_mut(&tag)
    }

    pub fn waiting(&self) -> usize {
        self.entries.len() - self.handed
    }

    pub fn next_waiting(&mut self) -> Option<(u64, &mut T)> {
        self.entries
            .range_mut(self.history.handed_through + 1..)
            .next()
            .map(|(tag, entry)| (*tag, entry))
    }

    /// Gives the client the tag that [`Self::next_waiting`] named.
    pub fn hand(&mut self, tag: u64) {
        self.history.handed_through = tag;
        self.handed += 1;
    }

    /// Only what the client has been given: an invented tag finds nothing.
    pub fn get(&mut self, tag: u64) -> Option<&mut T> {
        self.entries.get_mut(&tag).filter(|_| tag <= self.history.handed_through)
    }

    /// A lost delivery goes back to its queue.
    pub fn settle(&mut self, tag: u64, ending: Ending) -> Option<T> {
        let entry = self.entries.remove(&tag)?;
        self.handed -= usize::from(tag <= self.history.handed_through);
        self.history.record(tag, ending);
        match ending {
            Ending::Acked | Ending::Retried => self.acks.push(tag),
            Ending::Requeued | Ending::Lost => self.nacks.push(Settlement::Requeue(tag)),
            Ending::Rejected => self.nacks.push(Settlement::Reject(tag)),
        }
        Some(entry)
    }

    /// The frames for what has been settled. Acks below every unsettled tag go as one.
    pub fn take_frames(&mut self) -> Vec<Settlement> {
        let watermark = self.entries.keys().next().copied().unwrap_or(u64::MAX);
        // Nacks go first, or the cumulative ack would take their tags too.
        let mut frames = std::mem::take(&mut self.nacks);
        frames.extend(
            self.acks
                .iter()
                .copied()
                .filter(|tag| *tag < watermark)
                .max()
                .map(Settlement::AckThrough),
        );
        frames.extend(self.acks.drain(..).filter(|tag| *tag > watermark).map(Settlement::Ack));
        frames
    }

    /// Whatever is still unsettled is lost with the channel.
    pub fn into_history(mut self) -> History {
        self.entries.into_keys().for_each(|tag| self.history.record(tag, Ending::Lost));
        self.history
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::{consume::settlement::REMEMBERED_ENDINGS as REMEMBERED, seeded};

    #[derive(Debug, Clone)]
    enum Step {
        Receive,
        Hand,
        Settle(u64, Ending),
        Send,
    }

    fn step() -> impl Strategy<Value = Step> {
        let ending = select(
            &[Ending::Acked, Ending::Acked, Ending::Requeued, Ending::Rejected, Ending::Retried][..],
        );
        prop_oneof![
            2 => Just(Step::Receive),
            2 => Just(Step::Hand),
            6 => (0..30u64, ending).prop_map(|(tag, ending)| Step::Settle(tag, ending)),
            1 => Just(Step::Send),
        ]
    }

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn the_broker_settles_exactly_what_the_client_did(steps in prop::collection::vec(step(), 0..300)) {
            let mut table = Unsettled::default();
            let (mut outstanding, mut at_broker, mut asked) = (BTreeSet::new(), BTreeMap::new(), BTreeMap::new());
            let (mut received, mut handed) = (0, 0);
            for step in steps.into_iter().chain([Step::Send]) {
                match step {
                    Step::Receive => {
                        received += 1;
                        outstanding.insert(received);
                        table.receive(received, ());
                    }
                    Step::Hand => if let Some((tag, ())) = table.next_waiting() {
                        handed += 1;
                        prop_assert_eq!(tag, handed);
                        table.hand(tag);
                    },
                    Step::Settle(tag, ending) => {
                        let held = (1..=handed).contains(&tag) && !asked.contains_key(&tag);
                        prop_assert_eq!(table.get(tag).is_some(), held);
                        if held {
                            table.settle(tag, ending);
                            asked.insert(tag, ending);
                        }
                    }
                    Step::Send => {
                        let frames = table.take_frames();
                        let watermark = (1..).find(|tag| !asked.contains_key(tag)).unwrap();
                        for frame in frames {
                            let (from, to, ending) = match frame {
                                Settlement::AckThrough(tag) => (0, tag, Ending::Acked),
                                Settlement::Ack(tag) => {
                                    prop_assert!(tag > watermark, "an ack below the watermark went singly");
                                    (tag, tag, Ending::Acked)
                                }
                                Settlement::Requeue(tag) => (tag, tag, Ending::Requeued),
                                Settlement::Reject(tag) => (tag, tag, Ending::Rejected),
                            };
                            prop_assert!(outstanding.contains(&to), "the broker would close the channel");
                            at_broker.extend(outstanding.extract_if(from..=to, |_| true).map(|tag| (tag, ending)));
                        }
                    }
                }
                prop_assert_eq!(table.handed(), handed as usize - asked.len());
            }

            let on_the_wire = |ending| if ending == Ending::Retried { Ending::Acked } else { ending };
            prop_assert_eq!(at_broker, asked.iter().map(|(tag, ending)| (*tag, on_the_wire(*ending))).collect::<BTreeMap<_, _>>());
            let history = table.into_history();
            for tag in 0..100 {
                prop_assert_eq!(history.ending(tag), asked.get(&tag).copied().unwrap_or(Ending::Lost));
            }
        }
    }

    #[test]
    fn a_forgotten_ending_is_never_taken_for_an_ack() {
        let mut table = Unsettled::default();
        for tag in 1..=3 * REMEMBERED as u64 {
            table.receive(tag, ());
            table.hand(tag);
            table.settle(tag, Ending::Rejected);
        }
        let oldest_remembered = 2 * REMEMBERED as u64 + 1;
        assert_eq!(table.history.ending(oldest_remembered), Ending::Rejected);
        assert_eq!(table.history.ending(oldest_remembered - 1), Ending::Lost);
        assert_eq!(table.history.ending(1), Ending::Lost);
    }
}
