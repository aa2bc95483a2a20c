//! Damage to the outbox's files costs the records that it hit, and is never sent.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use rabbitgate::pb::*;

use super::{OUTBOX, drain_numbers, numbered, publish_all, stored};
use crate::{
    profiles::{begin_outage, behind_relay},
    support::*,
};

const BODY_BYTES: usize = 256;
const HEADER_BYTES: usize = 21;
/// Where a record's header has the length of the rest.
const LENGTH_FIELD: usize = 8;
const PAGE_BYTES: usize = 4096;

/// The files of records in that folder, by name.
pub fn segments_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    paths.sort();
    paths
}

/// Where each record is in a sound file.
fn records_in(bytes: &[u8]) -> Vec<Range<usize>> {
    let (mut spans, mut start) = (Vec::new(), 0);
    while start < bytes.len() {
        let length = u32::from_be_bytes(*bytes[start + LENGTH_FIELD..].first_chunk().unwrap());
        let end = start + HEADER_BYTES + length as usize;
        spans.push(start..end);
        start = end;
    }
    spans
}

fn flip_a_bit_of(text: &[u8], bytes: &mut [u8]) {
    let start = memchr::memmem::find(bytes, text).unwrap();
    bytes[start + text.len() - 1] ^= 1;
}

/// Stores that many messages and damages their file. Asserts that the damage is reported, the file
/// is kept, and exactly the untouched messages arrive. Returns the numbers of the others.
async fn lost_to(count: usize, damage: impl FnOnce(&mut [u8])) -> Vec<usize> {
    let (mut t, relay) = behind_relay(OUTBOX).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    begin_outage(&t, &relay).await;
    let request = |number| stored(to_queue("jobs", numbered(number, BODY_BYTES)));
    publish_all(&t.client, (0..count).map(request)).await;
    t.gateway.process.kill();

    let [file]: [PathBuf; 1] = segments_in(&t.gateway.path("data/outbox")).try_into().unwrap();
    let sound = fs::read(&file).unwrap();
    let mut damaged = sound.clone();
    damage(&mut damaged);
    fs::write(&file, &damaged).unwrap();
    let records = records_in(&sound);
    assert_eq!(records.len(), count);
    let is_hit =
        |number: &usize| sound[records[*number].clone()] != damaged[records[*number].clone()];
    let (hit, untouched): (Vec<usize>, Vec<usize>) = (0..count).partition(is_hit);

    relay.restore();
    t.gateway.restart().await;

    t.amqp.wait_for_ready("jobs", untouched.len()).await;
    t.gateway.wait_for_metric("outbox_messages", 0.0).await;
    assert_eq!(drain_numbers(&t.amqp, "jobs").await, untouched);
    assert!(t.gateway.metric("outbox_damage_total").await >= 1.0);
    let kept = t.gateway.path("data/outbox/damaged").join(file.file_name().unwrap());
    let report = t.gateway.wait_for_log("the outbox is damaged").await;
    assert_eq!(report["level"], "ERROR");
    assert!(report.to_string().contains(kept.to_str().unwrap()), "{report}");
    assert!(fs::read(kept).unwrap() == damaged, "the file was not kept as it was found");

    t.gateway.client().publish(stored(to_queue("jobs", "afterwards"))).await.unwrap();
    assert_eq!(t.amqp.get("jobs").await.data, b"afterwards");
    hit
}

#[tokio::test]
async fn a_message_with_a_flipped_bit_is_reported_and_never_sent() {
    let lost = lost_to(10, |bytes| flip_a_bit_of(&numbered(4, BODY_BYTES), bytes)).await;
    assert_eq!(lost, [4]);
}

#[tokio::test]
async fn a_flipped_bit_in_a_length_costs_none_of_the_messages_behind_it() {
    let lost = lost_to(10, |bytes| {
        let start = records_in(bytes)[4].start;
        bytes[start + LENGTH_FIELD] ^= 1;
    })
    .await;
    assert_eq!(lost, [4]);
}

#[tokio::test]
async fn a_zeroed_page_costs_only_the_messages_on_it() {
    let lost = lost_to(5000, |bytes| bytes[100 * PAGE_BYTES..][..PAGE_BYTES].fill(0)).await;
    assert!((2..=PAGE_BYTES / BODY_BYTES).contains(&lost.len()), "{lost:?}");
}

#[tokio::test]
async fn a_zeroed_first_page_costs_only_the_first_messages() {
    let lost = lost_to(100, |bytes| bytes[..PAGE_BYTES].fill(0)).await;
    assert!((2..=PAGE_BYTES / BODY_BYTES).contains(&lost.len()), "{lost:?}");
    assert_eq!(lost, Vec::from_iter(0..lost.len()));
}

#[tokio::test]
async fn a_parked_message_that_is_damaged_while_the_gateway_runs_cannot_be_retried() {
    let t = Fixture::with(OUTBOX).await;
    t.client.publish(stored(to_queue("jobs", "pay 100"))).await.unwrap();
    t.gateway.wait_for_metric("outbox_parked_messages", 1.0).await;
    let mut outbox = t.client.outbox();
    let listed = outbox.list_parked(ListParkedRequest::default()).await.unwrap().into_inner();
    let id = listed.parked[0].id;
    let is_parked = |path: &PathBuf| path.to_str().unwrap().contains("/parked-");
    let file = segments_in(&t.gateway.path("data/outbox")).into_iter().find(is_parked).unwrap();
    let mut bytes = fs::read(&file).unwrap();
    flip_a_bit_of(b"pay 100", &mut bytes);
    fs::write(&file, bytes).unwrap();
    t.amqp.declare("jobs", QueueType::Classic).await;

    let retried = outbox.retry_parked(RetryParkedRequest { id, delayed: None }).await;

    assert_fails(retried, Reason::NotFound, "no parked message");
    assert_eq!(t.gateway.metric("outbox_damage_total").await, 1.0);
    assert_eq!(t.amqp.ready("jobs").await, 0);
}
