//! A stored message over which the broker closes the whole connection.

use std::collections::HashSet;

use rabbitgate::pb::{field_value::Kind, *};

use super::{
    drain_numbers,
    migration::{add_to_fixture, on_the_fixture, publication},
};
use crate::support::*;

#[tokio::test]
async fn a_message_that_makes_the_broker_close_its_connection_is_parked_and_no_other() {
    let vhost = Vhost::new().await;
    let amqp = vhost.amqp().await;
    for queue in ["jobs", "more"] {
        amqp.declare(queue, QueueType::Classic).await;
    }
    // The broker cannot decode NaN. Publish refuses it, so it is put straight into the outbox.
    let mut publications = Vec::from_iter((0..5).map(|number| publication(number, 16)));
    publications[2].headers = fields([("ratio", Kind::DoubleValue(f64::NAN))]);
    let launch = on_the_fixture(&vhost.url());
    add_to_fixture(&launch, &publications);

    let gateway = launch.start().await;

    // The fixture has a parked message of its own.
    gateway.wait_for_metric("outbox_parked_messages", 2.0).await;
    gateway.wait_for_metric("outbox_messages", 0.0).await;
    let mut outbox = gateway.client().outbox();
    let listed = outbox.list_parked(ListParkedRequest::default()).await.unwrap().into_inner();
    let [_, parked]: [ParkedMessage; 2] = listed.parked.try_into().unwrap();
    assert_eq!(parked.message_id, "2");
    let failure = parked.failure.unwrap();
    assert_eq!(failure.reason(), Reason::InvalidRequest);
    assert!(failure.message.contains("closed its connection"), "{failure:?}");

    // Those that were in flight beside it may have been sent twice.
    let (mut arrived, mut seen) = (drain_numbers(&amqp, "more").await, HashSet::new());
    arrived.retain(|number| seen.insert(*number));
    assert_eq!(arrived, [0, 1, 3, 4]);
}
