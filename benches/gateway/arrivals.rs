//! The check that each message of a run arrives whole, and only once.

use std::{cell::Cell, time::Instant};

use rabbitgate::pb::{AmqpMessage, amqp_message::Body};
use tokio_util::sync::CancellationToken;

use crate::messages::Messages;

pub struct Arrivals {
    size: usize,
    times: Vec<Cell<Option<Instant>>>,
    missing: Cell<usize>,
    complete: CancellationToken,
}

impl Arrivals {
    pub fn new(messages: &Messages) -> Self {
        Self {
            size: messages.body.len(),
            times: vec![Cell::new(None); messages.count],
            missing: Cell::new(messages.count),
            complete: CancellationToken::new(),
        }
    }

    pub fn record_grpc(&self, message: Option<&AmqpMessage>) {
        let Some(AmqpMessage {
            body: Some(Body::Data(body)), properties: Some(properties), ..
        }) = message
        else {
            panic!("a message came without its body or properties");
        };
        self.record(properties.message_id(), body.len());
    }

    pub fn record_amqp(&self, delivery: &lapin::message::Delivery) {
        let id = delivery.properties.message_id().as_ref().map_or("", |id| id.as_str());
        self.record(id, delivery.data.len());
    }

    fn record(&self, id: &str, size: usize) {
        let number: usize = id.parse().expect("a message keeps its id");
        assert_eq!(size, self.size, "the size of message {number}");
        let earlier = self.times[number].replace(Some(Instant::now()));
        assert!(earlier.is_none(), "message {number} came twice");
        self.missing.set(self.missing.get() - 1);
        if self.is_complete() {
            self.complete.cancel();
        }
    }

    pub fn is_complete(&self) -> bool {
        self.missing.get() == 0
    }

    pub async fn completion(&self) {
        self.complete.cancelled().await;
    }

    pub fn assert_complete(&self) {
        assert!(self.is_complete(), "{} messages never came", self.missing.get());
    }

    /// When each message came, by number.
    pub fn times(&self) -> impl Iterator<Item = Instant> {
        self.times.iter().map(|time| time.get().expect("every message came"))
    }
}
