use rabbitgate::pb::*;

use super::ONLY_MINE;
use crate::support::*;

#[tokio::test]
async fn topology_changes_and_denials_are_logged_with_the_identity() {
    let t = Fixture::with(ONLY_MINE).await;
    t.amqp.declare("mine-old", QueueType::Classic).await;
    t.amqp.declare("mine-bound", QueueType::Classic).await;

    let alice = t.gateway.client_as("alice");
    alice.declare("mine-queue", QueueType::Classic).await;
    alice.declare_exchange(exchange_spec("mine-exchange", "topic")).await.unwrap();
    alice.bind(queue_binding("mine-exchange", "key", "mine-bound")).await.unwrap();
    let delete = DeleteQueueRequest { name: "mine-old".into(), ..Default::default() };
    alice.topology().delete_queue(delete).await.unwrap();
    assert_fails(alice.publish(to_queue("theirs", "x")).await, Reason::AccessDenied, "theirs");

    for name in ["mine-queue", "mine-exchange", "mine-bound", "mine-old", "theirs"] {
        assert_eq!(t.gateway.wait_for_log(name).await["identity"], "spiffe://test/alice", "{name}");
    }
}

#[tokio::test]
async fn control_characters_in_names_stay_escaped() {
    const CONTROLS: &str = "\u{1b}[2J\u{7}\u{8}\u{9b}";
    for format in ["text", "json"] {
        let t = Fixture::with(&format!("log.format = {format:?}\n{ONLY_MINE}")).await;
        t.client.declare(&format!("mine{CONTROLS}-declared"), QueueType::Classic).await;
        let denied = t.client.get_queue(&format!("theirs{CONTROLS}-refused")).await;
        assert_fails(denied, Reason::AccessDenied, "theirs");

        let logged =
            async || ["-declared", "-refused"].iter().all(|&end| t.gateway.logs().contains(end));
        eventually("both names in the log", logged).await;
        let logs = t.gateway.logs().replace('\n', " ");
        assert!(!logs.contains(char::is_control), "{logs:?}");
    }
}
