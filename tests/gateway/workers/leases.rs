//! Leases on a queue that has a consumer timeout of its own. RabbitMQ obeys that from 3.12, and
//! before it only the broker's, which the profile states.

use std::time::Duration;

use lapin::types::AMQPValue;
use rabbitgate::pb::{field_value::Kind, *};

use super::broker_is_at_least;
use crate::{
    sources::{ack_deadline, extend},
    support::*,
};

const SHORT: Duration = secs(120);
const LONG: Duration = secs(1800);
/// Between the two timeouts.
const LEASE: Duration = secs(600);
/// Each is also the name of a queue.
const TYPES: [(&str, QueueType); 2] =
    [("classic", QueueType::Classic), ("quorum", QueueType::Quorum)];

fn profile_with(timeout: Duration) -> String {
    format!("brokers.default.consumer_timeout = '{}s'", timeout.as_secs())
}

async fn declared_by_the_gateway(profile: Duration, queue: Duration) -> Fixture {
    let t = Fixture::with(&profile_with(profile)).await;
    for (name, kind) in TYPES {
        let arguments =
            fields([("x-consumer-timeout", Kind::Int64Value(queue.as_millis() as i64))]);
        t.client.declare_queue(QueueSpec { arguments, ..queue_spec(name, kind) }).await.unwrap();
    }
    t
}

/// Only the management API shows the arguments of another client's queue.
async fn declared_by_another_client(profile: Duration, queue: Duration) -> Fixture {
    let (profile, url) = (profile_with(profile), Rabbit::shared().management_url());
    let t = Fixture::with(&format!("{profile}\nbrokers.default.management_url = {url:?}")).await;
    for (name, _) in TYPES {
        let timeout = ("x-consumer-timeout", AMQPValue::LongLongInt(queue.as_millis() as i64));
        t.amqp.declare_with(name, amqp_table([("x-queue-type", amqp_string(name)), timeout])).await;
    }
    t
}

/// Asks for the lease both ways: as an extension, and as a consumer's ack deadline.
async fn assert_lease(t: &Fixture, is_allowed: bool) {
    for (queue, _) in TYPES {
        t.amqp.publish(queue, "job").await;
        let mut worker = t.client.consume(from_queue(queue)).await;
        let job = worker.next().await;

        let extended = extend(&t.client, &job, LEASE).await;
        let consumed = t.client.try_consume(from_queue_with(queue, ack_deadline(LEASE))).await;

        for outcome in [extended, consumed.map(drop)] {
            if is_allowed {
                outcome.unwrap();
            } else {
                assert_fails(outcome, Reason::InvalidRequest, "consumer timeout");
            }
        }
        extend(&t.client, &job, SHORT / 2).await.unwrap();
        t.client.ack([&job]).await.unwrap();
    }
}

#[tokio::test]
async fn a_queue_declared_for_long_jobs_can_have_long_leases() {
    let t = declared_by_the_gateway(SHORT, LONG).await;
    assert_lease(&t, broker_is_at_least(&t, 3, 12).await).await;
}

#[tokio::test]
async fn no_lease_is_promised_beyond_a_queues_own_timeout() {
    let t = declared_by_the_gateway(LONG, SHORT).await;
    assert_lease(&t, !broker_is_at_least(&t, 3, 12).await).await;
}

#[tokio::test]
async fn a_foreign_queue_for_long_jobs_can_have_long_leases() {
    let t = declared_by_another_client(SHORT, LONG).await;
    assert_lease(&t, broker_is_at_least(&t, 3, 12).await).await;
}

#[tokio::test]
async fn no_lease_is_promised_beyond_a_foreign_queues_own_timeout() {
    let t = declared_by_another_client(LONG, SHORT).await;
    assert_lease(&t, !broker_is_at_least(&t, 3, 12).await).await;
}
