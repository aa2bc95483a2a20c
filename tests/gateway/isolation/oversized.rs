//! A message that is larger than its consumer can receive.

use rabbitgate::pb::*;

use crate::support::*;

const LARGE: usize = 6 << 20;
const CLIENT_LIMIT: usize = 4 << 20;

async fn large_between_small() -> Fixture {
    let t = Fixture::new().await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    for body in ["before".to_owned(), "x".repeat(LARGE), "after".to_owned()] {
        t.amqp.publish("jobs", body).await;
    }
    t
}

#[tokio::test]
async fn it_arrives_without_its_body_until_the_client_raises_its_limit() {
    let t = large_between_small().await;

    let mut consumer = t.client.consume(from_queue("jobs")).await;
    let got = consumer.take(3).await;
    assert_eq!((body(&got[0]), body(&got[2])), ("before", "after"));
    let failure = got[1].failure.as_ref().unwrap();
    assert_eq!(failure.reason(), Reason::TooLarge);
    let words = failure.message.split(|letter: char| !letter.is_ascii_digit());
    let figures: Vec<usize> = words.filter_map(|word| word.parse().ok()).collect();
    assert!(figures.contains(&CLIENT_LIMIT), "{failure:?}");
    assert!(figures.iter().any(|size| (LARGE..LARGE + 4096).contains(size)), "{failure:?}");
    t.client.ack([&got[0], &got[2]]).await.unwrap();
    consumer.assert_idle(millis(500)).await;
    drop(consumer);

    let raised = ConsumeOptions { max_response_bytes: 8 << 20, ..Default::default() };
    let mut service = t.client.consumer().max_decoding_message_size(8 << 20);
    let stream = service.consume(from_queue_with("jobs", raised)).await.unwrap().into_inner();
    let whole = Consumer::ready(stream).await.unwrap().next().await;
    assert_eq!((body(&whole).len(), &whole.failure), (LARGE, &None));
}

#[tokio::test]
async fn auto_ack_ends_the_stream_instead_of_losing_it() {
    let t = large_between_small().await;
    let options = ConsumeOptions { auto_ack: Some(true), ..Default::default() };
    let mut consumer = t.client.consume(from_queue_with("jobs", options)).await;

    assert_eq!(body(&consumer.next().await), "before");
    assert_fails(consumer.end().await, Reason::TooLarge, &CLIENT_LIMIT.to_string());

    t.amqp.wait_for_ready("jobs", 2).await;
    assert_eq!(t.amqp.get("jobs").await.data.len(), LARGE);
}
