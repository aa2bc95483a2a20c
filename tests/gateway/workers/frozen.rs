//! A worker that has stopped working, on a connection that still answers pings.

use rabbitgate::pb::{field_value::Kind, *};

use super::{KINDS, with_jobs_in};
use crate::{sources::ack_deadline, support::*};

const JOBS: usize = 5;

#[tokio::test]
async fn jobs_past_their_deadline_go_to_a_healthy_worker() {
    for kind in KINDS {
        let t = with_jobs_in(kind, JOBS).await;
        // With this priority the broker always prefers it, so no job gets away by taking turns.
        let arguments = fields([("x-priority", Kind::Int32Value(10))]);
        let options = ConsumeOptions { arguments, ..ack_deadline(secs(2)) };
        let mut frozen = t.client.consume(from_queue_with("jobs", options)).await;
        frozen.take(JOBS).await;

        let healthy = t.gateway.client();
        let mut worker = healthy.consume(from_queue("jobs")).await;
        let rescued = worker.take(JOBS).await;

        healthy.ack(&rescued).await.unwrap();
        let mut done = bodies(&rescued);
        done.sort();
        assert_eq!(done, numbers(0..JOBS), "{kind:?}");
        assert_eq!(t.gateway.metric("jobs_set_aside_total").await, 0.0, "{kind:?}");
    }
}
