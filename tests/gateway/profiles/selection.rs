//! Choosing among profiles and virtual hosts, and reloading them.

use rabbitgate::pb::*;

use super::{assert_reaches, broker, on_broker, profile};
use crate::support::*;

#[tokio::test]
async fn every_service_goes_to_the_profile_that_the_call_names() {
    let other = Vhost::new().await;
    let t = Fixture::with(&profile("other", &other.url())).await;
    let broker = broker("other", None);

    let queue = Some(queue_spec("jobs", QueueType::Classic));
    let declare = DeclareQueueRequest { queue, broker: broker.clone(), ..Default::default() };
    t.client.topology().declare_queue(declare).await.unwrap();
    t.client.publish(on_broker("other", to_queue("jobs", "one"))).await.unwrap();
    assert_eq!(other.amqp().await.ready("jobs").await, 1);
    let delivery =
        t.client.consume(ConsumeRequest { broker, ..from_queue("jobs") }).await.next().await;
    assert_eq!(body(&delivery), "one");

    assert_fails(t.client.get_queue("jobs").await, Reason::NotFound, "jobs");
    let unknown = t.client.publish(on_broker("unheard-of", to_queue("jobs", "two"))).await;
    assert_fails(unknown, Reason::NotFound, "unheard-of");
}

#[tokio::test]
async fn a_rule_covers_only_the_default_profile_unless_it_says_more() {
    let other = Vhost::new().await;
    let rule = "clients = [{ identity = '*', write = ['*'] }]";
    let t = Fixture::with(&(profile("other", &other.url()) + rule)).await;

    let elsewhere = t.client.publish(on_broker("other", to_queue("jobs", "one"))).await;

    assert_fails(elsewhere, Reason::AccessDenied, "");
    assert_reaches(&t.client, None, &t.amqp).await;
}

#[tokio::test]
async fn a_call_chooses_among_listed_virtual_hosts_and_the_prefix_spares_the_root() {
    let (rabbit, prefix) = (Rabbit::shared(), unique("tenant"));
    let own = rabbit.vhost_named(&format!("{prefix}-own")).await;
    let listed = rabbit.vhost_named(&format!("{prefix}-listed")).await;
    let address = format!("amqp://guest:guest@127.0.0.1:{}", rabbit.port);
    let settings =
        format!("brokers.default = {{ vhost_prefix = '{prefix}-', vhosts = ['listed', '/'] }}");
    let gateway = Gateway::on(&format!("{address}/own")).settings(&settings).start().await;
    let (client, root) = (gateway.client(), Amqp::connect(&format!("{address}/%2f")).await);

    assert_reaches(&client, None, &own.amqp().await).await;
    assert_reaches(&client, broker("default", Some("listed")), &listed.amqp().await).await;
    assert_reaches(&client, broker("default", Some("/")), &root).await;
    let broker = broker("default", Some("unlisted"));
    let unlisted = client.publish(PublishRequest { broker, ..to_queue("jobs", "one") }).await;
    assert_fails(unlisted, Reason::NotFound, "unlisted");
}

#[tokio::test]
async fn a_reload_adds_and_redirects_a_profile_without_disturbing_the_others() {
    let mut t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t.amqp.publish("jobs", "held").await;
    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let held = consumer.next().await;

    let places = [Vhost::new().await, Vhost::new().await];
    for place in &places {
        place.amqp().await.declare(&place.name, QueueType::Classic).await;
        t.gateway.reconfigure(&profile("moving", &place.url()));
        let request = on_broker("moving", to_queue(&place.name, "one"));
        eventually("the new profile", async || t.client.publish(request.clone()).await.is_ok())
            .await;
    }

    t.client.ack([&held]).await.unwrap();
}
