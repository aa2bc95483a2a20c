//! The health names, kept in step with the broker and with shutdown.

use std::{collections::BTreeMap, future::ready, sync::Arc};

use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status, codec::CompressionEncoding};

use tokio_util::sync::CancellationToken;

use crate::{
    broker::{Brokers, FirstContact, Vhost, VhostState},
    pb::health::{
        HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse,
        health_check_response::ServingStatus,
        health_server::{self, HealthServer},
    },
};

/// A request holds one short name.
const REQUEST_BYTES: usize = 4096;

/// Whether each name is serving. The empty name is readiness.
type Statuses = BTreeMap<&'static str, bool>;

#[derive(Clone)]
pub struct Health(watch::Sender<Statuses>);

impl Health {
    /// Alive and nothing more, until [`Self::follow`].
    pub fn starting() -> Self {
        Self(watch::Sender::new(statuses(VhostState::default(), false, false)))
    }

    pub async fn follow(
        self,
        brokers: Arc<Brokers>,
        draining: CancellationToken,
        has_outbox: bool,
    ) {
        let (health, draining) = (&self, &draining);
        let follow = |vhost: Arc<Vhost>| async move {
            let mut states = vhost.connector.states();
            loop {
                let running = !draining.is_cancelled();
                health.0.send_replace(statuses(*states.borrow_and_update(), running, has_outbox));
                tokio::select! {
                    _ = states.changed() => {}
                    () = draining.cancelled(), if running => {}
                }
            }
        };
        brokers.follow_default(follow).await;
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

fn statuses(broker: VhostState, running: bool, has_outbox: bool) -> Statuses {
    let working = running && broker.connected();
    // The outbox rides out an outage, but a login that has never worked is a bad rollout.
    let can_store = has_outbox
        && matches!(broker.first_contact, FirstContact::Unreachable | FirstContact::LoggedIn);
    Statuses::from([
        ("liveness", true),
        ("broker", broker.connected()),
        ("rabbitgate.v1.PublisherService", working && !broker.blocked()),
        ("rabbitgate.v1.ConsumerService", working),
        ("rabbitgate.v1.TopologyService", working),
        ("rabbitgate.v1.OutboxService", working),
        ("", running && (broker.connected() || can_store)),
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
