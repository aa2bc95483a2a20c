//! Declaring, binding and deleting, with the rules that each needs.

use std::sync::Arc;

use super::ask;
use crate::{
    auth::{Access, Grants, Kind, Verb},
    broker::{Brokers, Declarer, VhostTarget},
    call::Call,
    model::{
        Failure, Result,
        fields::FieldLimits,
        names,
        topology::{
            ALTERNATE_EXCHANGE, Binding, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Exchange, Queue,
        },
    },
    pb::{self, Reason, binding::Destination, field_value::Kind as Value},
};

fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Failure::invalid(format!("{field} is not set")))
}

/// Checks a route that the broker will take by itself. Without a fixed key, any key may come along.
fn check_onward_route(
    grants: &Grants,
    target: &VhostTarget,
    field: &str,
    exchange: &str,
    key: Option<&str>,
) -> Result<()> {
    match (exchange, key) {
        ("", None) => {
            return Err(Failure::invalid(format!(
                "{field} is the default exchange, and no routing key names the queue"
            )));
        }
        ("", Some(queue)) => names::check_name("queue.dead_letter_routing_key", queue)?,
        _ => names::check_name(field, exchange)?,
    }
    grants
        .check(target.scope(), Access::publish(exchange, key.unwrap_or("#")))
        .map_err(|failure| failure.during(field))
}

pub struct TopologyService {
    pub brokers: Arc<Brokers>,
    pub limits: FieldLimits,
}

/// Makes a change, and logs who made it.
async fn change<T>(
    call: &Call,
    target: &VhostTarget,
    action: &str,
    name: &str,
    make: impl AsyncFnOnce(Declarer) -> Result<T>,
) -> Result<T> {
    let outcome = ask(call, &target.vhost, make(target.vhost.declarer(call.owner()))).await?;
    let (identity, key) = (&**call.owner(), target.vhost.key());
    tracing::info!(
        identity,
        action,
        name,
        broker = key.broker,
        vhost = key.vhost,
        "topology changed"
    );
    Ok(outcome)
}

/// What a look before a deletion says. The broker answers the deletion the same either way.
fn existed<T>(look: Result<T>) -> Option<bool> {
    match look {
        Ok(_) => Some(true),
        Err(failure) => (failure.reason == Reason::NotFound).then_some(false),
    }
}

/// Returns whether it was there, if that can be known.
async fn remove_binding(
    target: &VhostTarget,
    declarer: Declarer,
    binding: Binding,
) -> Result<Option<bool>> {
    let management = &target.vhost.management;
    let listed = management.find_bindings(&binding).await.ok();

    // The broker compares the widths of integers too, and most clients send small ones in 32 bits.
    let mut narrowed = binding.clone();
    for value in narrowed.arguments.values_mut() {
        if let Some(Ok(number)) = value.as_integer().map(i32::try_from) {
            *value = Value::Int32Value(number).into();
        }
    }
    if narrowed.arguments != binding.arguments {
        declarer.set_binding(narrowed, false).await?;
    }
    declarer.set_binding(binding.clone(), false).await?;

    let existed = listed.map(|names| !names.is_empty());
    if existed == Some(true) && !binding.arguments.is_empty() {
        for name in management.find_bindings(&binding).await? {
            management.delete_binding(&binding, &name).await?;
        }
    }
    Ok(existed)
}

impl TopologyService {
    /// Checks a name, and the caller's right to it.
    fn reach(
        &self,
        call: &Call,
        broker: Option<&pb::Broker>,
        access: Access<'_>,
    ) -> Result<VhostTarget> {
        let (grants, target) = (call.caller.grants()?, self.brokers.target_of(broker)?);
        names::check_name("name", access.name)?;
        grants.check(target.scope(), access).map(|()| target)
    }

    pub async fn declare_queue(
        &self,
        call: &Call,
        request: pb::DeclareQueueRequest,
    ) -> Result<pb::DeclareQueueResponse> {
        let grants = call.caller.grants()?;
        let queue = Queue::new(required("queue", request.queue)?, request.exact, self.limits)?;
        let target =
            self.reach(call, request.broker.as_ref(), Access::queue(Verb::Configure, &queue.name))?;
        let text = |name| queue.arguments.get(name).and_then(pb::FieldValue::as_text);
        if let Some(exchange) = text(DEAD_LETTER_EXCHANGE) {
            check_onward_route(
                &grants,
                &target,
                "queue.dead_letter_exchange",
                exchange,
                text(DEAD_LETTER_KEY),
            )?;
            grants.check(target.scope(), Access::queue(Verb::Read, &queue.name))?;
        }
        let declare =
            async |declarer: Declarer| declarer.declare_queue(&queue, request.if_missing).await;
        let stats = change(call, &target, "declare queue", &queue.name, declare).await?;
        Ok(pb::DeclareQueueResponse { stats: Some(stats) })
    }

