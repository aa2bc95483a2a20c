use std::{cell::RefCell, collections::BTreeMap};

use proptest::prelude::*;

use super::*;
use crate::{model::fields, pb::MessageProperties, seeded};

struct Publish {
    tag: usize,
    message: Message,
}

impl AsRef<Message> for Publish {
    fn as_ref(&self) -> &Message {
        &self.message
    }
}

/// Each bit of `content` changes one part of the message.
fn message(content: u8) -> Message {
    let bit = |at: u8| (content >> at & 1).to_string();
    let properties =
        MessageProperties { message_id: Some(bit(0)), app_id: Some(bit(1)), ..Default::default() };
    Message::new(properties, fields::table([("h", fields::text(bit(2)))]), 0, bit(3).into()).to(
        "x",
        bit(4),
        true,
    )
}

/// The confirms in the order that they arrive, paired with returns as lapin pairs them. The broker
/// reads `lead` publishes ahead of its confirms, and confirms a routed one `lag` steps late.
fn confirms(publishes: &[(u8, Fate, usize)], lead: usize) -> Vec<(usize, Confirm)> {
    let mut order: Vec<_> = (0..publishes.len()).collect();
    let due =
        |tag: usize| tag + if publishes[tag].1 == Fate::Returned { 0 } else { publishes[tag].2 };
    order.sort_by_key(|tag| due(*tag));
    let mut returns =
        (0..publishes.len()).filter(|tag| publishes[*tag].1 == Fate::Returned).peekable();
    let confirm = |tag: usize| {
        let some_return = returns
            .next_if(|returned| *returned <= due(tag) + lead)
            .map(|returned| message(publishes[returned].0));
        (tag, Confirm { acked: publishes[tag].1 != Fate::Refused, some_return })
    };
    order.into_iter().map(confirm).collect()
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn each_content_gets_the_fates_that_it_really_had(
        variety in prop::sample::select(&[0u8, 1, 6, 31][..]),
        publishes in prop::collection::vec(
            (any::<u8>(), prop::sample::select(&[Fate::Routed, Fate::Returned, Fate::Refused][..]), 0..12usize),
            1..60,
        ),
        lead in 0..30usize,
        luck in prop::collection::vec(any::<bool>(), 1..20),
    ) {
        let publishes: Vec<_> = publishes.into_iter().map(|(content, fate, lag)| (content & variety, fate, lag)).collect();
        let mut in_flight = InFlight::default();
        for (tag, (content, ..)) in publishes.iter().enumerate() {
            in_flight.push(Publish { tag, message: message(*content) });
        }

        let (coming, arrived) = (RefCell::new(confirms(&publishes, lead).into_iter()), RefCell::new(BTreeMap::new()));
        let arrive = || arrived.borrow_mut().extend(coming.borrow_mut().next());
        let luck = RefCell::new(luck.into_iter().cycle());
        let lucky = || luck.borrow_mut().next().unwrap();
        // Confirms also arrive in the middle of a pass.
        let poll = |publish: &mut Publish| {
            lucky().then(arrive);
            arrived.borrow_mut().remove(&publish.tag)
        };
        let mut judged = Vec::new();
        while !in_flight.is_empty() {
            arrive();
            let record = |publish: Publish, fate: Fate| judged.push((publishes[publish.tag].0, fate as u8));
            if lucky() { in_flight.judge_all(poll, record) } else { in_flight.judge_in_order(poll, record) }
        }

        let mut truth: Vec<_> = publishes.iter().map(|(content, fate, _)| (*content, *fate as u8)).collect();
        truth.sort_unstable();
        judged.sort_unstable();
        prop_assert_eq!(judged, truth);
    }
}

#[test]
fn messages_that_differ_only_in_bcc_are_never_in_flight_together() {
    let with_bcc = |queue: &str| {
        let headers =
            fields::table([(BCC, crate::model::json::to_field(&serde_json::json!([queue])))]);
        Message::new(MessageProperties::default(), headers, 0, "same".into()).to("x", "key", true)
    };
    let mut in_flight = InFlight::default();
    in_flight.push(Publish { tag: 0, message: with_bcc("a") });
    assert!(in_flight.has_lookalike(&with_bcc("b")));
    assert!(!in_flight.has_lookalike(&with_bcc("a")));
}
