//! Declaring, binding and deleting, with the rules that each needs.

use tokio::time::timeout_at;

use super::{Call, Gateway, Place};
use crate::{
    auth::{Access, Grants, Kind, Verb},
    model::{
        Failure, Result, names,
        topology::{
            ALTERNATE_EXCHANGE, Binding, DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Exchange, Queue,
        },
    },
    pb::{self, binding::Destination},
};

fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Failure::invalid(format!("{field} is not set")))
}

/// Checks a route that the broker will take by itself. Without a fixed key, any key may come along.
fn check_onward_route(
    grants: &Grants,
    place: &Place,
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
        .check(place.scope(), Access::publish(exchange, key.unwrap_or("#")))
        .map_err(|failure| failure.during(field))
}

impl Call {
    /// Waits for the caller's turn, and answers by its deadline.
    pub(super) async fn ask<T>(
        &self,
        question: impl Future<Output = Result<T>>,
        link: &crate::broker::Link,
    ) -> Result<T> {
        let question = async {
            let _place = link.topology_place(self.caller.owner()).await;
            question.await
        };
        let Some(answer_by) = self.answer_by else { return question.await };
        let before = link.state();
        timeout_at(answer_by, question).await.unwrap_or_else(|_| {
            let never_connected = link.state().ended == before.ended && !link.state().connected();
            Err(if never_connected {
                link.unreachable()
            } else {
                Failure::unknown("the broker had not answered by the call's deadline")
            })
        })
    }

    /// Makes a change, and logs who made it.
    async fn change<T>(
        &self,
        place: &Place,
        action: &str,
        name: &str,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = self.ask(change, &place.link).await?;
        let (identity, link) = (&**self.caller.owner(), &place.link);
        tracing::info!(
            identity,
            action,
            name,
            broker = link.name,
            vhost = link.vhost,
            "topology changed"
        );
        Ok(outcome)
    }
}

impl Gateway {
    /// Checks a name, and the caller's right to it.
    fn reach(&self, call: &Call, broker: Option<&pb::Broker>, access: Access<'_>) -> Result<Place> {
        let (grants, place) = (call.caller.grants()?, self.place_of(broker)?);
        names::check_name("name", access.name)?;
        grants.check(place.scope(), access).map(|()| place)
    }

    pub async fn declare_queue(
        &self,
        call: &Call,
        request: pb::DeclareQueueRequest,
    ) -> Result<pb::DeclareQueueResponse> {
        let grants = call.caller.grants()?;
        let queue =
            Queue::new(required("queue", request.queue)?, request.exact, self.limits.fields())?;
        let place =
            self.reach(call, request.broker.as_ref(), Access::queue(Verb::Configure, &queue.name))?;
        let text = |name| queue.arguments.get(name).and_then(pb::FieldValue::as_text);
        if let Some(exchange) = text(DEAD_LETTER_EXCHANGE) {
            check_onward_route(
                &grants,
                &place,
                "queue.dead_letter_exchange",
                exchange,
                text(DEAD_LETTER_KEY),
            )?;
            grants.check(place.scope(), Access::queue(Verb::Read, &queue.name))?;
        }
        let stats = call
            .change(
                &place,
                "declare queue",
                &queue.name,
                place.link.declare_queue(&queue, request.if_missing),
            )
            .await?;
        Ok(pb::DeclareQueueResponse { stats: Some(stats) })
    }

    pub async fn get_queue(
        &self,
        call: &Call,
        request: pb::GetQueueRequest,
    ) -> Result<pb::GetQueueResponse> {
        let (grants, place) = (call.caller.grants()?, self.place_of(request.broker.as_ref())?);
        names::check_name("name", &request.name)?;
        grants.inspect(place.scope(), Kind::Queue, &request.name)?;
        Ok(pb::GetQueueResponse {
            stats: Some(call.ask(place.link.get_queue(&request.name), &place.link).await?),
        })
    }

