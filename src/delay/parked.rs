//! The delayed messages that their targets would not take, which wait in `rabbitgate.parked`.
//!
//! AMQP cannot look into a queue. So each call takes every message in turn and puts a copy at the
//! back, which keeps their order, and unlike a requeue uses up no policy's delivery limit.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::timeout};

use super::retry_route::{Destination, retry_queue};
use crate::{
    auth::{Access, Verb},
    broker::{
        Arrival, Brokers, Incoming, Message, Owner, Settlement, SubscriptionSpec, VhostTarget,
        detached,
    },
    call::Call,
    model::{
        Failure, Result, digest,
        fields::{self, Fields},
        reason_name, time,
        topology::Queue,
    },
    pb::{self, FieldValue, Reason, field_value::Kind, internal::Parcel},
    publish::{
        VhostPublisher, WaitQueues, check_may_retry, visible_owner,
        wait_queues::{self, Opened, PARCEL_HEADER, PARKED},
    },
    telemetry::{LogLimit, LogLine, METRICS},
};

const REASON_HEADER: &str = "x-rabbitgate-reason";
const CAUSE_HEADER: &str = "x-rabbitgate-cause";
const TIME_HEADER: &str = "x-rabbitgate-parked-at";
/// How long the next of the messages that the broker called ready may take to arrive.
const ARRIVAL_WAIT: Duration = Duration::from_secs(2);
const PREFETCH: u16 = 16;

pub struct ParkedDelayed {
    brokers: Arc<Brokers>,
    wait_queues: Arc<WaitQueues>,
    /// Two calls at once would each see only a part of the queue.
    turn: Arc<Mutex<()>>,
}

/// What becomes of a message that a call has looked at.
#[derive(PartialEq)]
enum Fate {
    Keep,
    Retry,
    Drop,
}

pub(super) async fn park(
    publisher: &VhostPublisher,
    envelope: &Message,
    opened: Option<&Opened>,
    failure: &Failure,
    logged: &LogLimit,
) -> Result<()> {
    let Destination { exchange, routing_key } =
        opened.map(|opened| Destination::of(&opened.message)).unwrap_or_default();
    let (reason, user) = (reason_name(failure.reason), publisher.vhost.connector.user()?);
    let mut headers = fields::table([
        (REASON_HEADER, fields::text(reason)),
        (CAUSE_HEADER, fields::text(&failure.message)),
        (TIME_HEADER, Kind::TimestampValue(time::now()).into()),
        ("x-rabbitgate-exchange", fields::text(&exchange)),
        ("x-rabbitgate-routing-key", fields::text(&routing_key)),
    ]);
    let parked = match opened {
        Some(Opened { message, owner, due }) => {
            let parcel = Parcel { owner: owner.clone(), due: *due, ..message.to_parcel() };
            wait_queues::seal(&parcel, message, headers, &user)
        }
        None => {
            // A parcel that was not believed gets another name, so that moving it back cannot help it.
            let fits = |parcel: &FieldValue| prost::Message::encoded_len(parcel) < 120 << 10;
            headers.extend(
                envelope
                    .header(PARCEL_HEADER)
                    .filter(fits)
                    .map(|parcel| ("x-rabbitgate-untrusted-parcel".into(), parcel)),
            );
            let properties = pb::MessageProperties {
                message_id: envelope.message_id().map(String::from),
                ..Default::default()
            };
            Message::new(properties, Fields::new(), 0, envelope.body.clone()).signed(
                &user,
                &[],
                headers,
            )
        }
    };
    if let Err(failure) = publisher.send(parked.to("", PARKED, true)).await {
        if failure.reason == Reason::Unroutable {
            publisher
                .declarer()
                .declare_queue(&Queue::quorum(PARKED, Fields::new()), false)
                .await?;
        }
        return Err(failure);
    }

    METRICS.delayed_parked.inc();
    if let Some(LogLine { skipped }) = logged.next_line() {
        let (broker, cause) = (&publisher.vhost.key().broker, &failure.message);
        tracing::warn!(
            broker,
            exchange,
            routing_key,
            reason,
            cause,
            skipped,
            "parked a delayed message in {PARKED}"
        );
    }
    Ok(())
}

fn describe(envelope: &Message, opened: Option<&Opened>, broker: &pb::Broker) -> pb::ParkedMessage {
    let text = |name| {
        envelope
            .header(name)
            .and_then(|value| value.as_text().map(String::from))
            .unwrap_or_default()
    };
    let bytes = |name| {
        envelope.header(name).map(|value| prost::Message::encode_to_vec(&value)).unwrap_or_default()
    };
    let parked_at = match envelope.header(TIME_HEADER).and_then(|time| time.kind) {
        Some(Kind::TimestampValue(time)) => Some(time),
        _ => None,
    };
    // The time makes ids sort by age, and the content tells those of one second apart.
    let [a, b, c, d, ..] = digest(&[
        &bytes(PARCEL_HEADER),
        envelope.message_id().unwrap_or_default().as_bytes(),
        &envelope.body,
    ]);
    let seconds = parked_at.map_or(0, |time| time.seconds as u64);
    let reason =
        Reason::from_str_name(&format!("REASON_{}", text(REASON_HEADER))).unwrap_or_default();
    let Destination { exchange, routing_key } =
        opened.map(|opened| Destination::of(&opened.message)).unwrap_or_default();
    pb::ParkedMessage {
        id: seconds << 30 | u64::from(u32::from_be_bytes([a, b, c, d]) >> 2),
        owner: opened.map(|opened| opened.owner.clone()).unwrap_or_default(),
        broker: Some(broker.clone()),
        exchange,
        routing_key,
        message_id: envelope.message_id().unwrap_or_default().into(),
        failure: Some(Failure::new(reason, text(CAUSE_HEADER)).into()),
        parked_at,
        body_bytes: opened.map_or(envelope, |opened| &opened.message).body.len() as u64,
    }
}

