//! Requests and replies. Both sides call the same lapin responder, which echoes the body.

use futures_util::{StreamExt, stream};
use lapin::{Channel, Consumer, options::BasicConsumeOptions};
use rabbitgate::pb::CallRequest;

use crate::{
    arrivals::Arrivals,
    messages::{Messages, id},
    meter::Sample,
    rig::Rig,
    workload::Side,
};

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub async fn run(rig: &Rig, side: Side, messages: &Messages) -> Sample {
    let responder = rig.admin.connection.create_channel().await.unwrap();
    let mut requests = consume(&responder, messages.queue()).await;
    let arrivals = Arrivals::new(messages);
    let responding = (&mut requests)
        .take(messages.count)
        .for_each_concurrent(None, |request| echo(&responder, request.unwrap()));
    let calling = async {
        match side {
            Side::Gateway => through_gateway(rig, messages, &arrivals).await,
            Side::Direct => direct(rig, messages, &arrivals).await,
        }
    };
    let start = rig.meter.start();
    tokio::join!(responding, calling);
    let sample = rig.meter.since(start);
    arrivals.assert_complete();
    responder.close(200, "".into()).await.unwrap();
    sample
}

async fn consume(channel: &Channel, queue: &str) -> Consumer {
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    channel.basic_consume(queue.into(), "".into(), options, Default::default()).await.unwrap()
}

async fn echo(channel: &Channel, request: lapin::message::Delivery) {
    let asked = &request.properties;
    let properties = lapin::BasicProperties::default()
        .with_correlation_id(asked.correlation_id().clone().unwrap())
        .with_message_id(asked.message_id().clone().unwrap());
    let (caller, options) = (asked.reply_to().clone().unwrap(), Default::default());
    channel.basic_publish("".into(), caller, options, &request.data, properties).await.unwrap();
}

async fn through_gateway(rig: &Rig, messages: &Messages, arrivals: &Arrivals) {
    let call = |number: usize| async move {
        let request = CallRequest { request: Some(messages.request(number)) };
        let response = rig.grpc[0].publisher().call(request).await.unwrap();
        arrivals.record_grpc(response.get_ref().reply.as_ref());
    };
    stream::iter(0..messages.count).for_each_concurrent(rig.workload.window, call).await;
}

async fn direct(rig: &Rig, messages: &Messages, arrivals: &Arrivals) {
    let channel = &rig.direct[0];
    let mut replies = consume(channel, REPLY_TO).await;
    let call = |(number, ()): (usize, ())| async move {
        if number < messages.count {
            let properties = messages
                .properties(number)
                .with_reply_to(REPLY_TO.into())
                .with_correlation_id(id(number).into());
            messages.send_with(channel, ("", messages.queue()), properties).await;
        }
    };
    // The window starts empty, and each reply frees a place in it.
    let freed =
        (&mut replies).take(messages.count).map(|reply| arrivals.record_amqp(&reply.unwrap()));
    let places = stream::repeat(()).take(rig.workload.window).chain(freed);
    places.enumerate().for_each_concurrent(None, call).await;
    channel.basic_cancel(replies.tag(), Default::default()).await.unwrap();
}
