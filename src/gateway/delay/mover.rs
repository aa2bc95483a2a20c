//! Takes messages whose time has come to their targets, and parks what cannot be delivered.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use prost::Message as _;
use tokio::time::sleep;

use super::{
    DUE, PARCEL_HEADER, PARKED, RETURN_EXCHANGE, RETURN_HEADER, declare_parked,
    targets::{Targets, target_of},
};
use crate::{
    broker::{Arrival, Link, Message, Sending, Settlement, Subscription, SubscriptionSpec},
    gateway::{Gateway, Tenant, consume::Held},
    model::{
        Failure, Result,
        fields::{self, Fields},
        reason_name,
        topology::{Binding, Exchange, MATCH},
    },
    pb::{FieldValue, MessageProperties, Reason, internal::Parcel},
    telemetry::METRICS,
};

const PREFETCH: u16 = 1024;
/// A target that leaves its copy unconfirmed is tried again this much later.
const STUCK_DELAY: Duration = Duration::from_secs(10);
/// Leaves room in a header frame for the reason.
const LARGEST_PARKED_PARCEL: usize = 120 << 10;
const PAUSE: Duration = Duration::from_secs(1);
/// The broker logs each look that finds no queue, so they thin out to this.
const LONGEST_LOOK_INTERVAL: Duration = Duration::from_secs(60);

impl Gateway {
    /// Finds messages that an earlier run, or another replica, left waiting.
    pub(in crate::gateway) async fn look_for_delays(self: Arc<Self>) {
        let mut interval = PAUSE;
        loop {
            let settings = self.settings.borrow().clone();
            let profiles = settings.profiles.values().filter(|profile| profile.settings.delays);
            let links = profiles.flat_map(|profile| {
                profile.vhosts().map(|vhost| self.brokers.link(profile, vhost))
            });
            let links: Vec<_> = links
                .filter(|link| !self.delays.cascade(link).has_mover.load(Ordering::Relaxed))
                .collect();
            let looks = join_all(links.iter().map(|link| link.get_queue(DUE))).await;
            links
                .iter()
                .zip(&looks)
                .filter(|(_, found)| found.is_ok())
                .for_each(|(link, _)| self.start_mover(link));
            if looks.iter().any(|look| look.as_ref().is_err_and(Failure::is_transient))
                && !self.default_link().state().connected()
            {
                interval = PAUSE;
            }
            sleep(interval).await;
            interval = (interval * 2).min(LONGEST_LOOK_INTERVAL);
        }
    }

    pub(super) fn start_mover(self: &Arc<Self>, link: &Arc<Link>) {
        let (gateway, link, cascade) = (self.clone(), link.clone(), self.delays.cascade(link));
        if cascade.has_mover.swap(true, Ordering::Relaxed) {
            return;
        }
        self.unfinished.spawn(async move {
            gateway.run_mover(&link).await;
            cascade.has_mover.store(false, Ordering::Relaxed);
            gateway.delays.forget(&link);
        });
    }

    async fn run_mover(self: &Arc<Self>, link: &Arc<Link>) {
        let spec = SubscriptionSpec::plain(DUE, PREFETCH);
        while let Some(subscribed) =
            self.stopping.run_until_cancelled(link.subscribe(spec.clone())).await
        {
            match subscribed {
                Ok(subscription) => self.move_due(link, subscription).await,
                Err(failure) if failure.is_transient() => {}
                Err(failure) => {
                    return tracing::warn!(broker = link.name, cause = %failure, "cannot consume {DUE}");
                }
            }
            self.stopping.run_until_cancelled(link.pause()).await;
        }
    }

    async fn move_due(self: &Arc<Self>, link: &Arc<Link>, mut subscription: Subscription) {
        // It gets the share of one identity.
        let (tenant, targets) = (&Arc::new(Tenant::new(&self.limits)), &Targets::default());
        let (mut holder, mut moves, mut open) =
            (self.consumers.holder(tenant), FuturesUnordered::new(), true);
        while open || !moves.is_empty() {
            tokio::select! {
                Some(settlement) = moves.next() => subscription.settle(settlement),
                () = self.stopping.cancelled(), if open => open = false,
                arrival = subscription.next(), if open => {
                    let Arrival::Delivery(incoming) = arrival else { break };
                    let (tag, held) = (incoming.tag, holder.hold(incoming.message));
                    moves.push(async move {
                        match async { self.move_one(link, tenant, targets, held?).await }.await {
                            Ok(()) => Settlement::Ack(tag),
                            Err(failure) => {
                                tracing::debug!(cause = %failure, "a due message has to wait");
                                sleep(PAUSE).await;
                                Settlement::Requeue(tag)
                            }
                        }
                    });
                }
            }
        }
        subscription.close().await;
    }

