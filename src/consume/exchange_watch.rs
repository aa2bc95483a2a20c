//! Notices that an exchange source's exchange was deleted, which takes its bindings without a word.
//!
//! An auto-delete exchange of the gateway's, the marker, is bound to the watched one. Deleting the
//! watched one removes that binding, and so the marker, even if it is declared again at once.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{options::Origin, plan::Plan, stream::SourceHandle};
use crate::{
    broker::Declarer,
    model::{
        Failure, Quoted, Result, digest, names,
        topology::{Binding, Exchange},
    },
    pb::{Reason, binding::Destination},
};

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// All sources of an exchange share its marker, so it stays away long enough for each to notice.
const LOOKS_WITHOUT_MARKER: u32 = 2;
/// A new source puts the marker back at once, so the bindings are renewed this often regardless.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(30);

fn marker_of(exchange: &str) -> String {
    format!("{}watch.{}", names::INTERNAL_PREFIX, names::hex_id(digest(&[exchange.as_bytes()])))
}

pub async fn bind(plan: &Plan, declarer: &Declarer) -> Result<()> {
    if let Origin::Exchange { name, routing_keys, arguments, .. } = &plan.options.origin {
        for key in routing_keys {
            declarer
                .set_binding(Binding::to_queue(name, &plan.queue, key, arguments.clone()), true)
                .await?;
        }
    }
    Ok(())
}

/// Returns whether it could: the gateway's user needs the broker's write permission on the exchange.
pub async fn place_marker(exchange: &str, declarer: &Declarer) -> bool {
    let marker = Exchange {
        auto_delete: true,
        internal: true,
        ..Exchange::durable(&marker_of(exchange), "fanout")
    };
    let destination = Destination::DestinationExchange(exchange.into());
    let binding = Binding {
        exchange: marker.name.clone(),
        destination,
        routing_key: String::new(),
        arguments: Default::default(),
    };
    if declarer.declare_exchange(&marker, false).await.is_err() {
        return false;
    }
    let bound = declarer.set_binding(binding, true).await;
    if bound.as_ref().is_err_and(|failure| !failure.is_transient()) {
        let _ = declarer.delete_exchange(&marker.name, false).await;
    }
    bound.is_ok()
}

pub async fn is_marker_gone(exchange: &str, declarer: &Declarer) -> bool {
    declarer
        .get_exchange(&marker_of(exchange))
        .await
        .is_err_and(|failure| failure.reason == Reason::NotFound)
}

/// Binds again and tells the client, or ends the source if the exchange stays away.
pub async fn watch(plan: Arc<Plan>, handle: Arc<SourceHandle>, mut has_marker: bool) {
    let (declarer, exchange) = (plan.declarer(), plan.options.origin.name());
    let deleted = || format!("exchange {} was deleted", Quoted(exchange));
    let (mut bound_at, mut looks_without_marker, mut was_missing) = (Instant::now(), 0, false);
    loop {
        sleep(LOOK_INTERVAL).await;
        let is_gone = has_marker && is_marker_gone(exchange, &declarer).await;
        if !is_gone && has_marker && !was_missing && bound_at.elapsed() < RENEWAL_INTERVAL {
            looks_without_marker = 0;
            continue;
        }
        match bind(&plan, &declarer).await {
            Ok(()) => bound_at = Instant::now(),
            Err(failure) if failure.reason != Reason::NotFound => continue,
            Err(_) if !std::mem::replace(&mut was_missing, true) => continue,
            Err(_) if declarer.get_exchange(exchange).await.is_ok() => continue,
            Err(_) => {
                return drop(
                    handle.failure.set(Failure::new(Reason::ConsumerCancelled, deleted())),
                );
            }
        }
        if std::mem::take(&mut was_missing) || (is_gone && looks_without_marker == 0) {
            plan.report_missed(Failure::not_found(format!(
                "{}, and has been declared again",
                deleted()
            )));
        }
        looks_without_marker += u32::from(is_gone);
        if looks_without_marker > LOOKS_WITHOUT_MARKER {
            (has_marker, looks_without_marker) = (place_marker(exchange, &declarer).await, 0);
        }
    }
}
