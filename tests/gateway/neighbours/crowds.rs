//! More identities and exchanges than could each have a connection or a channel.

use futures_util::{StreamExt, future::join_all, stream};
use lapin::{ExchangeKind, options::ExchangeDeclareOptions};
use rabbitgate::pb::*;

use super::{declare_route, on_node};
use crate::{outbox::publish_all, support::*};

#[tokio::test]
async fn a_thousand_identities_take_a_bounded_number_of_connections_and_threads() {
    const IDENTITIES: usize = 1000;
    /// For each of publishing and consuming there are 32 own and 4 shared ones. Topology has 24.
    const CONNECTIONS: usize = 100;
    let node = Node::start("").await;
    let t = on_node(&node, "").await;
    for queue in ["published", "idle"] {
        t.amqp.declare(queue, QueueType::Classic).await;
    }
    let threads_before = t.gateway.process.threads();

    let arrivals = stream::iter(numbers(0..IDENTITIES)).map(|name| {
        let client = t.gateway.client_as(&name);
        async move {
            client.publish(to_queue("published", name)).await.unwrap();
            (client.consume(from_queue("idle")).await, client)
        }
    });
    let _crowd: Vec<_> = arrivals.buffer_unordered(16).collect().await;

    let connections = t.gateway.metric("broker_connections").await as usize;
    let threads = t.gateway.process.threads();
    println!("{IDENTITIES} identities: {connections} broker connections and {threads} threads");
    assert!(connections <= CONNECTIONS, "{connections} connections");
    assert!(threads <= threads_before + CONNECTIONS, "{threads} threads, from {threads_before}");
    assert_eq!(t.amqp.ready("published").await, IDENTITIES);
    assert_eq!(t.amqp.consumers("idle").await, IDENTITIES);
}

/// An alternate exchange routes as a binding would, and saves a call for each.
async fn declare_leading_to_all(vhost: &Vhost, exchanges: &[String]) {
    let amqp = vhost.amqp().await;
    for name in exchanges {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        let arguments = amqp_table([("alternate-exchange", amqp_string("all"))]);
        let (name, kind) = (name.as_str().into(), ExchangeKind::Direct);
        amqp.channel.exchange_declare(name, kind, options, arguments).await.unwrap();
    }
}

#[tokio::test]
async fn an_idle_gateway_takes_a_batch_to_three_thousand_exchanges() {
    let node = Node::start("").await;
    let t = on_node(&node, "").await;
    declare_route(&t.amqp, "all").await;
    let mut exchanges = numbers(0..3000);
    join_all(exchanges.chunks(200).map(|some| declare_leading_to_all(&t.vhost, some))).await;

    let started = std::time::Instant::now();
    publish_all(&t.client, exchanges.iter().map(|name| to_exchange(name, "", name))).await;
    println!("a batch to 3,000 exchanges took {:.1?}", started.elapsed());

    let mut arrived = t.amqp.drain_bodies("all").await;
    arrived.sort();
    exchanges.sort();
    assert!(arrived == exchanges, "{} arrived, and not one from each exchange", arrived.len());
}
