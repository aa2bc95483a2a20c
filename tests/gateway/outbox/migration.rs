//! An outbox of format 1 opens whole, wherever its migration is interrupted.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use flate2::read::GzDecoder;
use prost::Message as _;
use rabbitgate::pb::{
    internal::{Chunk, Publication},
    *,
};
use redb::{Database, TableDefinition};
use tokio::time::sleep;

use super::{OUTBOX, damage::segments_in, drain_numbers, numbered};
use crate::support::*;

/// Holds "first" and "second" for the queue "jobs", and "parked" for the missing queue "absent".
const FIXTURE: &str = "tests/fixtures/outbox-format-1.redb.gz";
const OLD_FILE: &str = "data/outbox.redb";
const STAGING: &str = "data/outbox.migrating";
const NEW_FOLDER: &str = "data/outbox";

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const CHUNKS: TableDefinition<(&str, &str, u64), &[u8]> = TableDefinition::new("chunks");

/// A gateway that has yet to start on the fixture, and may see everyone's parked messages.
pub fn on_the_fixture(broker_url: &str) -> Launch {
    let launch = Gateway::on(broker_url)
        .settings(OUTBOX)
        .settings("brokers.default.reconnect_interval = '100ms'")
        .settings("clients = [{ identity = '*', outbox = true }]");
    fs::create_dir(launch.path("data")).unwrap();
    unpack_fixture(&launch.path(OLD_FILE));
    launch
}

fn unpack_fixture(path: &Path) {
    let mut packed = GzDecoder::new(File::open(FIXTURE).unwrap());
    io::copy(&mut packed, &mut File::create(path).unwrap()).unwrap();
}

/// A message for the queue "more", as format 1 stored it.
pub fn publication(number: usize, bytes: usize) -> Publication {
    let message_id = Some(number.to_string());
    Publication {
        broker: "default".into(),
        routing_key: "more".into(),
        body: numbered(number, bytes).into(),
        properties: Some(MessageProperties { message_id, ..Default::default() }),
        owner: "spiffe://test/client".into(),
        ..Default::default()
    }
}

/// Adds messages behind those in the gateway's copy of the fixture.
pub fn add_to_fixture(launch: &Launch, publications: &[Publication]) {
    let database = Database::open(launch.path(OLD_FILE)).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut chunks = transaction.open_table(CHUNKS).unwrap();
    let mut id = 1000_u64;
    for together in publications.chunks(50) {
        let publications = together.iter().map(|each| each.encode_to_vec().into()).collect();
        let row = Chunk { publications, ..Default::default() }.encode_to_vec();
        chunks.insert(("default", "", id), row.as_slice()).unwrap();
        id += 1;
    }
    drop(chunks);
    transaction.open_table(META).unwrap().insert("next_id", id).unwrap();
    transaction.commit().unwrap();
}

/// Each of the fixture's messages is there once, and nothing of the migration is left.
async fn assert_fixture_is_whole(gateway: &Gateway, amqp: &Amqp) {
    gateway.wait_for_health("broker", true).await;
    gateway.wait_for_metric("outbox_messages", 0.0).await;
    amqp.wait_for_ready("jobs", 2).await;
    assert_eq!(amqp.drain_bodies("jobs").await, ["first", "second"]);

    let mut outbox = gateway.client().outbox();
    let listed = outbox.list_parked(ListParkedRequest::default()).await.unwrap().into_inner();
    let [parked]: [ParkedMessage; 1] = listed.parked.try_into().unwrap();
    assert_eq!(parked.routing_key, "absent");
    assert_eq!(parked.failure.unwrap().reason(), Reason::Unroutable);
    let got = outbox.get_parked(GetParkedRequest { id: parked.id, delayed: None }).await.unwrap();
    let body = got.into_inner().message.unwrap().body;
    assert_eq!(body, Some(amqp_message::Body::Data("parked".into())));

    assert_eq!(gateway.metric("outbox_damage_total").await, 0.0);
    assert!(!gateway.path(OLD_FILE).exists());
    assert!(!gateway.path(STAGING).exists());
}

/// `None` while there is no such folder. Files may come and go meanwhile.
fn bytes_in(folder: &Path) -> Option<u64> {
    let files = fs::read_dir(folder).ok()?.flatten();
    Some(files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum())
}

