//! Each RPC, passed to the service that answers it.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use http::Response;
use tonic::{body::Body, codec::CompressionEncoding};

use super::{Health, ParkedService, requests::Requests, responses};
use crate::{
    call::Call,
    consume::{self, Control, Pulls},
    model::Result,
    pb::{
        self,
        internal::{CallAnswer, forwarded_call::Call as ConsumerCall},
        *,
    },
    publish::{PublishService, Received},
    topology::{ListingService, TopologyService},
};

/// Health and reflection requests each hold one short name.
const SMALL_REQUEST_BYTES: usize = 4096;

pub struct Services {
    pub publish: Arc<PublishService>,
    pub control: Arc<Control>,
    pub pulls: Arc<Pulls>,
    pub topology: Arc<TopologyService>,
    pub listing: Arc<ListingService>,
    pub parked: Arc<ParkedService>,
}

pub(super) type Handler =
    Box<dyn Fn(Call, Requests) -> BoxFuture<'static, Result<Response<Body>>> + Send + Sync>;

pub struct Routes {
    /// By path.
    pub(super) own: HashMap<String, Handler>,
    /// Health, reflection, and the answer for a path that is not known.
    pub(super) standard: tonic::service::Routes,
}

/// Adds unary RPCs that go to the service's methods of the given names.
macro_rules! unary {
    ($routes:ident, $name:literal, $service:expr, { $($rpc:literal => $method:ident,)* }) => {$(
        $routes.add($name, $rpc, &$service, |service, call, requests| async move {
            let Received { message, memory: _memory } = requests.only().await?;
            Ok(responses::one(service.$method(&call, message).await?, &call.quota.responses))
        });
    )*};
}

impl Routes {
    pub fn new(services: &Services, health: &Health) -> Self {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(pb::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let (built_in, gzip) =
            ("the descriptors were made at build time", CompressionEncoding::Gzip);
        let (v1, alpha) = (
            reflection().build_v1().expect(built_in),
            reflection().build_v1alpha().expect(built_in),
        );
        let standard = tonic::service::Routes::new(health.service())
            .add_service(v1.accept_compressed(gzip).max_decoding_message_size(SMALL_REQUEST_BYTES))
            .add_service(
                alpha.accept_compressed(gzip).max_decoding_message_size(SMALL_REQUEST_BYTES),
            );

        let mut routes = Self { own: HashMap::new(), standard: standard.prepare() };
        routes.add_publishing(&services.publish);
        routes.add_consuming(&services.control);
        unary!(routes, "ConsumerService", services.pulls, { "Pull" => pull, });
        unary!(routes, "TopologyService", services.topology, {
            "DeclareQueue" => declare_queue,
            "GetQueue" => get_queue,
            "PurgeQueue" => purge_queue,
            "DeleteQueue" => delete_queue,
            "DeclareExchange" => declare_exchange,
            "DeleteExchange" => delete_exchange,
            "Bind" => bind,
            "Unbind" => unbind,
        });
        unary!(routes, "TopologyService", services.listing, {
            "ListQueues" => list_queues,
            "ListExchanges" => list_exchanges,
            "ListBindings" => list_bindings,
        });
        unary!(routes, "OutboxService", services.parked, {
            "ListParked" => list_parked,
            "GetParked" => get_parked,
            "RetryParked" => retry_parked,
            "DropParked" => drop_parked,
        });
        routes
    }

    fn add<
        S: Send + Sync + 'static,
        F: Future<Output = Result<Response<Body>>> + Send + 'static,
    >(
        &mut self,
        service_name: &str,
        rpc: &str,
        service: &Arc<S>,
        handle: impl Fn(Arc<S>, Call, Requests) -> F + Send + Sync + 'static,
    ) {
        let service = service.clone();
        let handler = move |call, requests| handle(service.clone(), call, requests).boxed();
        self.own.insert(format!("/rabbitgate.v1.{service_name}/{rpc}"), Box::new(handler));
    }

    /// These have a budget of their own, so that stalled publishes never hold up an ack.
    fn add_publishing(&mut self, publish: &Arc<PublishService>) {
        const SERVICE: &str = "PublisherService";
        let publishing =
            |call: &Call, requests| Requests { memory: call.quota.requests.clone(), ..requests };
        self.add(SERVICE, "Publish", publish, move |service, call, requests| async move {
            let request = publishing(&call, requests).only().await?;
            Ok(responses::one(service.publish(&call, request).await?, &call.quota.responses))
        });
        self.add(SERVICE, "PublishBatch", publish, move |service, call, requests| async move {
            let request = publishing(&call, requests).only().await?;
            Ok(responses::one(service.publish_batch(&call, request).await?, &call.quota.responses))
        });
        self.add(SERVICE, "Call", publish, move |service, call, requests| async move {
            let request = publishing(&call, requests).only().await?;
            Ok(responses::one(service.call(&call, request).await?, &call.quota.responses))
        });
        self.add(SERVICE, "PublishStream", publish, move |service, call, requests| async move {
            let results = service.publish_stream(&call, publishing(&call, requests).all())?;
            Ok(responses::many(results, call.quota.responses.clone()))
        });
    }

    fn add_consuming(&mut self, control: &Arc<Control>) {
        self.add("ConsumerService", "Consume", control, |control, call, requests| async move {
            let responses = control.streams.consume(&call, requests.only().await?.message).await?;
            let narrowed =
                responses.map_ok(|ConsumeStreamResponse { deliveries, notice, .. }| {
                    ConsumeResponse { deliveries, notice }
                });
            Ok(responses::many(narrowed, call.quota.responses.clone()))
        });
        self.add(
            "ConsumerService",
            "ConsumeStream",
            control,
            |control, call, requests| async move {
                let commands = requests.all().map_ok(|command: Received<_>| command.message);
                let responses = consume::consume_stream(
                    &control.streams,
                    control.settler.clone(),
                    &call,
                    commands,
                )
                .await?;
                Ok(responses::many(responses, call.quota.responses.clone()))
            },
        );
        self.add_control(control, "Ack", ConsumerCall::Ack, |answer| AckResponse {
            failures: answer.failures,
        });
        self.add_control(control, "Nack", ConsumerCall::Nack, |answer| NackResponse {
            failures: answer.failures,
        });
        self.add_control(control, "ExtendDeadline", ConsumerCall::Extend, |answer| {
            ExtendDeadlineResponse { failures: answer.failures }
        });
        self.add_control(control, "Drain", ConsumerCall::Drain, |_| DrainResponse {});
        self.add_control(control, "AddSource", ConsumerCall::AddSource, |_| AddSourceResponse {});
        self.add_control(control, "RemoveSource", ConsumerCall::RemoveSource, |_| {
            RemoveSourceResponse {}
        });
        self.add_control(control, "RemoveAllSources", ConsumerCall::RemoveAllSources, |answer| {
            RemoveAllSourcesResponse { keys: answer.removed_keys }
        });
        self.add_control(control, "ListSources", ConsumerCall::ListSources, |answer| {
            answer.sources.unwrap_or_default()
        });
    }

    fn add_control<T: prost::Name + Default + 'static, R: prost::Message + 'static>(
        &mut self,
        control: &Arc<Control>,
        rpc: &str,
        wrap: fn(T) -> ConsumerCall,
        unwrap: fn(CallAnswer) -> R,
    ) {
        self.add("ConsumerService", rpc, control, move |control, call, requests| async move {
            let Received { message, memory: _memory } = requests.only().await?;
            let answer = control.answer(&call, wrap(message), false).await?;
            Ok(responses::one(unwrap(answer), &call.quota.responses))
        });
    }
}
