//! A job that kills or hangs every worker that starts on it.

use lapin::BasicProperties;
use rabbitgate::pb::{field_value::Kind, *};
use tokio::time::{sleep, timeout};

use super::{DEAD, KINDS, attempts, die, with_jobs_in};
use crate::{
    sources::{no_source, queue_source},
    support::*,
};

/// It comes first, so the others are prefetched beside it and lost with it.
const POISON: &str = "0";
const JOBS: usize = 6;

/// Lets the workers run until the queue is empty.
async fn assert_only_the_poison_is_set_aside(t: &Fixture, workers: impl Future<Output = ()>) {
    let finished = async {
        t.gateway.wait_for_metric("jobs_set_aside_total", 1.0).await;
        t.gateway.wait_for_metric(r#"settlements_total{action="ack"}"#, (JOBS - 1) as f64).await;
        t.gateway.wait_for_metric("unsettled_deliveries", 0.0).await;
    };
    tokio::select! {
        () = finished => {}
        () = workers => unreachable!(),
    }

    t.amqp.wait_for_consumers("jobs", 0).await;
    assert_eq!(t.amqp.ready("jobs").await, 0);
    assert_eq!(t.amqp.drain_bodies(DEAD).await, [POISON]);
}

#[tokio::test]
async fn a_job_that_kills_its_workers_is_set_aside_and_those_beside_it_are_done() {
    for kind in KINDS {
        let t = with_jobs_in(kind, JOBS).await;
        let mut fatal_attempts = Vec::new();

        let workers = async {
            loop {
                let mut worker = t.client.consume(from_queue_with("jobs", attempts(3))).await;
                let mut job = worker.next().await;
                while body(&job) != POISON {
                    assert_eq!(job.attempt, 1, "{kind:?}");
                    t.client.ack([&job]).await.unwrap();
                    job = worker.next().await;
                }
                fatal_attempts.push(job.attempt);
                die(&t, worker).await;
            }
        };
        assert_only_the_poison_is_set_aside(&t, workers).await;

        // A death among other jobs uses up no attempt, so the first one repeats.
        fatal_attempts.dedup();
        assert_eq!(fatal_attempts, [1, 2, 3], "{kind:?}");
    }
}

#[tokio::test]
async fn jobs_that_differ_from_the_poison_only_in_a_header_are_done() {
    let t = with_jobs_in(QueueType::Classic, 0).await;
    for number in 0..JOBS as i32 {
        let numbered =
            BasicProperties::default().with_headers(amqp_table([("x-job", number.into())]));
        t.amqp.publish_with("", "jobs", POISON, numbered).await;
    }
    let is_poison = |job: &Delivery| {
        job.message.as_ref().unwrap().headers["x-job"].kind == Some(Kind::Int32Value(0))
    };

    let workers = async {
        loop {
            let mut worker = t.client.consume(from_queue_with("jobs", attempts(3))).await;
            while let job = worker.next().await
                && !is_poison(&job)
            {
                t.client.ack([&job]).await.unwrap();
            }
            die(&t, worker).await;
        }
    };
    assert_only_the_poison_is_set_aside(&t, workers).await;
}

#[tokio::test]
async fn a_slower_job_from_another_source_of_the_same_worker_is_not_set_aside() {
    let t = with_jobs_in(QueueType::Classic, 1).await;
    t.amqp.declare("reports", QueueType::Classic).await;
    t.amqp.publish("reports", "report").await;
    let sources = ["jobs", "reports"].map(queue_source).into();
    let both = ConsumeRequest { sources, options: Some(attempts(3)), ..no_source() };

    // The report is done only if the poison does not come while it runs.
    let workers = async {
        loop {
            let mut worker = t.client.consume(both.clone()).await;
            let mut job = worker.next().await;
            while body(&job) != POISON && timeout(millis(500), worker.next()).await.is_err() {
                t.client.ack([&job]).await.unwrap();
                job = worker.next().await;
            }
            sleep(millis(50)).await;
            die(&t, worker).await;
        }
    };
    let finished = async {
        t.gateway.wait_for_metric(r#"settlements_total{action="ack"}"#, 1.0).await;
        t.gateway.wait_for_metric("jobs_set_aside_total", 1.0).await;
    };
    tokio::select! {
        () = finished => assert_eq!(t.amqp.drain_bodies(DEAD).await, [POISON]),
        () = workers => unreachable!(),
    }
}

/// The worker does one job at a time, so those behind the slow one miss their deadlines too.
async fn assert_a_slow_job_is_set_aside(kind: QueueType) {
    let t = with_jobs_in(kind, JOBS).await;
    let options = ConsumeOptions { ack_deadline: proto_duration(secs(1)), ..attempts(3) };

    let working = async {
        let mut worker = t.client.consume(from_queue_with("jobs", options)).await;
        loop {
            let job = worker.next().await;
            if body(&job) == POISON {
                sleep(millis(1600)).await;
            }
            if let Err(status) = t.client.ack([&job]).await {
                assert_eq!(reason(&status), Reason::StaleAck, "{status:?}");
            }
        }
    };
    assert_only_the_poison_is_set_aside(&t, working).await;
}

#[tokio::test]
async fn a_job_that_always_outlasts_its_deadline_is_set_aside_from_a_classic_queue() {
    assert_a_slow_job_is_set_aside(QueueType::Classic).await;
}

#[tokio::test]
async fn a_job_that_always_outlasts_its_deadline_is_set_aside_from_a_quorum_queue() {
    assert_a_slow_job_is_set_aside(QueueType::Quorum).await;
}
