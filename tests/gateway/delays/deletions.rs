//! Someone deletes one of the gateway's queues or exchanges.

use super::worker::Worker;
use crate::support::*;

/// Twenty messages of 1.5 seconds follow each deletion.
async fn assert_on_time_after_deleting_each(queues: [&str; 2]) {
    let t = Fixture::new().await;
    let mut worker = Worker::start(&t, "jobs").await;

    worker.assert_on_time(1, millis(300)).await;

    for queue in queues {
        t.amqp.wait_for_consumers(queue, 1).await;
        t.amqp.delete(queue).await;

        worker.assert_on_time(10, millis(1500)).await;
    }
}

#[tokio::test]
async fn delays_come_on_time_after_their_first_or_a_later_wait_queue_is_deleted() {
    assert_on_time_after_deleting_each(["rabbitgate.wait.1000", "rabbitgate.wait.300"]).await;
}

#[tokio::test]
async fn delays_come_on_time_after_a_due_queue_is_deleted() {
    assert_on_time_after_deleting_each(["rabbitgate.wait.due", "rabbitgate.due"]).await;
}

#[tokio::test]
async fn retries_come_on_time_after_their_exchange_is_deleted() {
    let t = Fixture::new().await;
    let mut worker = Worker::start(&t, "jobs").await;
    worker.assert_on_time(1, millis(300)).await;

    t.amqp.channel.exchange_delete("rabbitgate.retry".into(), Default::default()).await.unwrap();

    worker.assert_on_time(3, millis(300)).await;
}
