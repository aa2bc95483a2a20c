//! An exclusive consumer is either alone or refused.

use rabbitgate::pb::*;

use super::with_jobs_in;
use crate::support::*;

fn exclusively() -> ConsumeRequest {
    from_queue_with("jobs", ConsumeOptions { exclusive: Some(true), ..Default::default() })
}

#[tokio::test]
async fn a_classic_queue_refuses_a_second_exclusive_consumer() {
    let t = with_jobs_in(QueueType::Classic, 0).await;
    let _first = t.client.consume(exclusively()).await;

    assert_fails(t.client.try_consume(exclusively()).await, Reason::Conflict, "jobs");
}

#[tokio::test]
async fn it_is_unsupported_on_the_queues_that_would_ignore_it() {
    for kind in [QueueType::Quorum, QueueType::Stream] {
        let t = with_jobs_in(kind, 0).await;

        assert_fails(t.client.try_consume(exclusively()).await, Reason::Unsupported, "exclusive");
    }
}
