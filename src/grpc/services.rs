//! Each RPC, passed to the gateway.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming, service::Routes};

use super::Health;
use crate::{
    gateway::{Call, Gateway},
    pb::{
        self,
        consumer_service_server::{ConsumerService, ConsumerServiceServer},
        internal::{CallAnswer, forwarded_call::Call as ConsumerCall},
        outbox_service_server::{OutboxService, OutboxServiceServer},
        publisher_service_server::{PublisherService, PublisherServiceServer},
        topology_service_server::{TopologyService, TopologyServiceServer},
        *,
    },
};

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
struct Api(Arc<Gateway>);

pub(super) fn routes(gateway: &Arc<Gateway>, health: &Health) -> Routes {
    let api = || Api(gateway.clone());
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(pb::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let built_in = "the descriptors were made at build time";
    // The listener enforces the size of a request, so that a refusal has its reason.
    Routes::new(PublisherServiceServer::new(api()).max_decoding_message_size(usize::MAX))
        .add_service(ConsumerServiceServer::new(api()).max_decoding_message_size(usize::MAX))
        .add_service(TopologyServiceServer::new(api()).max_decoding_message_size(usize::MAX))
        .add_service(OutboxServiceServer::new(api()))
        .add_service(health.service())
        .add_service(reflection().build_v1().expect(built_in))
        .add_service(reflection().build_v1alpha().expect(built_in))
        .prepare()
}

fn open<T>(request: Request<T>) -> Result<(Call, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::internal("the call has no identity"))?, message))
}

/// Implements a service whose listed RPCs go to the gateway's methods of the same names.
macro_rules! service {
    ($service:ident { $($rpc:ident($request:ty) -> $response:ty;)* } $($rest:tt)*) => {
        #[tonic::async_trait]
        impl $service for Api {
            $(async fn $rpc(&self, request: Request<$request>) -> Answer<$response> {
                let (call, request) = open(request)?;
                Ok(Response::new(self.0.$rpc(&call, request).await?))
            })*
            $($rest)*
        }
    };
}

service! {
    TopologyService {
        declare_queue(DeclareQueueRequest) -> DeclareQueueResponse;
        get_queue(GetQueueRequest) -> GetQueueResponse;
        list_queues(ListQueuesRequest) -> ListQueuesResponse;
        purge_queue(PurgeQueueRequest) -> PurgeQueueResponse;
        delete_queue(DeleteQueueRequest) -> DeleteQueueResponse;
        declare_exchange(DeclareExchangeRequest) -> DeclareExchangeResponse;
        list_exchanges(ListExchangesRequest) -> ListExchangesResponse;
        delete_exchange(DeleteExchangeRequest) -> DeleteExchangeResponse;
        bind(BindRequest) -> BindResponse;
        unbind(UnbindRequest) -> UnbindResponse;
        list_bindings(ListBindingsRequest) -> ListBindingsResponse;
    }
}

service! {
    OutboxService {
        list_parked(ListParkedRequest) -> ListParkedResponse;
        get_parked(GetParkedRequest) -> GetParkedResponse;
        retry_parked(RetryParkedRequest) -> RetryParkedResponse;
        drop_parked(DropParkedRequest) -> DropParkedResponse;
    }
}

service! {
    PublisherService {
        publish(PublishRequest) -> PublishResponse;
        publish_batch(PublishBatchRequest) -> PublishBatchResponse;
        call(CallRequest) -> CallResponse;
    }

    type PublishStreamStream = Answers<PublishStreamResponse>;

    async fn publish_stream(
        &self,
        request: Request<Streaming<PublishStreamRequest>>,
    ) -> Answer<Self::PublishStreamStream> {
        let (call, requests) = open(request)?;
        Ok(Response::new(self.0.publish_stream(&call, requests)?.boxed()))
    }
}

impl Api {
    async fn about_consumer<T, R>(
        &self,
        request: Request<T>,
        wrap: fn(T) -> ConsumerCall,
        unwrap: fn(CallAnswer) -> R,
    ) -> Answer<R> {
        let (call, request) = open(request)?;
        Ok(Response::new(unwrap(self.0.consumer_call(&call, wrap(request)).await?)))
    }
}

#[tonic::async_trait]
impl ConsumerService for Api {
    type ConsumeStream = Answers<ConsumeResponse>;
    type ConsumeStreamStream = Answers<ConsumeStreamResponse>;

    async fn consume(&self, request: Request<ConsumeRequest>) -> Answer<Self::ConsumeStream> {
        let (call, request) = open(request)?;
        let responses = self.0.consume(&call, request).await?;
        let narrowed = responses.map_ok(|ConsumeStreamResponse { deliveries, notice, .. }| {
            ConsumeResponse { deliveries, notice }
        });
        Ok(Response::new(narrowed.err_into().boxed()))
    }

    async fn consume_stream(
        &self,
        request: Request<Streaming<ConsumeStreamRequest>>,
    ) -> Answer<Self::ConsumeStreamStream> {
        let (call, commands) = open(request)?;
        let commands = commands.map_err(|status| crate::model::Failure::invalid(status.message()));
        Ok(Response::new(self.0.consume_stream(&call, commands).await?.err_into().boxed()))
    }

    async fn pull(&self, request: Request<PullRequest>) -> Answer<PullResponse> {
        let (call, request) = open(request)?;
        Ok(Response::new(self.0.pull(&call, request).await?))
    }

    async fn ack(&self, request: Request<AckRequest>) -> Answer<AckResponse> {
        self.about_consumer(request, ConsumerCall::Ack, |answer| AckResponse {
            failures: answer.failures,
        })
        .await
    }

    async fn nack(&self, request: Request<NackRequest>) -> Answer<NackResponse> {
        self.about_consumer(request, ConsumerCall::Nack, |answer| NackResponse {
            failures: answer.failures,
        })
        .await
    }

    async fn extend_deadline(
        &self,
        request: Request<ExtendDeadlineRequest>,
    ) -> Answer<ExtendDeadlineResponse> {
        self.about_consumer(request, ConsumerCall::Extend, |answer| ExtendDeadlineResponse {
            failures: answer.failures,
        })
        .await
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Answer<DrainResponse> {
        self.about_consumer(request, ConsumerCall::Drain, |_| DrainResponse {}).await
    }

    async fn add_source(&self, request: Request<AddSourceRequest>) -> Answer<AddSourceResponse> {
        self.about_consumer(request, ConsumerCall::AddSource, |_| AddSourceResponse {}).await
    }

    async fn remove_source(
        &self,
        request: Request<RemoveSourceRequest>,
    ) -> Answer<RemoveSourceResponse> {
        self.about_consumer(request, ConsumerCall::RemoveSource, |_| RemoveSourceResponse {}).await
    }

    async fn remove_all_sources(
        &self,
        request: Request<RemoveAllSourcesRequest>,
    ) -> Answer<RemoveAllSourcesResponse> {
        self.about_consumer(request, ConsumerCall::RemoveAllSources, |answer| {
            RemoveAllSourcesResponse { keys: answer.removed_keys }
        })
        .await
    }

    async fn list_sources(
        &self,
        request: Request<ListSourcesRequest>,
    ) -> Answer<ListSourcesResponse> {
        self.about_consumer(request, ConsumerCall::ListSources, |answer| {
            answer.sources.unwrap_or_default()
        })
        .await
    }
}
