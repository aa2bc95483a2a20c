//! Each limit refuses quickly, says which it is, and leaves what is within it alone.

use futures_util::future::{join_all, select_all};
use rabbitgate::pb::*;
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use crate::{relayed::broker_behind_relay, support::*};

async fn with_queue(settings: &str) -> Fixture {
    let t = Fixture::with(settings).await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    t
}

fn sized(bytes: usize) -> PublishRequest {
    to_queue("jobs", vec![0_u8; bytes])
}

async fn is_admitted(client: &Client) -> bool {
    client.serving("").await.is_ok()
}

#[tokio::test]
async fn a_message_may_have_sixteen_mebibytes_by_default() {
    let t = with_queue("").await;

    t.client.publish(sized(16 << 20)).await.unwrap();
    let refused = t.client.publish(sized((16 << 20) + 1)).await;

    let status = assert_fails(refused, Reason::TooLarge, "16777217");
    assert!(status.message().contains("16777216"), "{status:?}");
    assert_eq!(t.amqp.ready("jobs").await, 1);
}

#[tokio::test]
async fn bodies_headers_batches_and_requests_have_the_configured_limits() {
    let t = with_queue(
        r#"
        [limits]
        message_bytes = 1000
        header_bytes = 200
        header_depth = 3
        batch_messages = 5
        request_bytes = "64KiB"
        "#,
    )
    .await;
    let noted = |bytes| with_header(sized(1), "note", string(&"x".repeat(bytes)));
    let nested = |depth: usize| {
        with_header(sized(1), "nest", (0..depth).fold(string("x"), |inner, _| array([inner])))
    };

    for (allowed, beyond, why, mentions) in [
        (sized(1000), sized(1001), Reason::TooLarge, "limits.message_bytes"),
        (noted(150), noted(201), Reason::TooLarge, "limits.header_bytes"),
        (nested(3), nested(4), Reason::InvalidRequest, "limits.header_depth"),
        (sized(1), sized(100 << 10), Reason::TooLarge, "65536"),
    ] {
        assert_fails(t.client.publish(beyond).await, why, mentions);
        t.client.publish(allowed).await.unwrap();
    }
    let batch =
        |count| PublishBatchRequest { requests: vec![sized(1); count], ..Default::default() };
    let mut service = t.client.publisher();
    assert_fails(service.publish_batch(batch(6)).await, Reason::TooLarge, "batch_messages");
    service.publish_batch(batch(5)).await.unwrap();

    assert_eq!(t.amqp.ready("jobs").await, 4 + 5);
}

#[tokio::test]
async fn bytes_in_flight_are_limited_for_each_identity_and_in_all() {
    let (t, relay) = broker_behind_relay(
        r#"
        limits.in_flight_bytes_per_identity = "1000KiB"
        limits.in_flight_bytes = "1500KiB"
        brokers.default.heartbeat = "60s"
        "#,
    )
    .await;
    t.amqp.declare("jobs", QueueType::Classic).await;
    let [first, second, third] = ["first", "second", "third"].map(|name| t.gateway.client_as(name));
    let large = || sized(600 << 10);
    // Each opens its broker connection while the broker can still answer.
    for client in [&first, &second, &third] {
        client.publish(large()).await.unwrap();
    }
    t.amqp.drain("jobs").await;

    relay.stall(Direction::ToClient);
    let assert_refused = async |client: &Client, queued: usize| {
        t.amqp.wait_for_ready("jobs", queued).await;
        let refused = client.publish(with_deadline(large(), secs(5))).await;
        assert_fails(refused, Reason::LimitReached, "in_flight_bytes");
    };
    let (unconfirmed, ()) = tokio::join!(first.publish(large()), async {
        assert_refused(&first, 1).await;
        let (unconfirmed, ()) = tokio::join!(second.publish(large()), async {
            assert_refused(&third, 2).await;
            relay.restore();
        });
        unconfirmed.unwrap();
    });
    unconfirmed.unwrap();

    third.publish(large()).await.unwrap();
    assert_eq!(t.amqp.ready("jobs").await, 3);
}

#[tokio::test]
async fn an_identity_over_its_publish_rate_is_refused_for_a_while() {
    let t = with_queue("limits.publish_rate_per_identity = 5").await;

    let answers = join_all((0..100).map(|_| t.client.publish(sized(1)))).await;
    let (accepted, refused): (Vec<_>, Vec<_>) = answers.into_iter().partition(Result::is_ok);

    assert!((5..50).contains(&accepted.len()), "{} were accepted", accepted.len());
    for answer in refused {
        assert_fails(answer, Reason::LimitReached, "publish_rate_per_identity");
    }
    assert_eq!(t.amqp.ready("jobs").await, accepted.len());
    t.gateway.client_as("other").publish(sized(1)).await.unwrap();
    eventually("the rate to allow more", async || t.client.publish(sized(1)).await.is_ok()).await;
}

#[tokio::test]
async fn connections_are_limited_for_each_identity_and_in_all() {
    let t = Fixture::with("limits = { connections = 3, connections_per_identity = 2 }").await;
    let [one, two, three] = ["greedy"; 3].map(|name| t.gateway.client_as(name));

    assert!(is_admitted(&one).await && is_admitted(&two).await);
    assert!(!is_admitted(&three).await);
    let modest = t.gateway.client_as("modest");
    eventually("room for another identity", async || is_admitted(&modest).await).await;
    assert!(!is_admitted(&t.gateway.client_as("late")).await);
    assert!(is_admitted(&one).await);

    drop(two);
    eventually("a closed connection to make room", async || is_admitted(&three).await).await;
}

