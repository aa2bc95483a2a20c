//! The List calls. Each shows only what the caller's rules reach.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout_at;

use crate::{
    auth::Kind,
    broker::{Brokers, VhostTarget},
    call::Call,
    model::{Failure, Result, names},
    pb::{
        self, binding::Destination, list_bindings_request::Resource, list_queues_response::Entry,
    },
};

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: u32 = 1000;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub fn page_size(asked: u32) -> usize {
    if asked == 0 { DEFAULT_PAGE } else { asked.min(MAX_PAGE) as usize }
}

/// The token is the last name given, so changes between pages neither skip nor repeat the others.
fn page<T>(
    mut items: Vec<T>,
    name: impl Fn(&T) -> &String,
    size: u32,
    token: &str,
) -> (Vec<T>, String) {
    let size = page_size(size);
    items.retain(|item| name(item).as_str() > token);
    items.sort_unstable_by(|a, b| name(a).cmp(name(b)));
    let next_token =
        if items.len() > size { name(&items[size - 1]).clone() } else { String::new() };
    items.truncate(size);
    (items, next_token)
}

async fn in_turn<T>(
    call: &Call,
    target: &VhostTarget,
    list: impl Future<Output = Result<T>>,
) -> Result<T> {
    let list = async {
        let _turn = target.vhost.management.turn(call.owner()).await;
        list.await
    };
    let late = |_| Err(Failure::unavailable("the management API has not answered in time"));
    timeout_at(call.deadline(LONGEST_WAIT), list).await.unwrap_or_else(late)
}

pub struct ListingService {
    pub brokers: Arc<Brokers>,
}

impl ListingService {
    pub async fn list_queues(
        &self,
        call: &Call,
        request: pb::ListQueuesRequest,
    ) -> Result<pb::ListQueuesResponse> {
        let (grants, target) =
            (call.caller.grants()?, self.brokers.target_of(request.broker.as_ref())?);
        grants.scope(target.scope())?;
        let mut queues = in_turn(call, &target, target.vhost.management.list_queues()).await?;
        queues.retain(|(queue, _)| grants.can_see(target.scope(), Kind::Queue, &queue.name));
        let (queues, next_page_token) =
            page(queues, |(queue, _)| &queue.name, request.page_size, &request.page_token);
        let entries = queues
            .into_iter()
            .map(|(queue, stats)| Entry { queue: Some(queue.into()), stats: Some(stats) });
        Ok(pb::ListQueuesResponse { entries: entries.collect(), next_page_token })
    }

    pub async fn list_exchanges(
        &self,
        call: &Call,
        request: pb::ListExchangesRequest,
    ) -> Result<pb::ListExchangesResponse> {
        let (grants, target) =
            (call.caller.grants()?, self.brokers.target_of(request.broker.as_ref())?);
        grants.scope(target.scope())?;
        let mut exchanges =
            in_turn(call, &target, target.vhost.management.list_exchanges()).await?;
        exchanges.retain(|exchange| grants.can_see(target.scope(), Kind::Exchange, &exchange.name));
        let (exchanges, next_page_token) =
            page(exchanges, |exchange| &exchange.name, request.page_size, &request.page_token);
        Ok(pb::ListExchangesResponse {
            exchanges: exchanges.into_iter().map(Into::into).collect(),
            next_page_token,
        })
    }

    pub async fn list_bindings(
        &self,
        call: &Call,
        request: pb::ListBindingsRequest,
    ) -> Result<pb::ListBindingsResponse> {
        let (grants, target) =
            (call.caller.grants()?, self.brokers.target_of(request.broker.as_ref())?);
        let of = match request
            .resource
            .ok_or_else(|| Failure::invalid("either queue or exchange must be set"))?
        {
            Resource::Queue(name) => Destination::Queue(name),
            Resource::Exchange(name) => Destination::DestinationExchange(name),
        };
        let (kind, name) = kind_and_name(&of);
        names::check_name(if kind == Kind::Queue { "queue" } else { "exchange" }, name)?;
        grants.inspect(target.scope(), kind, name)?;

        let mut bindings =
            in_turn(call, &target, target.vhost.management.list_bindings(&of)).await?;
        // Every queue is bound to the default exchange, and that can be neither made nor undone.
        bindings.retain(|binding| {
            let (kind, name) = kind_and_name(&binding.destination);
            !binding.exchange.is_empty()
                && grants.can_see(target.scope(), Kind::Exchange, &binding.exchange)
                && grants.can_see(target.scope(), kind, name)
        });
        Ok(pb::ListBindingsResponse { bindings: bindings.into_iter().map(Into::into).collect() })
    }
}

fn kind_and_name(destination: &Destination) -> (Kind, &str) {
    match destination {
        Destination::Queue(name) => (Kind::Queue, name),
        Destination::DestinationExchange(name) => (Kind::Exchange, name),
    }
}
