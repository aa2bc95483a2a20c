//! The plaintext port, for orchestrators and Prometheus. It changes nothing and shows no message.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::Request,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{self, Next},
    response::IntoResponse,
    routing::get,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{Health, listener::accept, status::refusal_of_other_protocols};
use crate::telemetry::METRICS;

const CONNECTIONS: usize = 256;
/// Nobody is authenticated here, so the oldest connections give way when there are too many.
const CROWDED_LIFETIME: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `refresh_metrics` brings up to date the gauges that are read, not counted. It returns false
/// while the gateway is starting: an outbox that is still being opened must not look empty.
pub async fn serve_admin(
    listener: TcpListener,
    health: Health,
    refresh_metrics: impl Fn() -> bool + Clone + Send + Sync + 'static,
) {
    let service = health.service();
    let ready = async move || {
        if health.is_ready() {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    };
    let metrics = async move || {
        let page = || ([(CONTENT_TYPE, OPEN_METRICS)], METRICS.render());
        refresh_metrics().then(page).ok_or((StatusCode::SERVICE_UNAVAILABLE, "starting\n"))
    };
    let only_grpc = async |request: Request, next: Next| match refusal_of_other_protocols(&request)
    {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    let router = tonic::service::Routes::new(service)
        .into_axum_router()
        .route_layer(middleware::from_fn(only_grpc))
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .fallback(async || StatusCode::NOT_FOUND);

    let permits = Arc::new(Semaphore::new(CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (socket, service, permits) =
            (accept(&listener).await.0, TowerToHyperService::new(router.clone()), permits.clone());
        tokio::spawn(async move {
            let builder = Builder::new(TokioExecutor::new());
            let mut connection =
                std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
            while tokio::time::timeout(CROWDED_LIFETIME, &mut connection).await.is_err()
                && permits.available_permits() > 0
            {}
            drop(permit);
        });
    }
}