#[tokio::test]
async fn silent_sockets_are_limited_in_number_and_in_time() {
    let t = with_queue(r#"limits = { handshakes = 2, handshake_timeout = "5s" }"#).await;
    t.client.publish(sized(1)).await.unwrap();
    let mut closings = Vec::new();
    for _ in 0..3 {
        let mut socket = TcpStream::connect(("127.0.0.1", t.gateway.port)).await.unwrap();
        closings.push(Box::pin(async move {
            // A reset is as good as a close.
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }));
    }

    let ((), _, within_limit) = within(secs(3), "one to be closed", select_all(closings)).await;
    t.client.publish(sized(1)).await.unwrap();
    within(secs(5 + 3), "the others to time out", join_all(within_limit)).await;

    eventually("a new handshake", async || is_admitted(&t.gateway.client()).await).await;
}

#[tokio::test]
async fn consumers_are_limited_for_each_identity() {
    let t = with_queue("limits.consumers_per_identity = 2").await;
    let first = t.client.consume(from_queue("jobs")).await;
    let _second = t.client.consume(from_queue("jobs")).await;

    let on_another_connection = t.gateway.client().try_consume(from_queue("jobs")).await;
    assert_fails(on_another_connection, Reason::LimitReached, "consumers_per_identity");
    let other = t.gateway.client_as("other");
    let _others = other.consume(from_queue("jobs")).await;
    assert_eq!(t.amqp.consumers("jobs").await, 3);

    drop(first);
    eventually("room for a consumer", async || {
        t.client.try_consume(from_queue("jobs")).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_call_beyond_its_connections_limit_waits_for_another_to_end() {
    let t = with_queue("limits.calls_per_connection = 2").await;
    let first = t.client.consume(from_queue("jobs")).await;
    let _second = t.client.consume(from_queue("jobs")).await;

    let mut third = Box::pin(t.client.get_queue("jobs"));
    assert!(timeout(secs(1), &mut third).await.is_err(), "a third call was let in");
    t.gateway.client().get_queue("jobs").await.unwrap();

    drop(first);
    within(secs(10), "the waiting call", third).await.unwrap();
}

#[tokio::test]
async fn an_identity_that_fills_its_share_of_memory_spills_alone() {
    const BODY_BYTES: usize = 256 << 10;
    let t = with_queue(r#"limits.prefetch_bytes_per_identity = "1MiB""#).await;
    t.amqp.declare("other", QueueType::Classic).await;
    let hold = async |client: &Client, queue: &str, count: usize| {
        for _ in 0..count {
            t.amqp.publish(queue, vec![0_u8; BODY_BYTES]).await;
        }
        let mut consumer = client.consume(from_queue(queue)).await;
        consumer.take(count).await;
        consumer
    };

    let _greedy = hold(&t.client, "jobs", 10).await;
    let spilled = t.gateway.metric("spilled_bytes").await;
    assert!(spilled >= (6 * BODY_BYTES) as f64, "{spilled} bytes were spilled");

    let other = t.gateway.client_as("other");
    let _modest = hold(&other, "other", 3).await;
    assert_eq!(t.gateway.metric("spilled_bytes").await, spilled);
}

#[tokio::test]
async fn a_source_that_would_spill_too_much_ends_and_loses_nothing() {
    for limit in ["spill_bytes", "spill_bytes_per_identity"] {
        let t =
            with_queue(&format!("limits = {{ prefetch_bytes = '1MiB', {limit} = '2MiB' }}")).await;
        for _ in 0..40 {
            t.amqp.publish("jobs", vec![0_u8; 256 << 10]).await;
        }

        let mut consumer = t.client.consume(from_queue_with("jobs", prefetch(100))).await;

        assert_fails(consumer.end().await, Reason::LimitReached, &format!("(limits.{limit})"));
        t.amqp.wait_for_ready("jobs", 40).await;
        t.gateway.wait_for_metric("spilled_bytes", 0.0).await;
    }
}

#[tokio::test]
async fn a_huge_list_of_empty_requests_is_refused_before_it_is_decoded() {
    let t = Fixture::new().await;
    let before = t.gateway.process.rss();
    let requests = vec![PublishRequest::default(); 300_000];

    let outcome = t
        .client
        .publisher()
        .publish_batch(PublishBatchRequest { requests, ..Default::default() })
        .await;

    let status = assert_fails(outcome, Reason::TooLarge, "over 70000 entries");
    assert!(status.message().contains("batch_messages"), "{status:?}");
    assert!(t.gateway.process.rss() < before + (32 << 20));
}

#[tokio::test]
async fn millions_of_tiny_header_values_are_refused_before_they_are_decoded() {
    let t = with_queue("").await;
    let before = t.gateway.process.rss();
    let swarm = array([array(vec![field_value::Kind::BoolValue(true); 3_000_000])]);

    let outcome = t.client.publish(with_header(sized(1), "swarm", swarm)).await;

    assert_fails(outcome, Reason::TooLarge, "over 500000 headers");
    assert!(t.gateway.process.rss() < before + (48 << 20));
}

#[tokio::test]
async fn a_body_that_is_itself_protobuf_is_not_counted_as_entries() {
    let t = with_queue("").await;
    let list = FieldArray { values: vec![FieldValue::default(); 1_000_000] };

    t.client.publish(to_queue("jobs", prost::Message::encode_to_vec(&list))).await.unwrap();

    assert_eq!(t.amqp.ready("jobs").await, 1);
}
