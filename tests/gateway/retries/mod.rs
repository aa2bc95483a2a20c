//! Retries and delayed publishes, which wait in the broker.

mod backoff;
mod delays;
mod faults;
mod forgery;

use std::time::{Duration, Instant};

use rabbitgate::pb::*;
use tonic::Status;

pub use self::forgery::another_user;
use crate::support::*;

const PARKED: &str = "rabbitgate.parked";
/// The promised second, and one more for a machine that is busy with other tests.
const LATENESS: Duration = secs(2);

pub fn delayed(delay: Duration, request: PublishRequest) -> PublishRequest {
    PublishRequest { delay: proto_duration(delay), ..request }
}

pub async fn retry_after(
    client: &Client,
    deliveries: impl IntoIterator<Item = &Delivery>,
    delay: Duration,
) -> Result<(), Status> {
    let (ack_ids, action) = (ack_ids(deliveries), NackAction::Retry.into());
    let request =
        NackRequest { ack_ids, action, delay: proto_duration(delay), ..Default::default() };
    client.consumer().nack(request).await.map(drop)
}

/// Makes the call, and asserts that the next delivery follows it by that delay.
async fn next_after<T>(
    consumer: &mut Consumer,
    delay: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Delivery {
    let asked = Instant::now();
    call.await.unwrap();
    let delivery = within(delay + LATENESS, "a delivery that is due", consumer.next()).await;
    assert!(asked.elapsed() >= delay, "due after {delay:?}, came after {:?}", asked.elapsed());
    delivery
}
