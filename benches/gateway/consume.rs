//! Consuming, timed until the broker has every acknowledgement.

use std::{cell::Cell, future::ready};

use futures_util::{
    FutureExt, StreamExt,
    future::join_all,
    stream::{self, LocalBoxStream},
};
use lapin::{
    Channel, Consumer,
    options::{BasicAckOptions, BasicConsumeOptions},
    types::FieldTable,
};
use rabbitgate::pb::{
    AckRequest, ConsumeOptions, ConsumeRequest, ConsumeStreamRequest, Delivery, NackAction,
    NackRequest, PullRequest, QueueType, StreamOffset, StreamPosition,
    consume_stream_request::Command, stream_offset::Position,
};
use tokio::sync::{Barrier, mpsc::unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::{
    arrivals::Arrivals,
    messages::{DELAY, Messages},
    meter::{Sample, Start},
    publish,
    rig::Rig,
    support::{Client, amqp_string, from_queue_with, proto_duration, secs},
    workload::{Baseline, Intake, MIB, Side},
};

type Batches = LocalBoxStream<'static, Vec<Delivery>>;

pub async fn run(rig: &Rig, side: Side, messages: &Messages, intake: Intake) -> Sample {
    publish::fill(rig, messages).await;
    receive(rig, side, messages, intake, &Arrivals::new(messages)).await
}

/// Checks by consuming them that all the messages are in their queue.
pub async fn read_back(rig: &Rig, messages: &Messages) {
    receive(rig, Side::Direct, messages, Intake::Acked, &Arrivals::new(messages)).await;
}

pub async fn receive(
    rig: &Rig,
    side: Side,
    messages: &Messages,
    intake: Intake,
    arrivals: &Arrivals,
) -> Sample {
    let (crowd, start) = (Barrier::new(rig.workload.clients), Cell::new(rig.meter.start()));
    let run = Run { rig, messages, intake, arrivals, crowd, start };
    // Consumers stay attached until the clock has stopped.
    let sample = match side {
        Side::Gateway if intake == Intake::ConsumeStream => {
            run.settle_on_the_stream(&rig.grpc[0]).await;
            run.stop()
        }
        Side::Gateway => {
            let _streams =
                join_all(rig.grpc.iter().map(|client| run.settle_by_calls(client))).await;
            run.stop()
        }
        Side::Direct => {
            let consumers = join_all(rig.direct.iter().map(|channel| run.direct(channel))).await;
            let sample = run.stop();
            for (channel, consumer) in rig.direct.iter().zip(consumers) {
                channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
            }
            sample
        }
    };
    arrivals.assert_complete();
    sample
}

struct Run<'a> {
    rig: &'a Rig,
    messages: &'a Messages,
    intake: Intake,
    arrivals: &'a Arrivals,
    crowd: Barrier,
    start: Cell<Start>,
}

