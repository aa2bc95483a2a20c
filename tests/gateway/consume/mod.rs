//! Consume, Ack, Nack and Drain while nothing fails.

mod deliveries;
mod settling;
mod stream_queues;
