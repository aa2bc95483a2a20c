//! Publishes that await their confirms, and which of them each returned message was.
//!
//! lapin hands a return to whichever publish is confirmed next, so a return only says that some
//! message came back. It always comes no later than that message's own confirm, in time and in tag
//! order. So each return is matched by content, and a publish is judged only after every earlier
//! confirm has been looked at. Publishes that are alike in every byte are interchangeable.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
};

use crate::broker::Message;

/// The broker strips this from what it returns.
const BCC: &str = "BCC";
/// What the broker's optional interceptors add.
const STAMPS: [&str; 2] = ["timestamp_in_ms", "x-routed-by"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Routed,
    Returned,
    Refused,
}

pub struct InFlight<T> {
    entries: VecDeque<Entry<T>>,
    with_bcc: usize,
}

struct Entry<T> {
    /// Taken once it has been judged.
    item: Option<T>,
    fingerprint: u64,
    acked: Option<bool>,
    returned: bool,
}

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), with_bcc: 0 }
    }
}

/// One of lapin's confirms.
pub struct Confirm {
    pub acked: bool,
    pub some_return: Option<Message>,
}

impl<T: AsRef<Message>> InFlight<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Those that were judged out of turn are left out once the rest have been looked at.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn oldest(&self) -> Option<&T> {
        self.entries.front()?.item.as_ref()
    }

    pub fn newest(&self) -> Option<&T> {
        self.entries.back()?.item.as_ref()
    }

    pub fn items(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().filter_map(|entry| entry.item.as_mut())
    }

    /// Whether a return could not tell this message from one in flight that routes differently.
    pub fn has_lookalike(&self, message: &Message) -> bool {
        let bcc = message.header(BCC);
        if !message.mandatory || (self.with_bcc == 0 && bcc.is_none()) {
            return false;
        }
        let print = fingerprint(message);
        let alike = self.entries.iter().filter(|entry| entry.fingerprint == print);
        alike.filter_map(|entry| entry.item.as_ref()).any(|item| item.as_ref().header(BCC) != bcc)
    }

    pub fn push(&mut self, item: T) {
        self.with_bcc += usize::from(item.as_ref().header(BCC).is_some());
        self.entries.push_back(Entry {
            fingerprint: fingerprint(item.as_ref()),
            item: Some(item),
            acked: None,
            returned: false,
        });
    }

    /// Judges publishes from the oldest on, for as long as `poll` has their confirms.
    pub fn judge_in_order(
        &mut self,
        mut poll: impl FnMut(&mut T) -> Option<Confirm>,
        mut judged: impl FnMut(T, Fate),
    ) {
        while !self.entries.is_empty() && self.look(0, &mut poll) {
            self.judge(0, &mut judged);
            self.entries.pop_front();
        }
    }

    /// Also judges those behind a publish that is stuck.
    pub fn judge_all(
        &mut self,
        mut poll: impl FnMut(&mut T) -> Option<Confirm>,
        mut judged: impl FnMut(T, Fate),
    ) {
        let confirmed: Vec<_> =
            (0..self.entries.len()).map(|at| self.look(at, &mut poll)).collect();
        // An earlier confirm that came in during that pass may hold the return of a later one.
        (0..self.entries.len()).for_each(|at| _ = self.look(at, &mut poll));
        for (at, confirmed) in confirmed.into_iter().enumerate() {
            if confirmed {
                self.judge(at, &mut judged);
            } else if self.entries[at].returned {
                // Its return may yet pass to a twin behind it.
                break;
            }
        }
        self.entries.retain(|entry| entry.item.is_some());
    }

    /// What was never confirmed, oldest first.
    pub fn abandon(&mut self) -> Vec<T> {
        std::mem::take(self).entries.into_iter().filter_map(|entry| entry.item).collect()
    }

    /// Whether the publish has its confirm.
    fn look(&mut self, at: usize, poll: &mut impl FnMut(&mut T) -> Option<Confirm>) -> bool {
        let entry = &mut self.entries[at];
        let Some(item) = entry.item.as_mut().filter(|_| entry.acked.is_none()) else { return true };
        let Some(Confirm { acked, some_return }) = poll(item) else { return false };
        entry.acked = Some(acked);
        // A queue refused it, so it was routed, and the return that it was given is a twin's.
        let misplaced =
            (!acked && std::mem::take(&mut entry.returned)).then(|| item.as_ref().clone());
        misplaced.into_iter().chain(some_return).for_each(|returned| self.assign(&returned));
        true
    }

    fn assign(&mut self, returned: &Message) {
        let print = fingerprint(returned);
        let mut best: Option<(Likeness, &mut Entry<T>)> = None;
        for entry in &mut self.entries {
            if entry.fingerprint != print || entry.returned || entry.acked == Some(false) {
                continue;
            }
            let Some(likeness) =
                entry.item.as_ref().and_then(|item| likeness(item.as_ref(), returned))
            else {
                continue;
            };
            if best.as_ref().is_none_or(|(so_far, _)| likeness > *so_far) {
                best = Some((likeness, entry));
            }
            if likeness == Likeness::Exact {
                break;
            }
        }
        if let Some((_, entry)) = best {
            entry.returned = true;
        }
    }

    fn judge(&mut self, at: usize, judged: &mut impl FnMut(T, Fate)) {
        let entry = &mut self.entries[at];
        let Some(item) = entry.item.take() else { return };
        if self.with_bcc > 0 {
            self.with_bcc -= usize::from(item.as_ref().header(BCC).is_some());
        }
        let fate = match (entry.acked, entry.returned) {
            (Some(true), false) => Fate::Routed,
            (Some(true), true) => Fate::Returned,
            _ => Fate::Refused,
        };
        judged(item, fate);
    }
}

fn fingerprint(message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    (message.message_id(), message.body.len()).hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Likeness {
    KeyIdAndBody,
    ButForStamps,
    Exact,
}

fn likeness(sent: &Message, returned: &Message) -> Option<Likeness> {
    let same_core =
        sent.routing_key == returned.routing_key && sent.message_id() == returned.message_id();
    if !(sent.mandatory && same_core && sent.body == returned.body) {
        return None;
    }
    let same_headers = |ignored: &[&str]| {
        let counts = |(name, _): &(&str, _)| *name != BCC && !ignored.contains(name);
        sent.headers().filter(counts).eq(returned.headers().filter(counts))
    };
    let bare = |message: &Message| message.properties.clone().with_headers(Default::default());
    Some(if same_headers(&[]) && bare(sent) == bare(returned) {
        Likeness::Exact
    } else if same_headers(&STAMPS) {
        Likeness::ButForStamps
    } else {
        Likeness::KeyIdAndBody
    })
}

#[cfg(test)]
mod tests;