    pub async fn get_queue(
        &self,
        call: &Call,
        request: pb::GetQueueRequest,
    ) -> Result<pb::GetQueueResponse> {
        let (grants, target) =
            (call.caller.grants()?, self.brokers.target_of(request.broker.as_ref())?);
        names::check_name("name", &request.name)?;
        grants.inspect(target.scope(), Kind::Queue, &request.name)?;
        let declarer = target.vhost.declarer(call.owner());
        let stats = ask(call, &target.vhost, declarer.get_queue(&request.name)).await?;
        Ok(pb::GetQueueResponse { stats: Some(stats) })
    }

    pub async fn purge_queue(
        &self,
        call: &Call,
        request: pb::PurgeQueueRequest,
    ) -> Result<pb::PurgeQueueResponse> {
        let target =
            self.reach(call, request.broker.as_ref(), Access::queue(Verb::Read, &request.name))?;
        let purge = async |declarer: Declarer| declarer.purge_queue(&request.name).await;
        let purged_messages = change(call, &target, "purge queue", &request.name, purge).await?;
        Ok(pb::PurgeQueueResponse { purged_messages })
    }

    pub async fn delete_queue(
        &self,
        call: &Call,
        request: pb::DeleteQueueRequest,
    ) -> Result<pb::DeleteQueueResponse> {
        let target = self.reach(
            call,
            request.broker.as_ref(),
            Access::queue(Verb::Configure, &request.name),
        )?;
        change(call, &target, "delete queue", &request.name, async |declarer| {
            let existed = existed(declarer.get_queue(&request.name).await);
            let deleted_messages = declarer.delete_queue(&request.name, request.force).await?;
            Ok(pb::DeleteQueueResponse { deleted_messages, existed })
        })
        .await
    }

    pub async fn declare_exchange(
        &self,
        call: &Call,
        request: pb::DeclareExchangeRequest,
    ) -> Result<pb::DeclareExchangeResponse> {
        let (grants, target) =
            (call.caller.grants()?, self.brokers.target_of(request.broker.as_ref())?);
        let plugin_types = &target.profile.settings.exchange_types;
        let exchange =
            Exchange::new(required("exchange", request.exchange)?, plugin_types, self.limits)?;
        grants.check(target.scope(), Access::exchange(Verb::Configure, &exchange.name))?;
        if let Some(alternate) =
            exchange.arguments.get(ALTERNATE_EXCHANGE).and_then(pb::FieldValue::as_text)
        {
            check_onward_route(&grants, &target, "exchange.alternate_exchange", alternate, None)?;
            grants.check(target.scope(), Access::exchange(Verb::Read, &exchange.name))?;
        }
        let declare = async |declarer: Declarer| {
            declarer.declare_exchange(&exchange, request.if_missing).await
        };
        change(call, &target, "declare exchange", &exchange.name, declare).await?;
        Ok(pb::DeclareExchangeResponse {})
    }

    pub async fn delete_exchange(
        &self,
        call: &Call,
        request: pb::DeleteExchangeRequest,
    ) -> Result<pb::DeleteExchangeResponse> {
        let target = self.reach(
            call,
            request.broker.as_ref(),
            Access::exchange(Verb::Configure, &request.name),
        )?;
        change(call, &target, "delete exchange", &request.name, async |declarer| {
            let existed = existed(declarer.get_exchange(&request.name).await);
            declarer.delete_exchange(&request.name, request.force).await?;
            Ok(pb::DeleteExchangeResponse { existed })
        })
        .await
    }

    pub async fn bind(&self, call: &Call, request: pb::BindRequest) -> Result<pb::BindResponse> {
        let (target, binding) = self.check_binding(call, request.binding, request.broker)?;
        let name = binding.to_string();
        change(call, &target, "bind", &name, async |declarer| {
            declarer.set_binding(binding, true).await
        })
        .await?;
        Ok(pb::BindResponse {})
    }

    pub async fn unbind(
        &self,
        call: &Call,
        request: pb::UnbindRequest,
    ) -> Result<pb::UnbindResponse> {
        let (target, binding) = self.check_binding(call, request.binding, request.broker)?;
        let name = binding.to_string();
        let remove = async |declarer| remove_binding(&target, declarer, binding).await;
        Ok(pb::UnbindResponse { existed: change(call, &target, "unbind", &name, remove).await? })
    }

    fn check_binding(
        &self,
        call: &Call,
        binding: Option<pb::Binding>,
        broker: Option<pb::Broker>,
    ) -> Result<(VhostTarget, Binding)> {
        let grants = call.caller.grants()?;
        let binding = Binding::new(required("binding", binding)?, self.limits)?;
        let target = self.reach(
            call,
            broker.as_ref(),
            Access::exchange(Verb::Read, &binding.exchange).with_key(&binding.routing_key),
        )?;
        let destination = match &binding.destination {
            Destination::Queue(name) => Access::queue(Verb::Write, name),
            // Messages enter that exchange as if published to it, and a fanout sends any key.
            Destination::DestinationExchange(name) => Access::publish(name, "#"),
        };
        grants.check(target.scope(), destination)?;
        Ok((target, binding))
    }
}
