//! Returns to the queue that are not the job's fault, and so use up none of its attempts.

use rabbitgate::pb::*;

use super::{KINDS, attempts, declare_jobs, die, drain, with_jobs_in};
use crate::{
    relayed::{broker_behind_relay, force_reconnect},
    sources::extend,
    support::*,
};

/// More than the deaths that set aside a job with one attempt.
const RETURNS: usize = 4;

fn with_one_attempt() -> ConsumeRequest {
    from_queue_with("jobs", attempts(1))
}

async fn next_on_its_first_attempt(worker: &mut Consumer) -> Delivery {
    let job = worker.next().await;
    assert_eq!((body(&job), job.attempt), ("0", 1));
    job
}

async fn assert_it_can_still_be_done(t: &Fixture, worker: &mut Consumer) {
    t.client.ack([&next_on_its_first_attempt(worker).await]).await.unwrap();
    assert_eq!(t.gateway.metric("jobs_set_aside_total").await, 0.0);
}

#[tokio::test]
async fn a_shutdown_uses_up_no_attempt() {
    for kind in KINDS {
        let mut t = Fixture::with("server.drain_time = '100ms'").await;
        declare_jobs(&t, kind, 1).await;

        for _ in 0..RETURNS {
            let mut worker = t.client.consume(with_one_attempt()).await;
            next_on_its_first_attempt(&mut worker).await;
            assert!(t.gateway.stop().await.success());
            t.gateway.restart().await;
            t.gateway.wait_for_health("broker", true).await;
            t.client = t.gateway.client();
        }

        assert_it_can_still_be_done(&t, &mut t.client.consume(with_one_attempt()).await).await;
    }
}

#[tokio::test]
async fn a_broker_outage_uses_up_no_attempt() {
    for kind in KINDS {
        let (t, relay) = broker_behind_relay("").await;
        declare_jobs(&t, kind, 1).await;
        let mut worker = t.client.consume(with_one_attempt()).await;

        for _ in 0..RETURNS {
            next_on_its_first_attempt(&mut worker).await;
            force_reconnect(&relay, &mut worker).await;
        }

        assert_it_can_still_be_done(&t, &mut worker).await;
    }
}

#[tokio::test]
async fn a_worker_that_leaves_during_its_drain_uses_up_no_attempt() {
    for kind in KINDS {
        let t = with_jobs_in(kind, 1).await;

        for _ in 0..RETURNS {
            let mut worker = t.client.consume(with_one_attempt()).await;
            next_on_its_first_attempt(&mut worker).await;
            drain(&t.client, &mut worker).await;
            die(&t, worker).await;
        }

        assert_it_can_still_be_done(&t, &mut t.client.consume(with_one_attempt()).await).await;
    }
}

#[tokio::test]
async fn a_deadline_that_passes_during_a_drain_uses_up_no_attempt() {
    for kind in KINDS {
        let t = with_jobs_in(kind, 1).await;

        for _ in 0..RETURNS {
            let mut worker = t.client.consume(with_one_attempt()).await;
            let job = next_on_its_first_attempt(&mut worker).await;
            drain(&t.client, &mut worker).await;
            extend(&t.client, &job, millis(10)).await.unwrap();
            worker.end().await.unwrap();
        }

        assert_it_can_still_be_done(&t, &mut t.client.consume(with_one_attempt()).await).await;
    }
}

#[tokio::test]
async fn a_job_that_is_too_large_for_a_pull_stays_in_its_queue() {
    let t = with_jobs_in(QueueType::Classic, 0).await;
    t.amqp.publish("jobs", vec![0; 5 << 20]).await;

    for _ in 0..10 {
        let request = PullRequest { auto_ack: true, ..crate::sources::pull_from("jobs") };
        assert_fails(crate::sources::pull(&t.client, request).await, Reason::TooLarge, "");
        t.amqp.wait_for_ready("jobs", 1).await;
    }

    assert_eq!(t.gateway.metric("jobs_set_aside_total").await, 0.0);
}
