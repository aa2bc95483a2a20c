//! Pull from a queue that its last consumer's end would delete.

use lapin::options::QueueDeclareOptions;
use rabbitgate::pb::*;
use tokio::time::sleep;

use crate::{
    sources::{QUIET, pull, pull_from, pull_one},
    support::*,
};

async fn with_auto_delete_jobs(count: usize) -> Fixture {
    let t = Fixture::new().await;
    let options = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    t.amqp.channel.queue_declare("jobs".into(), options, amqp_table([])).await.unwrap();
    t.amqp.fill("jobs", count).await;
    t
}

/// The broker deletes such a queue a moment after its consumer has gone.
async fn let_the_pull_end(t: &Fixture) {
    t.gateway.wait_for_metric("consumers", 0.0).await;
    sleep(QUIET).await;
}

#[tokio::test]
async fn pulling_one_from_an_auto_delete_queue_leaves_the_queue_and_the_others() {
    let t = with_auto_delete_jobs(100).await;

    let first = pull_one(&t.client, pull_from("jobs")).await;
    t.client.ack([&first]).await.unwrap();

    let_the_pull_end(&t).await;
    assert_eq!(body(&first), "0");
    assert_eq!(t.amqp.drain_bodies("jobs").await, numbers(1..100));
}

#[tokio::test]
async fn a_pull_that_waits_in_vain_leaves_an_auto_delete_queue() {
    let t = with_auto_delete_jobs(0).await;

    let brief = PullRequest { wait: proto_duration(QUIET), ..pull_from("jobs") };
    assert_eq!(pull(&t.client, brief).await.unwrap(), []);

    let_the_pull_end(&t).await;
    t.client.publish(to_queue("jobs", "late")).await.unwrap();
    assert_eq!(body(&pull_one(&t.client, pull_from("jobs")).await), "late");
}
