//! Takes messages whose time has come to their targets, and parks what cannot be delivered.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use prost::Message as _;
use tokio::time::sleep;

use super::{DUE, PARCEL_HEADER, PARKED, declare_parked};
use crate::{
    broker::{Arrival, Link, Message, Sending, Settlement, Subscription, SubscriptionSpec},
    gateway::{Gateway, consume::Held},
    model::{
        Failure, Result,
        fields::{self, Fields},
        reason_name,
    },
    pb::{MessageProperties, Reason, internal::Parcel},
    telemetry::METRICS,
};

const PREFETCH: u16 = 256;
/// A target that leaves its copy unconfirmed is tried again this much later.
const STUCK_DELAY: Duration = Duration::from_secs(10);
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
            let spec = SubscriptionSpec { queue: DUE.into(), prefetch: PREFETCH, exclusive: false, arguments: Fields::new() };
            while let Some(subscribed) = gateway.stopping.run_until_cancelled(link.subscribe(spec.clone())).await {
                match subscribed {
                    Ok(subscription) => gateway.move_due(&link, subscription).await,
                    Err(failure) if failure.is_transient() => {}
                    Err(failure) => {
                        tracing::warn!(broker = link.name, cause = %failure, "cannot take messages from {DUE}");
                        break;
                    }
                }
                gateway.stopping.run_until_cancelled(link.pause()).await;
            }
            cascade.has_mover.store(false, Ordering::Relaxed);
            gateway.delays.forget(&link);
        });
    }

    async fn move_due(self: &Arc<Self>, link: &Arc<Link>, mut subscription: Subscription) {
        let (mut holder, mut moves, mut open) =
            (self.consumers.holder(), FuturesUnordered::new(), true);
        while open || !moves.is_empty() {
            tokio::select! {
                Some(settlement) = moves.next() => subscription.settle(settlement),
                () = self.stopping.cancelled(), if open => open = false,
                arrival = subscription.next(), if open => {
                    let Arrival::Delivery(incoming) = arrival else { break };
                    let (tag, held) = (incoming.tag, holder.hold(incoming.message));
                    moves.push(async move {
                        match async { self.move_one(link, held?).await }.await {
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
    async fn move_one(self: &Arc<Self>, link: &Arc<Link>, held: Held) -> Result<()> {
        let _room = self.room_for(&held).await;
        let (envelope, user) = (held.load()?, link.user()?);
        let send = |message: Message| link.publish(Arc::new(message.into()), Sending::default());
        let parcel = envelope.trusted_header(PARCEL_HEADER, &user);
        let opened = parcel.clone().and_then(|parcel| {
            Message::from_parcel(Parcel::decode(parcel).ok()?, envelope.body.clone())
        });
        let failure = match &opened {
            None => Failure::denied("it was not sent by the gateway's user"),
            Some(message) => match send(message.clone()).await {
                Err(failure) if failure.reason == Reason::OutcomeUnknown => {
                    return send(
                        self.delayed(link, message, (SystemTime::now() + STUCK_DELAY).into())
                            .await?,
                    )
                    .await;
                }
                Err(failure) if !failure.is_transient() => failure,
                outcome => return outcome,
            },
        };

        // A forgery keeps nothing but its body, so that moving it back cannot make it believed.
        let (exchange, routing_key) =
            opened.as_ref().map_or(("", ""), |message| (&message.exchange, &message.routing_key));
        let reason = reason_name(failure.reason);
        let mut headers = fields::table([
            ("x-rabbitgate-reason", fields::text(reason)),
            ("x-rabbitgate-cause", fields::text(&failure.message)),
            ("x-rabbitgate-exchange", fields::text(exchange)),
            ("x-rabbitgate-routing-key", fields::text(routing_key)),
        ]);
        headers.extend(parcel.map(|parcel| (PARCEL_HEADER.into(), fields::bytes(parcel))));
        let properties = MessageProperties {
            message_id: envelope.message_id().map(String::from),
            ..Default::default()
        };
        let parked = Message::new(properties, Fields::new(), 0, envelope.body.clone()).signed(
            &user,
            &[],
            headers,
        );
        if let Err(failure) = send(parked.to("", PARKED, true)).await {
            if failure.reason == Reason::Unroutable {
                declare_parked(link).await?;
            }
            return Err(failure);
        }
        METRICS.delayed_parked.inc();
        tracing::warn!(broker = link.name, exchange, routing_key, reason, cause = %failure, "parked a delayed message in {PARKED}");
        Ok(())
    }
}
