//! The numbered messages of one run, the same in gRPC's form and in AMQP's.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;
use lapin::{
    BasicProperties, Channel, Confirmation, options::BasicPublishOptions, types::FieldTable,
};
use rabbitgate::pb::{
    AmqpMessage, FieldValue, Guarantee, MessageProperties, PublishRequest, amqp_message::Body,
};

use crate::{
    support::{amqp_string, field, millis, proto_duration, string, unique},
    workload::{Feature, Workload},
};

/// Of a delayed or retried message.
pub const DELAY: Duration = millis(10);

#[derive(Clone)]
pub struct Messages {
    pub count: usize,
    pub body: Bytes,
    /// Names that no other run has. Messages go to each in turn.
    pub queues: Vec<String>,
    /// Where the direct side lets messages wait out the delay.
    pub waiting_queue: String,
    exchanges: Vec<String>,
    feature: Feature,
    headers: BTreeMap<String, FieldValue>,
    shared_properties: BasicProperties,
}

impl Messages {
    pub fn new(workload: &Workload, exchanges: &[String], count: usize) -> Self {
        let run = unique("bench");
        let queues: Vec<_> = (0..workload.queues).map(|n| format!("{run}.{n}")).collect();
        let (mut headers, mut table) = (BTreeMap::new(), FieldTable::default());
        for n in 0..workload.headers {
            let (name, value) = (format!("header-{n}"), format!("the value of header {n}"));
            table.insert(name.as_str().into(), amqp_string(&value));
            headers.insert(name, field(string(&value)));
        }
        let mut shared_properties = BasicProperties::default().with_delivery_mode(2);
        if workload.headers > 0 {
            shared_properties = shared_properties.with_headers(table);
        }
        Self {
            count,
            body: body(workload.size, &queues[0]),
            queues,
            waiting_queue: format!("{run}.waiting"),
            exchanges: exchanges.to_vec(),
            feature: workload.feature(),
            headers,
            shared_properties,
        }
    }

    /// The queue of a workload that has only one.
    pub fn queue(&self) -> &str {
        &self.queues[0]
    }

    /// The batches of one sender among several, which take turns.
    pub fn share(
        &self,
        sender: usize,
        senders: usize,
        batch: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let count = self.count;
        (sender * batch..count)
            .step_by(senders * batch)
            .map(move |first| first..count.min(first + batch))
    }

    pub fn requests(&self, numbers: impl IntoIterator<Item = usize>) -> Vec<PublishRequest> {
        numbers.into_iter().map(|number| self.request(number)).collect()
    }

    pub fn request(&self, number: usize) -> PublishRequest {
        let (exchange, queue) = self.route(number);
        let message = AmqpMessage {
            body: Some(Body::Data(self.body.clone())),
            properties: Some(MessageProperties {
                message_id: Some(id(number)),
                ..Default::default()
            }),
            headers: self.headers.clone(),
        };
        let mut request = PublishRequest {
            exchange: exchange.into(),
            message: Some(message),
            ..Default::default()
        };
        match self.feature {
            Feature::Plain => {}
            Feature::Stored => request.set_guarantee(Guarantee::Stored),
            Feature::Buffered => request.set_guarantee(Guarantee::Buffered),
            Feature::Idempotent => request.idempotency_key = format!("{queue}/{number}"),
            Feature::Delayed => request.delay = proto_duration(DELAY),
            Feature::FieldKey => request.publisher = "field".into(),
            Feature::CelKey => request.publisher = "cel".into(),
        }
        if request.publisher.is_empty() {
            request.routing_key = queue.into();
        }
        request
    }

    pub fn properties(&self, number: usize) -> BasicProperties {
        self.shared_properties.clone().with_message_id(id(number).into())
    }

    /// Publishes over AMQP, and waits for the confirm. It sends when first polled.
    pub async fn send(&self, channel: &Channel, number: usize) {
        let route = match self.feature {
            Feature::Delayed => ("", self.waiting_queue.as_str()),
            _ => self.route(number),
        };
        self.send_with(channel, route, self.properties(number)).await;
    }

    pub async fn send_with(
        &self,
        channel: &Channel,
        (exchange, key): (&str, &str),
        properties: BasicProperties,
    ) {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        let sending =
            channel.basic_publish(exchange.into(), key.into(), options, &self.body, properties);
        let confirm = sending.await.unwrap();
        assert_eq!(confirm.await.unwrap(), Confirmation::Ack(None));
    }

    fn route(&self, number: usize) -> (&str, &str) {
        let exchange = match self.exchanges.len() {
            0 => "",
            exchanges => self.exchanges[number % exchanges].as_str(),
        };
        (exchange, self.queues[number % self.queues.len()].as_str())
    }
}

/// The message's number, as long as the usual random id.
pub fn id(number: usize) -> String {
    format!("{number:032}")
}

/// Where there is room, JSON that names the queue, for the publishers that read their key from it.
fn body(size: usize, queue: &str) -> Bytes {
    let json =
        |padding: &str| format!(r#"{{"queue":"{queue}","urgent":false,"text":"{padding}"}}"#);
    match size.checked_sub(json("").len()) {
        Some(room) => json(&"x".repeat(room)).into(),
        None => "x".repeat(size).into(),
    }
}