fn not_found(id: u64) -> Failure {
    Failure::not_found(format!("this client has no parked delayed message {id}"))
}

impl ParkedDelayed {
    pub fn new(brokers: Arc<Brokers>, wait_queues: Arc<WaitQueues>) -> Self {
        Self { brokers, wait_queues, turn: Arc::default() }
    }

    pub async fn list(
        &self,
        call: &Call,
        broker: pb::Broker,
        after: u64,
        count: usize,
    ) -> Result<Vec<pb::ParkedMessage>> {
        let page = self.visit(call, broker, BTreeMap::new(), move |page, _, parked, _| {
            if parked.id > after {
                page.insert(parked.id, parked);
            }
            if page.len() > count {
                page.pop_last();
            }
            Fate::Keep
        });
        Ok(page.await?.into_values().collect())
    }

    pub async fn get(
        &self,
        call: &Call,
        broker: pb::Broker,
        id: u64,
    ) -> Result<pb::GetParkedResponse> {
        let found = self.visit(call, broker, None, move |found, _, parked, message| {
            if parked.id == id {
                let message = message.map(|message| message.to_proto().0);
                *found = Some(pb::GetParkedResponse { parked: Some(parked), message });
            }
            Fate::Keep
        });
        found.await?.ok_or_else(|| not_found(id))
    }

    pub async fn unpark(
        &self,
        call: &Call,
        broker: pb::Broker,
        id: u64,
        retry: bool,
    ) -> Result<()> {
        let caller = call.clone();
        let outcome = self.visit(call, broker, None, move |outcome, target, parked, message| {
            if parked.id != id || outcome.is_some() {
                return Fate::Keep;
            }
            let allowed = match message {
                _ if !retry => Ok(Fate::Drop),
                None => Err(Failure::unsupported(
                    "it was not sent by the gateway, so it can only be dropped",
                )),
                Some(message) => {
                    let queue = retry_queue(message);
                    let publish = Access::publish(&message.exchange, &message.routing_key);
                    let access =
                        queue.as_deref().map_or(publish, |queue| Access::queue(Verb::Read, queue));
                    check_may_retry(&caller, target.scope(), access).map(|()| Fate::Retry)
                }
            };
            *outcome = Some(allowed.as_ref().map(drop).map_err(Failure::clone));
            allowed.unwrap_or(Fate::Keep)
        });
        outcome.await?.unwrap_or_else(|| Err(not_found(id)))
    }

    /// Shows `judge` each message that the caller may see. It runs to its end even if the caller leaves.
    async fn visit<T: Send + 'static>(
        &self,
        call: &Call,
        broker: pb::Broker,
        mut result: T,
        judge: impl Fn(&mut T, &VhostTarget, pb::ParkedMessage, Option<&Message>) -> Fate
        + Send
        + 'static,
    ) -> Result<T> {
        let (target, visible) = (self.brokers.target_of(Some(&broker))?, visible_owner(call)?);
        call.caller.grants()?.scope(target.scope())?;
        let (publisher, wait_queues) =
            (VhostPublisher::new(target.vhost.clone(), call.owner()), self.wait_queues.clone());
        let turn = self.turn.clone().lock_owned().await;

        detached(async move {
            let count = match publisher.declarer().get_queue(PARKED).await {
                Err(failure) if failure.reason == Reason::NotFound => return Ok(result),
                stats => stats?.ready_messages,
            };
            let (owner, spec) =
                (Owner::Alone("parked messages".into()), SubscriptionSpec::plain(PARKED, PREFETCH));
            let mut subscription = target.vhost.subscriber.subscribe(&owner, spec).await?;
            let (user, mut seen) = (subscription.user().to_owned(), 0);
            // Copies that were prefetched behind the last message go round once more, unseen.
            while let Ok(arrival) = timeout(ARRIVAL_WAIT, {
                if seen >= count {
                    subscription.cancel();
                }
                subscription.next()
            })
            .await
            {
                let Incoming { tag, message: envelope, .. } = match arrival {
                    Arrival::Delivery(incoming) => *incoming,
                    Arrival::Cancelled => break,
                    Arrival::Lost(cause) => return Err(cause),
                };
                let opened = wait_queues::open(&envelope, &user);
                let parked = describe(&envelope, opened.as_ref(), &broker);
                let is_shown =
                    seen < count && visible.as_ref().is_none_or(|owner| **owner == parked.owner);
                seen += 1;
                let message = opened.as_ref().map(|opened| &opened.message);
                match (
                    if is_shown {
                        judge(&mut result, &target, parked, message)
                    } else {
                        Fate::Keep
                    },
                    &opened,
                ) {
                    (Fate::Drop, _) => {}
                    (Fate::Retry, Some(Opened { message, owner, .. })) => {
                        let owner = if owner.is_empty() {
                            publisher.owner.clone()
                        } else {
                            owner.as_str().into()
                        };
                        wait_queues
                            .hold(
                                &VhostPublisher::new(target.vhost.clone(), &owner),
                                message,
                                time::now(),
                            )
                            .await?;
                    }
                    _ => publisher.send(envelope.to_send_again(&user).to("", PARKED, true)).await?,
                }
                subscription.settle(Settlement::Ack(tag));
            }
            subscription.round_trip().await?;
            subscription.close().await;
            drop(turn);
            Ok(result)
        })
        .await
    }
}
