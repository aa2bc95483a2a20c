use rabbitgate::pb::QueueType;

use super::Shell;
use crate::support::*;

#[tokio::test]
async fn parked_messages_are_listed_read_retried_and_dropped() {
    let t = Fixture::with(r#"server.data_dir = "data""#).await;
    let shell = Shell::for_gateway(&t.gateway);
    shell.ok("for body in kept dropped; do rabbitgate publish -q late --guarantee stored $body; done").await;
    t.gateway.wait_for_metric("outbox_parked_messages", 2.0).await;

    let parked = shell.json_lines("rabbitgate outbox list --format jsonl").await;
    assert_eq!(parked[0]["reason"], "UNROUTABLE");
    let (kept, dropped) = (&parked[0]["id"], &parked[1]["id"]);
    assert_eq!(shell.json_lines(&format!("rabbitgate outbox get {kept}")).await[0]["body"], "kept");

    t.amqp.declare("late", QueueType::Classic).await;
    shell.ok(&format!("rabbitgate outbox drop {dropped}; rabbitgate outbox retry {kept}")).await;
    assert_eq!(t.amqp.get("late").await.data, b"kept");
    assert_eq!(shell.ok("rabbitgate outbox list --format jsonl").await, "");
    shell.run(&format!("rabbitgate outbox get {dropped}")).await.exits(66, "NOT_FOUND");
}
