//! The mTLS port: handshakes, connections, and what each call learns from its connection.

use std::{convert::Infallible, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::TaskTracker;
use tonic::service::Routes;
use tower::ServiceExt;

use super::{
    Health,
    limited_body::{Charge, LimitedBody},
    services,
    status::REASON_TRAILER,
};
use crate::{
    auth::{Caller, Peer, ServerTls},
    gateway::{Allowance, Call, Gateway},
    telemetry::{Counted, METRICS, Traces},
};

const STREAM_WINDOW: u32 = 1 << 20;
/// Far above a stream's, so that stalled uploads starve no ack beside them. h2 also sizes its
/// tolerance for unread tiny frames by it.
const CONNECTION_WINDOW: u32 = 256 << 20;
const FRAME_BYTES: u32 = 256 << 10;

pub struct Listener {
    gateway: Arc<Gateway>,
    tls: watch::Receiver<Arc<ServerTls>>,
    traces: Traces,
    routes: Routes,
    http2: http2::Builder<TokioExecutor>,
    pub connections: TaskTracker,
}

/// An error here is the process's own, such as having no descriptor left, and may pass.
pub(super) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((socket, address)) => {
                let _ = socket.set_nodelay(true);
                return (socket, address);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

impl Listener {
    pub fn new(
        gateway: Arc<Gateway>,
        tls: watch::Receiver<Arc<ServerTls>>,
        health: &Health,
        traces: Traces,
        keepalive: Duration,
    ) -> Arc<Self> {
        let calls = gateway.limits.calls_per_connection;
        let mut http2 = http2::Builder::new(TokioExecutor::new());
        http2
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(calls)
            .max_pending_accept_reset_streams(calls as usize)
            .auto_date_header(false)
            .keep_alive_interval(keepalive / 2)
            .keep_alive_timeout(keepalive / 2);
        Arc::new(Self {
            routes: services::routes(&gateway, health),
            gateway,
            tls,
            traces,
            http2,
            connections: TaskTracker::new(),
        })
    }

    /// Accepts until the gateway stops.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let limits = &self.gateway.limits;
        let connections =
            Arc::new(Allowance::new(limits.connections, "connections (limits.connections)"));
        let handshakes =
            Allowance::new(limits.handshakes, "handshakes under way (limits.handshakes)");
        while let Some((socket, address)) =
            self.gateway.stopping.run_until_cancelled(accept(&listener)).await
        {
            match handshakes.take(1) {
                Err(failure) => tracing::warn!(%address, cause = %failure, "refused a connection"),
                Ok(handshake) => {
                    let (listener, connections) = (self.clone(), connections.clone());
                    self.connections.spawn(async move {
                        if let Err(cause) =
                            listener.connection(socket, handshake, &connections).await
                        {
                            tracing::warn!(%address, cause, "refused or ended a connection");
                        }
                    });
                }
            }
        }
    }

    async fn connection(
        self: Arc<Self>,
        socket: TcpStream,
        handshake: OwnedSemaphorePermit,
        connections: &Allowance,
    ) -> Result<(), String> {
        let (gateway, mut tls) = (&self.gateway, self.tls.clone());
        let current = tls.borrow_and_update().clone();
        let accepted = gateway
            .stopping
            .run_until_cancelled(timeout(gateway.limits.handshake_timeout, current.accept(socket)))
            .await;
        let (stream, peer) = match accepted {
            Some(Ok(Ok(accepted))) => accepted,
            // That is how a load balancer checks a port.
            Some(Ok(Err(error))) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                return Ok(());
            }
            Some(Ok(Err(error))) => return Err(format!("the TLS handshake failed: {error}")),
            Some(Err(_)) => {
                return Err("the TLS handshake took too long (limits.handshake_timeout)".into());
            }
            None => return Ok(()),
        };
        drop((handshake, current));
        let caller = Arc::new(Caller::new(peer.identity.clone(), gateway.rules.clone()));
        let (owner, tenant) = (caller.owner().clone(), gateway.tenant(&caller));
        let room = tenant.connections.take(1).and_then(|own| Ok((own, connections.take(1)?)));
        let _held = (
            room.map_err(|failure| format!("{owner}: {failure}"))?,
            Counted::new(&METRICS.client_connections, 1),
        );

        let (listener, template) =
            (self.clone(), Call { caller, tenant, answer_by: None, trace: None });
        let service = service_fn(move |request| listener.call(template.clone(), request));
        let mut connection = pin!(self.http2.serve_connection(TokioIo::new(stream), service));
        let mut distrusted = pin!(distrusted(&peer, tls));
        tokio::select! {
            _ = &mut connection => return Ok(()),
            cause = &mut distrusted => return Err(format!("the certificate of {owner} {cause}")),
            () = gateway.stopping.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
        Ok(())
    }

    fn call(
        &self,
        mut call: Call,
        request: http::Request<Incoming>,
    ) -> impl Future<Output = Result<http::Response<tonic::body::Body>, Infallible>> + use<> {
        call.answer_by = answer_by(request.headers());
        call.trace =
            self.traces.begin(request.uri().path(), request.headers(), call.caller.owner());
        let (trace, charge) = (call.trace.clone(), Charge::default());
        let mut request = request.map(|body| {
            LimitedBody::new(
                body,
                self.gateway.limits.request_bytes.0,
                call.tenant.clone(),
                charge.clone(),
            )
        });
        request.extensions_mut().insert(call);
        let (response, unfinished) =
            (self.routes.clone().oneshot(request), self.gateway.unfinished.token());
        async move {
            let response = response.await?;
            if let Some((trace, reason)) = trace.zip(response.headers().get(REASON_TRAILER)) {
                trace.record_failure(reason.to_str().unwrap_or_default());
            }
            drop((charge, unfinished));
            Ok(response)
        }
    }
}

/// Resolves once a certificate that was good at the handshake no longer is.
async fn distrusted(peer: &Peer, mut tls: watch::Receiver<Arc<ServerTls>>) -> &'static str {
    let expires_at = Instant::now() + peer.valid_for();
    loop {
        tokio::select! {
            () = tokio::time::sleep_until(expires_at) => return "has expired",
            Ok(()) = tls.changed() => if tls.borrow_and_update().has_revoked(peer) {
                return "is revoked";
            },
        }
    }
}

/// A little before the deadline in `grpc-timeout`.
fn answer_by(headers: &http::HeaderMap) -> Option<Instant> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (amount, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let allowed = unit.checked_mul(amount.parse().ok()?)?;
    Instant::now().checked_add(allowed - (allowed / 10).min(Duration::from_millis(250)))
}