impl Run<'_> {
    /// A crowd takes longer to attach than to empty the queue, so its clock starts once all have.
    async fn attached(&self) {
        if self.rig.workload.clients > 1 && self.crowd.wait().await.is_leader() {
            self.start.set(self.rig.meter.start());
        }
    }

    fn stop(&self) -> Sample {
        self.rig.meter.since(self.start.get())
    }

    async fn direct(&self, channel: &Channel) -> Consumer {
        let workload = &self.rig.workload;
        let prefetch = || channel.basic_qos(workload.window as u16, Default::default());
        prefetch().await.unwrap();
        let no_ack = self.intake == Intake::AutoAck;
        let options = BasicConsumeOptions { no_ack, ..Default::default() };
        let mut arguments = FieldTable::default();
        if workload.queue_type == QueueType::Stream {
            arguments.insert("x-stream-offset".into(), amqp_string("first"));
        }
        let consume =
            channel.basic_consume(self.messages.queue().into(), "".into(), options, arguments);
        let mut consumer = consume.await.unwrap();
        self.attached().await;

        let deliveries = (&mut consumer).map(Result::unwrap).take_until(self.arrivals.completion());
        if self.intake == Intake::Retried {
            deliveries
                .for_each_concurrent(None, |delivery| self.retry_once(channel, delivery))
                .await;
        } else if workload.baseline == Baseline::AwaitedAcks {
            let accepting = deliveries.for_each(async |delivery| {
                self.arrivals.record_amqp(&delivery);
                delivery.ack(BasicAckOptions::default()).await.unwrap();
            });
            accepting.await;
        } else {
            let multiple = workload.baseline == Baseline::CumulativeAcks;
            let every = if multiple { workload.batch() as u64 } else { 1 };
            let accepting = deliveries.for_each(|delivery| {
                self.arrivals.record_amqp(&delivery);
                let tag = delivery.delivery_tag;
                if !no_ack && (tag.is_multiple_of(every) || self.arrivals.is_complete()) {
                    send_ack(channel, tag, multiple);
                }
                ready(())
            });
            accepting.await;
        }
        // One round trip shows that the broker has the acks.
        prefetch().await.unwrap();
        consumer
    }

    /// What an AMQP client does to retry: a confirmed copy to a waiting queue, and then the ack.
    async fn retry_once(&self, channel: &Channel, delivery: lapin::message::Delivery) {
        let headers = delivery.properties.headers().as_ref();
        if headers.is_some_and(|headers| headers.contains_key("x-death")) {
            self.arrivals.record_amqp(&delivery);
        } else {
            let route = ("", self.messages.waiting_queue.as_str());
            self.messages.send_with(channel, route, delivery.properties.clone()).await;
        }
        send_ack(channel, delivery.delivery_tag, false);
    }

    fn request(&self) -> ConsumeRequest {
        let workload = &self.rig.workload;
        let first = StreamOffset { position: Some(Position::Named(StreamPosition::First as i32)) };
        let options = ConsumeOptions {
            prefetch: workload.window as u32,
            auto_ack: Some(self.intake == Intake::AutoAck),
            max_response_bytes: (workload.size + MIB).max(4 * MIB) as u32,
            offset: (workload.queue_type == QueueType::Stream).then_some(first),
            ..Default::default()
        };
        from_queue_with(self.messages.queue(), options)
    }

    async fn consume(&self, client: &Client) -> Batches {
        let mut consumer = client.consumer().max_decoding_message_size(32 * MIB);
        let mut responses = consumer.consume(self.request()).await.unwrap().into_inner();
        let first = responses.next().await;
        self.attached().await;
        stream::iter(first)
            .chain(responses)
            .map(|response| response.unwrap().deliveries)
            .boxed_local()
    }

    fn pull(&self, client: &Client) -> Batches {
        let request = PullRequest {
            queue: self.messages.queue().into(),
            max_messages: self.rig.workload.window as u32,
            wait: proto_duration(secs(1)),
            ..Default::default()
        };
        let pulls = stream::repeat((client.consumer(), request)).then(
            |(mut consumer, request)| async move {
                consumer.pull(request).await.unwrap().into_inner().deliveries
            },
        );
        pulls.boxed_local()
    }

    /// Goes on reading while the calls that settle earlier responses are in flight.
    async fn settle_by_calls(&self, client: &Client) -> Batches {
        let mut batches = match self.intake {
            Intake::Pull => self.pull(client),
            _ => self.consume(client).await,
        };
        let settler = self.rig.replica.as_ref().map_or(client, |(_, replica)| replica);
        let needed = (&mut batches).take_until(self.arrivals.completion());
        needed.for_each_concurrent(None, |deliveries| self.settle(settler, deliveries)).await;
        batches
    }

    async fn settle(&self, client: &Client, mut deliveries: Vec<Delivery>) {
        let fails =
            |delivery: &mut Delivery| self.intake == Intake::Retried && delivery.attempt == 1;
        let ack_ids: Vec<_> =
            deliveries.extract_if(.., fails).map(|failed| failed.ack_id).collect();
        let ack = self.accept(deliveries);
        if !ack_ids.is_empty() {
            let (action, delay) = (NackAction::Retry as i32, proto_duration(DELAY));
            let nack = NackRequest { ack_ids, action, delay, return_partial_success: false };
            client.consumer().nack(nack).await.unwrap();
        }
        if let Some(ack) = ack {
            client.consumer().ack(ack).await.unwrap();
        }
    }

    async fn settle_on_the_stream(&self, client: &Client) {
        let (commands, outgoing) = unbounded_channel();
        let request = |command| ConsumeStreamRequest { command: Some(command) };
        commands.send(request(Command::Start(self.request()))).unwrap();
        let mut consumer = client.consumer();
        let call = consumer.consume_stream(UnboundedReceiverStream::new(outgoing));
        let mut responses = call.await.unwrap().into_inner();
        let mut commands = Some(commands);
        while let Some(response) = responses.message().await.unwrap() {
            assert!(response.failures.is_empty(), "{:?}", response.failures[0]);
            if let (Some(ack), Some(commands)) = (self.accept(response.deliveries), &commands) {
                commands.send(request(Command::Ack(ack))).unwrap();
            }
            if self.arrivals.is_complete() {
                // After a half-close, the stream ends once everything is settled.
                commands = None;
            }
        }
    }

    /// Records the deliveries, and returns their acknowledgement if they need one.
    fn accept(&self, deliveries: Vec<Delivery>) -> Option<AckRequest> {
        for delivery in &deliveries {
            self.arrivals.record_grpc(delivery.message.as_ref());
        }
        (!deliveries.is_empty() && self.intake != Intake::AutoAck).then(|| AckRequest {
            ack_ids: deliveries.into_iter().map(|delivery| delivery.ack_id).collect(),
            return_partial_success: false,
        })
    }
}

/// The first poll queues the frame. Waiting for its write as well would cost a wake-up each time.
fn send_ack(channel: &Channel, tag: u64, multiple: bool) {
    channel.basic_ack(tag, BasicAckOptions { multiple }).now_or_never().transpose().unwrap();
}