    /// `Ok` once a copy is confirmed, wherever that is.
    async fn move_one(
        self: &Arc<Self>,
        link: &Arc<Link>,
        tenant: &Tenant,
        targets: &Targets,
        held: Held,
    ) -> Result<()> {
        let _room = self.room_for(tenant, &held).await;
        let (envelope, user) = (held.load()?, link.user()?);
        let parcel = envelope.trusted_header(PARCEL_HEADER, &user);
        let opened = parcel.clone().and_then(|parcel| {
            Message::from_parcel(Parcel::decode(parcel).ok()?, envelope.body.clone())
        });
        let failure = match &opened {
            None => Failure::denied("it was not sent by the gateway's user"),
            Some(message) => match targets.in_turn(message, deliver(link, message)).await {
                Some(Err(failure)) if !failure.is_transient() => failure,
                Some(Err(Failure { reason: Reason::OutcomeUnknown, .. })) | None => {
                    let later = (SystemTime::now() + STUCK_DELAY).into();
                    return send(link, self.delayed(link, message, later).await?).await;
                }
                Some(outcome) => return outcome,
            },
        };

        let (exchange, routing_key) = opened.as_ref().map(target_of).unwrap_or_default();
        let reason = reason_name(failure.reason);
        let mut headers = fields::table([
            ("x-rabbitgate-reason", fields::text(reason)),
            ("x-rabbitgate-cause", fields::text(&failure.message)),
            ("x-rabbitgate-exchange", fields::text(&exchange)),
            ("x-rabbitgate-routing-key", fields::text(&routing_key)),
        ]);
        // A parcel that was not believed is kept under another name, so moving it back cannot
        // change that.
        let kept_as =
            if parcel.is_some() { PARCEL_HEADER } else { "x-rabbitgate-untrusted-parcel" };
        let fits = |parcel: &FieldValue| parcel.encoded_len() < LARGEST_PARKED_PARCEL;
        headers.extend(
            envelope.header(PARCEL_HEADER).filter(fits).map(|parcel| (kept_as.into(), parcel)),
        );
        let properties = MessageProperties {
            message_id: envelope.message_id().map(String::from),
            ..Default::default()
        };
        let parked = Message::new(properties, Fields::new(), 0, envelope.body.clone()).signed(
            &user,
            &[],
            headers,
        );
        if let Err(failure) = send(link, parked.to("", PARKED, true)).await {
            if failure.reason == Reason::Unroutable {
                declare_parked(link).await?;
            }
            return Err(failure);
        }
        METRICS.delayed_parked.inc();
        let (broker, cause) = (&link.name, &failure.message);
        tracing::warn!(
            broker,
            exchange,
            routing_key,
            reason,
            cause,
            "parked a delayed message in {PARKED}"
        );
        Ok(())
    }
}

async fn send(link: &Arc<Link>, message: Message) -> Result<()> {
    link.publish(Arc::new(message.into()), Sending::default()).await
}

/// A retry's queue is bound to the return exchange when it first proves not to be.
async fn deliver(link: &Arc<Link>, message: &Message) -> Result<()> {
    let outcome = send(link, message.clone()).await;
    let queue = message.header(RETURN_HEADER).filter(|_| message.exchange == RETURN_EXCHANGE);
    let (
        Some(queue),
        Err(Failure {
            reason: Reason::Unroutable | Reason::NotFound | Reason::AccessDenied, ..
        }),
    ) = (queue.as_ref().and_then(FieldValue::as_text), &outcome)
    else {
        return outcome;
    };
    let bound = async {
        let arguments = fields::table([
            (MATCH, fields::text("all-with-x")),
            (RETURN_HEADER, fields::text(queue)),
        ]);
        link.declare_exchange(&Exchange::durable(RETURN_EXCHANGE, "headers"), false).await?;
        link.set_binding(Binding::to_queue(RETURN_EXCHANGE, queue, "", arguments), true).await?;
        send(link, message.clone()).await
    };
    match bound.await {
        // The default exchange needs no binding, but changes the routing key. It also gives the
        // plainest answer where the queue is gone.
        Err(failure) if matches!(failure.reason, Reason::AccessDenied | Reason::NotFound) => {
            send(link, message.clone().to("", queue, true)).await
        }
        outcome => outcome,
    }
}
