//! The generated clients on one connection, and short forms of the common calls.

use rabbitgate::pb::{
    consumer_service_client::ConsumerServiceClient, outbox_service_client::OutboxServiceClient,
    publisher_service_client::PublisherServiceClient,
    topology_service_client::TopologyServiceClient, *,
};
use tonic::{
    Response, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{Cert, Consumer, PATIENCE, Pki, ack_ids, install_crypto, queue_spec};

/// A port on loopback whose server certificate comes from `trusted`.
pub fn tls_endpoint(port: u16, trusted: &Pki, cert: Option<&Cert>) -> Endpoint {
    install_crypto();
    let authority = Certificate::from_pem(trusted.ca_pem());
    let mut tls = ClientTlsConfig::new().domain_name("localhost").ca_certificate(authority);
    if let Some(cert) = cert {
        tls = tls.identity(Identity::from_pem(&cert.pem, &cert.key));
    }
    Endpoint::from_shared(format!("https://127.0.0.1:{port}")).unwrap().tls_config(tls).unwrap()
}

/// Connects at its first call, and again after a loss. Clones share the connection.
#[derive(Clone)]
pub struct Client {
    pub channel: Channel,
}

impl Client {
    pub fn new(endpoint: Endpoint) -> Self {
        // This timeout stays on the client: the gateway sees calls with no deadline.
        Self { channel: endpoint.timeout(2 * PATIENCE).connect_lazy() }
    }

    pub fn publisher(&self) -> PublisherServiceClient<Channel> {
        PublisherServiceClient::new(self.channel.clone())
    }

    pub fn consumer(&self) -> ConsumerServiceClient<Channel> {
        ConsumerServiceClient::new(self.channel.clone())
    }

    pub fn topology(&self) -> TopologyServiceClient<Channel> {
        TopologyServiceClient::new(self.channel.clone())
    }

    pub fn outbox(&self) -> OutboxServiceClient<Channel> {
        OutboxServiceClient::new(self.channel.clone())
    }

    pub fn health(&self) -> HealthClient<Channel> {
        HealthClient::new(self.channel.clone())
    }

    pub async fn serving(&self, name: &str) -> Result<bool, Status> {
        let response = self.health().check(HealthCheckRequest { service: name.into() }).await?;
        Ok(response.get_ref().status() == ServingStatus::Serving)
    }

    /// Takes a [`PublishRequest`], or one wrapped by [`super::with_deadline`].
    pub async fn publish(
        &self,
        request: impl tonic::IntoRequest<PublishRequest>,
    ) -> Result<PublishResponse, Status> {
        self.publisher().publish(request).await.map(Response::into_inner)
    }

    /// With `return_partial_success`: one verdict for each request.
    pub async fn publish_batch(
        &self,
        requests: impl IntoIterator<Item = PublishRequest>,
    ) -> Vec<Result<PublishResponse, Failure>> {
        let requests = requests.into_iter().collect();
        let batch = PublishBatchRequest { requests, return_partial_success: true };
        let response = self.publisher().publish_batch(batch).await.unwrap();
        response.into_inner().results.into_iter().map(verdict).collect()
    }

    /// Opens a stream and waits for READY.
    pub async fn consume(&self, request: ConsumeRequest) -> Consumer {
        self.try_consume(request).await.unwrap()
    }

    pub async fn try_consume(&self, request: ConsumeRequest) -> Result<Consumer, Status> {
        Consumer::ready(self.consumer().consume(request).await?.into_inner()).await
    }

    /// `ack([&delivery])` or `ack(&deliveries)`.
    pub async fn ack(&self, deliveries: impl IntoIterator<Item = &Delivery>) -> Result<(), Status> {
        let request = AckRequest { ack_ids: ack_ids(deliveries), return_partial_success: false };
        self.consumer().ack(request).await.map(drop)
    }

    pub async fn nack(
        &self,
        deliveries: impl IntoIterator<Item = &Delivery>,
        action: NackAction,
    ) -> Result<(), Status> {
        let ack_ids = ack_ids(deliveries);
        let request = NackRequest { ack_ids, action: action.into(), ..Default::default() };
        self.consumer().nack(request).await.map(drop)
    }

    pub async fn declare(&self, queue: &str, kind: QueueType) {
        self.declare_queue(queue_spec(queue, kind)).await.unwrap();
    }

    pub async fn declare_queue(&self, spec: QueueSpec) -> Result<QueueStats, Status> {
        let request = DeclareQueueRequest { queue: Some(spec), ..Default::default() };
        Ok(self.topology().declare_queue(request).await?.into_inner().stats.unwrap())
    }

    pub async fn declare_exchange(&self, spec: ExchangeSpec) -> Result<(), Status> {
        let request = DeclareExchangeRequest { exchange: Some(spec), ..Default::default() };
        self.topology().declare_exchange(request).await.map(drop)
    }

    pub async fn bind(&self, binding: Binding) -> Result<(), Status> {
        self.topology().bind(BindRequest { binding: Some(binding), broker: None }).await.map(drop)
    }

    pub async fn get_queue(&self, name: &str) -> Result<QueueStats, Status> {
        let request = GetQueueRequest { name: name.into(), broker: None };
        Ok(self.topology().get_queue(request).await?.into_inner().stats.unwrap())
    }
}

pub fn verdict(result: PublishResult) -> Result<PublishResponse, Failure> {
    match result.result.expect("a result has a verdict") {
        publish_result::Result::Published(response) => Ok(response),
        publish_result::Result::Failure(failure) => Err(failure),
    }
}
