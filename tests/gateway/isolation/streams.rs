//! Headers that make RabbitMQ 4 fail as a message enters or leaves a stream.

use lapin::{BasicProperties, types::AMQPValue};
use rabbitgate::pb::{field_value::Kind, *};

use crate::{support::*, traffic::Bystander};

#[tokio::test]
async fn a_header_that_the_broker_would_choke_on_is_refused() {
    let t = Fixture::new().await;
    let bystander = Bystander::of(&t.gateway).await;
    t.amqp.declare("log", QueueType::Stream).await;

    for name in ["x-stream-filter-value", "x-amqp-1.0-properties", "x-routing-key", "x-cc"] {
        let request = with_header(to_queue("log", "body"), name, Kind::Int32Value(5));
        assert_fails(t.client.publish(request).await, Reason::InvalidRequest, name);
    }

    let filtered = with_header(to_queue("log", "body"), "x-stream-filter-value", string("north"));
    t.client.publish(filtered).await.unwrap();
    bystander.assert_undisturbed().await;
}

#[tokio::test]
async fn a_stream_that_the_broker_cannot_read_out_does_not_keep_interrupting_others() {
    let t = Fixture::new().await;
    t.amqp.declare("log", QueueType::Stream).await;
    let poison = amqp_table([("x-basic-type", AMQPValue::LongInt(5))]);
    t.amqp.publish_with("", "log", "poison", BasicProperties::default().with_headers(poison)).await;
    let first = StreamOffset { position: Some(stream_offset::Position::Offset(0)) };
    let options = ConsumeOptions { offset: Some(first), ..Default::default() };
    let mut reader =
        t.client.consumer().consume(from_queue_with("log", options)).await.unwrap().into_inner();

    // After READY, 3.10 delivers the message and 4.2 drops the connection.
    for _ in 0..2 {
        reader.message().await.unwrap();
    }

    let bystander = Bystander::of(&t.gateway).await;
    tokio::time::sleep(secs(1)).await;
    bystander.assert_undisturbed().await;
}
