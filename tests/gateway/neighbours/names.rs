//! A name that, quoted in the broker's error, reads like another error.

use rabbitgate::pb::*;

use super::{declare_route, start_batch, victim::Victim};
use crate::{relayed::broker_behind_relay, support::*};

const MISLEADING: &str = "x access to topic";

/// After a refusal by topic permissions, each new routing key waits for an answer from the broker.
/// So while the answers are held back, a hundred keys arrive only if none is in doubt.
#[tokio::test]
async fn a_missing_exchange_named_like_a_topic_refusal_slows_no_publish() {
    let (t, relay) = broker_behind_relay("brokers.default.heartbeat = '60s'").await;
    let victim = Victim::of(&t).await;

    let refused = t.client.publish(to_exchange(MISLEADING, "", "x")).await;
    assert_fails(refused, Reason::NotFound, MISLEADING);

    declare_route(&t.amqp, MISLEADING).await;
    t.client.publish(to_exchange(MISLEADING, "", "first")).await.unwrap();
    for (client, exchange) in [(&victim.client, "victim"), (&t.client, MISLEADING)] {
        // This one is sent only once the channel's first publish is known to have done no harm.
        client.publish(to_exchange(exchange, "", "second")).await.unwrap();
        relay.stall(Direction::ToClient);
        let keys = numbers(0..100);
        let batch =
            start_batch(client, keys.iter().map(|key| to_exchange(exchange, key, "x")).collect());

        t.amqp.wait_for_ready(exchange, 2 + keys.len()).await;

        relay.restore();
        batch.await.unwrap();
    }
}
