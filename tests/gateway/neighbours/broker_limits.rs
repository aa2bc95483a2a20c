//! The broker's limits, which all identities share because the gateway logs in as one user.

use rabbitgate::pb::*;
use serde_json::json;

use super::victim::Victim;
use crate::{support::*, traffic::Bystander};

async fn limit_vhost(vhost: &Vhost, limit: &str, value: u32) {
    let path = format!("vhost-limits/{}/{limit}", vhost.name);
    vhost.rabbit.put(&path, json!({ "value": value })).await;
}

#[tokio::test]
async fn the_identity_that_passes_the_channel_limit_fails_alone() {
    let vhost = Vhost::new().await;
    let user = vhost.user("password", [".*"; 3]).await;
    vhost.rabbit.put(&format!("user-limits/{user}/max-channels"), json!({ "value": 20 })).await;
    let t = Fixture::of(Gateway::on(&vhost.url_as(&user, "password")).start().await, vhost).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let bystander = Bystander::of(&t.gateway).await;
    let mut victim = Victim::of(&t).await;

    let mut outcomes = Vec::new();
    for _ in 0..25 {
        outcomes.push(t.client.try_consume(from_queue("jobs")).await);
        victim.publish().await;
    }

    let (admitted, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert!((5..25).contains(&admitted.len()), "{} were admitted", admitted.len());
    for refusal in refused {
        assert_fails(refusal, Reason::LimitReached, "channels");
    }
    bystander.assert_undisturbed().await;
    victim.assert_served(&t, "25 consumers where 20 channels are allowed").await;
}

#[tokio::test]
async fn the_identity_that_passes_the_connection_limit_fails_alone() {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let mut victim = Victim::of(&t).await;
    let mut worker = victim.client.consume(from_queue("jobs")).await;

    // The connections that are open stay so.
    limit_vhost(&t.vhost, "max-connections", 0).await;

    let refused = t.client.try_consume(from_queue("jobs")).await;
    assert_fails(refused, Reason::LimitReached, "connection limit");
    // A publish needs no new connection, because one is kept open for identities to share.
    t.client.publish(to_queue("jobs", "job")).await.unwrap();
    let job = worker.next().await;
    assert_eq!((body(&job), job.redelivered), ("job", false));
    victim.client.ack([&job]).await.unwrap();
    victim.publish().await;
    assert!(victim.client.serving("broker").await.unwrap());
    victim.assert_served(&t, "a caller over the connection limit").await;
}

#[tokio::test]
async fn the_identity_that_passes_the_queue_limit_fails_alone() {
    let t = Fixture::new().await;
    let bystander = Bystander::of(&t.gateway).await;
    let mut victim = Victim::of(&t).await;
    limit_vhost(&t.vhost, "max-queues", 0).await;

    let refused = t.client.declare_queue(queue_spec("beyond", QueueType::Classic)).await;

    assert_fails(refused, Reason::LimitReached, "queue limit");
    assert_eq!(victim.client.get_queue("victim").await.unwrap().ready_messages, 1);
    victim.publish().await;
    bystander.assert_undisturbed().await;
    victim.assert_served(&t, "a caller over the queue limit").await;
}