    pub async fn purge_queue(
        &self,
        call: &Call,
        request: pb::PurgeQueueRequest,
    ) -> Result<pb::PurgeQueueResponse> {
        let place =
            self.reach(call, request.broker.as_ref(), Access::queue(Verb::Read, &request.name))?;
        let purged_messages = call
            .change(&place, "purge queue", &request.name, place.link.purge_queue(&request.name))
            .await?;
        Ok(pb::PurgeQueueResponse { purged_messages })
    }

    pub async fn delete_queue(
        &self,
        call: &Call,
        request: pb::DeleteQueueRequest,
    ) -> Result<pb::DeleteQueueResponse> {
        let place = self.reach(
            call,
            request.broker.as_ref(),
            Access::queue(Verb::Configure, &request.name),
        )?;
        let deletion = place.link.delete_queue(&request.name, request.force);
        Ok(pb::DeleteQueueResponse {
            deleted_messages: call.change(&place, "delete queue", &request.name, deletion).await?,
            existed: None,
        })
    }

    pub async fn declare_exchange(
        &self,
        call: &Call,
        request: pb::DeclareExchangeRequest,
    ) -> Result<pb::DeclareExchangeResponse> {
        let (grants, place) = (call.caller.grants()?, self.place_of(request.broker.as_ref())?);
        let plugin_types = &place.profile.settings.exchange_types;
        let exchange = Exchange::new(
            required("exchange", request.exchange)?,
            plugin_types,
            self.limits.fields(),
        )?;
        grants.check(place.scope(), Access::exchange(Verb::Configure, &exchange.name))?;
        if let Some(alternate) =
            exchange.arguments.get(ALTERNATE_EXCHANGE).and_then(pb::FieldValue::as_text)
        {
            check_onward_route(&grants, &place, "exchange.alternate_exchange", alternate, None)?;
            grants.check(place.scope(), Access::exchange(Verb::Read, &exchange.name))?;
        }
        call.change(
            &place,
            "declare exchange",
            &exchange.name,
            place.link.declare_exchange(&exchange, request.if_missing),
        )
        .await?;
        Ok(pb::DeclareExchangeResponse {})
    }

    pub async fn delete_exchange(
        &self,
        call: &Call,
        request: pb::DeleteExchangeRequest,
    ) -> Result<pb::DeleteExchangeResponse> {
        let place = self.reach(
            call,
            request.broker.as_ref(),
            Access::exchange(Verb::Configure, &request.name),
        )?;
        call.change(
            &place,
            "delete exchange",
            &request.name,
            place.link.delete_exchange(&request.name, request.force),
        )
        .await?;
        Ok(pb::DeleteExchangeResponse::default())
    }

    pub async fn bind(&self, call: &Call, request: pb::BindRequest) -> Result<pb::BindResponse> {
        self.set_binding(call, request.binding, request.broker, true)
            .await
            .map(|()| pb::BindResponse {})
    }

    pub async fn unbind(
        &self,
        call: &Call,
        request: pb::UnbindRequest,
    ) -> Result<pb::UnbindResponse> {
        self.set_binding(call, request.binding, request.broker, false)
            .await
            .map(|()| pb::UnbindResponse::default())
    }

    async fn set_binding(
        &self,
        call: &Call,
        binding: Option<pb::Binding>,
        broker: Option<pb::Broker>,
        bound: bool,
    ) -> Result<()> {
        let grants = call.caller.grants()?;
        let binding = Binding::new(required("binding", binding)?, self.limits.fields())?;
        let place = self.reach(
            call,
            broker.as_ref(),
            Access::exchange(Verb::Read, &binding.exchange).with_key(&binding.routing_key),
        )?;
        let destination = match &binding.destination {
            Destination::Queue(name) => Access::queue(Verb::Write, name),
            // Messages enter that exchange as if published to it, and a fanout sends any key.
            Destination::DestinationExchange(name) => Access::publish(name, "#"),
        };
        grants.check(place.scope(), destination)?;
        let name =
            format!("{} -> {} ({})", binding.exchange, destination.name, binding.routing_key);
        call.change(
            &place,
            if bound { "bind" } else { "unbind" },
            &name,
            place.link.set_binding(binding, bound),
        )
        .await
    }
}
