//! What must not keep a job from its retry or its dead-letter queue, and what happens if something does.

use lapin::BasicProperties;
use rabbitgate::pb::*;

use super::{DEAD, KINDS, attempts, declare_jobs, die, with_jobs_in};
use crate::{outbox::declare_full, retries::retry_after, support::*};

#[tokio::test]
async fn read_on_a_queue_is_enough_to_set_its_jobs_aside() {
    for kind in KINDS {
        let t = Fixture::with("clients = [{ identity = '*', read = ['jobs'] }]").await;
        declare_jobs(&t, kind, 1).await;
        let mut worker = t.client.consume(from_queue_with("jobs", attempts(2))).await;

        for _ in 0..2 {
            retry_after(&t.client, [&worker.next().await], millis(10)).await.unwrap();
        }

        assert_eq!(t.amqp.get(DEAD).await.data, b"0", "{kind:?}");
        assert_fails(t.client.publish(to_queue(DEAD, "other")).await, Reason::AccessDenied, DEAD);
    }
}

#[tokio::test]
async fn a_foreign_job_whose_headers_nearly_fill_a_frame_is_retried_and_set_aside() {
    let trace = "x".repeat(130_000);
    for kind in KINDS {
        let t = with_jobs_in(kind, 0).await;
        let headers = amqp_table([("trace", amqp_string(&trace))]);
        let properties = BasicProperties::default().with_headers(headers);
        t.amqp.publish_with("", "jobs", "job", properties).await;
        let mut worker = t.client.consume(from_queue_with("jobs", attempts(2))).await;

        for attempt in 1..=2 {
            let job = worker.next().await;
            assert_eq!((body(&job), job.attempt), ("job", attempt), "{kind:?}");
            let header = &job.message.as_ref().unwrap().headers["trace"];
            assert!(*header == field(string(&trace)), "{kind:?}: the header changed");
            retry_after(&t.client, [&job], millis(10)).await.unwrap();
        }

        let dead = t.amqp.get(DEAD).await;
        assert_eq!(dead.data, b"job", "{kind:?}");
        let header = &dead.properties.headers().as_ref().unwrap().inner()["trace"];
        assert!(*header == amqp_string(&trace), "{kind:?}: the header changed");
    }
}

/// The worker is there first, so that the job cannot expire before its first delivery.
async fn worker_with_expiring_job(t: &Fixture, milliseconds: &str) -> (Consumer, Delivery) {
    let mut worker = t.client.consume(from_queue("jobs")).await;
    let properties = BasicProperties::default().with_expiration(milliseconds.into());
    t.amqp.publish_with("", "jobs", "job", properties).await;
    let job = worker.next().await;
    (worker, job)
}

#[tokio::test]
async fn a_job_that_expires_before_its_retry_is_set_aside_and_not_run_again() {
    for kind in KINDS {
        let t = with_jobs_in(kind, 0).await;
        let (mut worker, job) = worker_with_expiring_job(&t, "2000").await;

        retry_after(&t.client, [&job], secs(4)).await.unwrap();

        worker.assert_idle(secs(6)).await;
        assert_eq!(t.amqp.drain_bodies(DEAD).await, ["job"], "{kind:?}");
    }
}

#[tokio::test]
async fn a_retry_comes_with_only_the_rest_of_its_expiration() {
    for kind in KINDS {
        let t = with_jobs_in(kind, 0).await;
        let (mut worker, job) = worker_with_expiring_job(&t, "60000").await;

        retry_after(&t.client, [&job], secs(1)).await.unwrap();

        let left = worker.next().await.message.unwrap().properties.unwrap().expiration.unwrap();
        assert!((30..60).contains(&left.seconds), "{kind:?}: {left:?}");
    }
}

#[tokio::test]
async fn a_job_that_cannot_be_set_aside_stays_queued_and_the_log_and_a_metric_say_so() {
    for kind in KINDS {
        let t = with_jobs_in(kind, 1).await;
        declare_full(&t.amqp, DEAD).await;
        let request = from_queue_with("jobs", attempts(1));

        // Two deaths make it a suspect, the third uses up its attempt, and the fourth finds it stuck.
        for _ in 0..4 {
            let mut worker = t.client.consume(request.clone()).await;
            assert_eq!(body(&worker.next().await), "0", "{kind:?}");
            die(&t, worker).await;
        }

        t.amqp.wait_for_ready("jobs", 1).await;
        assert_eq!(t.gateway.metric("set_aside_failures_total").await, 1.0, "{kind:?}");
        assert_eq!(t.gateway.metric("jobs_set_aside_total").await, 0.0, "{kind:?}");
        let line = t.gateway.wait_for_log("cannot set a job aside").await;
        assert_eq!(line["queue"], "jobs");
        assert!(line["cause"].as_str().unwrap().contains("refused"), "{line}");

        assert_eq!(t.amqp.get(DEAD).await.data, b"filler");
        let _worker = t.client.consume(request).await;
        assert_eq!(t.amqp.get(DEAD).await.data, b"0", "{kind:?}");
    }
}
