//! The broker tells bindings apart by the width of their integers, which no listing shows.

use lapin::types::AMQPValue;
use rabbitgate::pb::{field_value::Kind, list_bindings_request::Resource, *};

use crate::support::*;

async fn with_reports(settings: &str) -> Fixture {
    let t = Fixture::with(settings).await;
    t.amqp.declare_exchange("reports", "headers").await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t
}

async fn bind_by_pages(t: &Fixture, pages: AMQPValue) {
    let (queue, exchange, key) = ("jobs".into(), "reports".into(), "".into());
    let arguments = amqp_table([("x-match", amqp_string("all")), ("pages", pages)]);
    t.amqp.channel.queue_bind(queue, exchange, key, Default::default(), arguments).await.unwrap();
}

/// Whether the gateway says that the binding existed.
async fn unbind(t: &Fixture, binding: Binding) -> Option<bool> {
    let request = UnbindRequest { binding: Some(binding), broker: None };
    t.client.topology().unbind(request).await.unwrap().into_inner().existed
}

async fn bindings_left(t: &Fixture) -> usize {
    t.vhost.list("bindings").await.iter().filter(|binding| binding["source"] == "reports").count()
}

fn by_pages(pages: i64) -> Binding {
    let headers = fields([("pages", Kind::Int64Value(pages))]);
    let header_match = Some(HeaderMatch { any: false, headers });
    Binding { header_match, ..queue_binding("reports", "", "jobs") }
}

async fn with_listing() -> Fixture {
    let url = Rabbit::shared().management_url();
    with_reports(&format!("brokers.default.management_url = {url:?}")).await
}

#[tokio::test]
async fn a_listed_binding_is_removed_whatever_the_width_of_its_integer() {
    let t = with_listing().await;
    for pages in [
        AMQPValue::ShortShortInt(5),
        AMQPValue::ShortInt(5),
        AMQPValue::LongInt(5),
        AMQPValue::LongUInt(5),
        AMQPValue::LongLongInt(5),
    ] {
        bind_by_pages(&t, pages.clone()).await;
        let resource = Some(Resource::Exchange("reports".into()));
        let request = ListBindingsRequest { resource, broker: None };
        let mut listed = t.client.topology().list_bindings(request).await.unwrap().into_inner();

        assert_eq!(unbind(&t, listed.bindings.remove(0)).await, Some(true), "{pages:?}");

        assert_eq!(bindings_left(&t).await, 0, "{pages:?}");
    }
}

#[tokio::test]
async fn a_binding_with_another_number_stays() {
    let t = with_listing().await;
    bind_by_pages(&t, AMQPValue::ShortInt(5)).await;

    assert_eq!(unbind(&t, by_pages(6)).await, Some(false));

    assert_eq!(bindings_left(&t).await, 1);
}

#[tokio::test]
async fn without_the_management_api_the_two_common_widths_are_removed() {
    let t = with_reports("").await;
    for pages in [AMQPValue::LongInt(5), AMQPValue::LongLongInt(5)] {
        bind_by_pages(&t, pages.clone()).await;

        assert_eq!(unbind(&t, by_pages(5)).await, None);

        assert_eq!(bindings_left(&t).await, 0, "{pages:?}");
    }
}