/// Runs a gateway, and kills it at that moment, or else once the old file has gone.
async fn kill_when(launch: &Launch, has_come: impl Fn() -> bool) {
    let log = File::options().create(true).append(true).open(launch.path("log")).unwrap();
    let mut command = rabbitgate_command();
    command.args(["serve", "--config"]).arg(launch.path("rabbitgate.toml"));
    let mut process = Process::spawn(command.stderr(log));
    let moment = async {
        while !has_come() && launch.path(OLD_FILE).exists() {
            assert!(process.is_running(), "{}", fs::read_to_string(launch.path("log")).unwrap());
            sleep(millis(1)).await;
        }
    };
    within(PATIENCE, "the migration to get on", moment).await;
    process.kill();
}

#[tokio::test]
async fn a_migration_that_is_killed_again_and_again_loses_and_repeats_nothing() {
    // The fixture alone is migrated too quickly to be hit.
    const ADDED: usize = 3000;
    let vhost = Vhost::new().await;
    let (amqp, relay) = (vhost.amqp().await, Relay::to(vhost.rabbit.port).await);
    for queue in ["jobs", "more"] {
        amqp.declare(queue, QueueType::Classic).await;
    }
    relay.refuse();
    let launch = on_the_fixture(&vhost.url_via(relay.port));
    add_to_fixture(&launch, &Vec::from_iter((0..ADDED).map(|number| publication(number, 8 << 10))));

    let (staging, mut interrupted) = (launch.path(STAGING), 0);
    for written in [0, 1 << 20, 8 << 20, 18 << 20] {
        kill_when(&launch, || bytes_in(&staging).is_some_and(|bytes| bytes >= written)).await;
        interrupted += usize::from(launch.path(OLD_FILE).exists());
    }
    assert!(interrupted >= 2, "only {interrupted} kills came before the migration's end");
    kill_when(&launch, || false).await;

    relay.restore();
    let gateway = launch.start().await;
    assert_fixture_is_whole(&gateway, &amqp).await;
    amqp.wait_for_ready("more", ADDED).await;
    assert_eq!(drain_numbers(&amqp, "more").await, Vec::from_iter(0..ADDED));
}

/// How far a migration had got. Its steps follow each other too closely to aim a kill at each.
#[derive(Debug, Clone, Copy)]
enum Stage {
    FolderMade,
    HalfWritten,
    Written,
    /// The old file is in the staging folder, and that many of the new ones have left it.
    Committed(usize),
    OldFileRemoved,
}

/// Takes the folder of a finished migration back to that stage.
fn rewind(launch: &Launch, stage: Stage) {
    let staging = launch.path(STAGING);
    fs::create_dir(&staging).unwrap();
    let (moved, old_file) = match stage {
        Stage::FolderMade | Stage::HalfWritten | Stage::Written => (0, Some(launch.path(OLD_FILE))),
        Stage::Committed(moved) => (moved, Some(staging.join("outbox.redb"))),
        Stage::OldFileRemoved => (usize::MAX, None),
    };
    if let Some(path) = old_file {
        unpack_fixture(&path);
    }

    let segments = segments_in(&launch.path(NEW_FOLDER));
    assert_eq!(segments.len(), 3, "{segments:?}");
    for segment in segments.iter().skip(moved) {
        let (bytes, staged) =
            (fs::read(segment).unwrap(), staging.join(segment.file_name().unwrap()));
        fs::remove_file(segment).unwrap();
        match stage {
            Stage::FolderMade => {}
            Stage::HalfWritten => fs::write(staged, &bytes[..bytes.len() / 2]).unwrap(),
            _ => fs::write(staged, bytes).unwrap(),
        }
    }
}

#[tokio::test]
async fn a_migration_is_completed_from_every_state_that_a_kill_can_leave() {
    use Stage::*;
    let vhost = Vhost::new().await;
    let (amqp, relay) = (vhost.amqp().await, Relay::to(vhost.rabbit.port).await);
    amqp.declare("jobs", QueueType::Classic).await;

    let stages = [FolderMade, HalfWritten, Written].into_iter().chain((0..=3).map(Committed));
    for stage in stages.chain([OldFileRemoved]) {
        println!("{stage:?}");
        relay.refuse();
        let mut gateway = on_the_fixture(&vhost.url_via(relay.port)).start_unready().await;
        gateway.wait_for_log("\"listening\"").await;
        gateway.process.kill();
        rewind(&gateway, stage);

        relay.restore();
        gateway.restart().await;

        assert_fixture_is_whole(&gateway, &amqp).await;
    }
}
