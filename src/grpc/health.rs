//! The health names, kept in step with the broker and with shutdown.

use std::{collections::BTreeMap, future::ready, sync::Arc};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status, codec::CompressionEncoding};

use crate::{
    gateway::Gateway,
    pb::{
        consumer_service_server,
        health::{
            HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse,
            health_check_response::ServingStatus,
            health_server::{self, HealthServer},
        },
        outbox_service_server, publisher_service_server, topology_service_server,
    },
};

/// A request holds one short name.
const REQUEST_BYTES: usize = 4096;

/// Whether each name is serving. The empty name is readiness.
type Statuses = BTreeMap<&'static str, bool>;

#[derive(Clone)]
pub struct Health(watch::Sender<Statuses>);

impl Health {
    pub fn follow(gateway: Arc<Gateway>) -> Self {
        let health = Self(watch::Sender::new(statuses(&gateway)));
        let follower = health.clone();
        tokio::spawn(async move {
            loop {
                let (mut settings, mut states, draining) = (
                    gateway.settings_changed(),
                    gateway.default_link().states(),
                    gateway.draining.is_cancelled(),
                );
                follower.0.send_replace(statuses(&gateway));
                tokio::select! {
                    _ = states.changed() => {}
                    Ok(()) = settings.changed() => {}
                    () = gateway.draining.cancelled(), if !draining => {}
                }
            }
        });
        health
    }

    pub fn is_ready(&self) -> bool {
        self.0.borrow()[""]
    }

    pub(super) fn service(&self) -> HealthServer<Self> {
        HealthServer::new(self.clone())
            .accept_compressed(CompressionEncoding::Gzip)
            .max_decoding_message_size(REQUEST_BYTES)
    }
}

fn statuses(gateway: &Gateway) -> Statuses {
    let (broker, running) = (gateway.default_link().state(), !gateway.draining.is_cancelled());
    let working = running && broker.connected();
    Statuses::from([
        ("liveness", true),
        ("broker", broker.connected()),
        (publisher_service_server::SERVICE_NAME, working && !broker.blocked()),
        (consumer_service_server::SERVICE_NAME, working),
        (topology_service_server::SERVICE_NAME, working),
        (outbox_service_server::SERVICE_NAME, working),
        ("", running && (broker.connected() || gateway.has_outbox())),
    ])
}

fn response(serving: Option<&bool>) -> HealthCheckResponse {
    let status = match serving {
        Some(true) => ServingStatus::Serving,
        Some(false) => ServingStatus::NotServing,
        None => ServingStatus::ServiceUnknown,
    };
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.0.borrow().get(request.get_ref().service.as_str()) {
            None => Err(Status::not_found("there is no such health name; List gives them all")),
            serving => Ok(response(serving).into()),
        }
    }

    async fn list(
        &self,
        _: Request<HealthListRequest>,
    ) -> Result<Response<HealthListResponse>, Status> {
        let all = self.0.borrow();
        let statuses =
            all.iter().map(|(name, serving)| (name.to_string(), response(Some(serving))));
        Ok(HealthListResponse { statuses: statuses.collect() }.into())
    }

    /// The protocol has a watch of an unknown name say so and stay open.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (name, mut last) = (request.into_inner().service, None);
        let changes = WatchStream::new(self.0.subscribe()).filter_map(move |statuses| {
            let current = response(statuses.get(name.as_str()));
            ready((last.replace(current) != Some(current)).then_some(Ok(current)))
        });
        Ok(changes.boxed().into())
    }
}
