//! The mTLS port: handshakes, connections, and what each call learns from its connection.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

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
    auth::{CLIENT, Caller, Peer, ServerTls},
    config::{schema::Server, tls_errors::tls_cause},
    gateway::{Allowance, Call, Gateway},
    telemetry::{Counted, METRICS, Traces},
};

const STREAM_WINDOW: u32 = 1 << 20;
/// Far above a stream's, so that stalled uploads starve no ack beside them. h2 also sizes its
/// tolerance for unread tiny frames by it.
const CONNECTION_WINDOW: u32 = 256 << 20;
const FRAME_BYTES: u32 = 256 << 10;

/// A client is told to move to a new connection this long before its certificate expires, and the
/// calls under way at the expiry get as long again for their verdicts.
const EXPIRY_MARGIN: Duration = Duration::from_secs(30);

pub struct Listener {
    max_connection_age: Option<Duration>,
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
        server: &Server,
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
            .keep_alive_interval(server.keepalive / 2)
            .keep_alive_timeout(server.keepalive / 2);
        Arc::new(Self {
            max_connection_age: server.max_connection_age,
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
            Some(Ok(Err(error))) => {
                let cause =
                    tls_cause(&error).map_or_else(|| error.to_string(), |tls| CLIENT.explain(tls));
                return Err(format!("the TLS handshake failed: {cause}"));
            }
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

        let expired = caller.expired.clone();
        let (listener, template) =
            (self.clone(), Call { caller, tenant, answer_by: None, trace: None });
        let service = service_fn(move |request| listener.call(template.clone(), request));
        let mut connection = pin!(self.http2.serve_connection(TokioIo::new(stream), service));
        let valid_for = peer.expires_at.duration_since(SystemTime::now()).unwrap_or_default();
        let mut retirement =
            pin!(gateway.stopping.run_until_cancelled(sleep(self.lifetime(valid_for))));
        let mut expiry = pin!(async {
            sleep(valid_for).await;
            expired.cancel();
            sleep(EXPIRY_MARGIN).await;
        });
        let (mut distrusted, mut retired) = (pin!(distrusted(&peer, tls)), false);
        loop {
            tokio::select! {
                _ = &mut connection => return Ok(()),
                cause = &mut distrusted => return Err(format!("{owner}: {cause}")),
                () = &mut expiry => return Err(format!("{owner}: its certificate has expired")),
                _ = &mut retirement, if !retired => {
                    connection.as_mut().graceful_shutdown();
                    retired = true;
                }
            }
        }
    }

    /// How long until a new connection gets GOAWAY.
    fn lifetime(&self, valid_for: Duration) -> Duration {
        // A client that comes back with the same certificate must still get time for a call.
        let margin =
            EXPIRY_MARGIN.min(valid_for / 2).min(valid_for.saturating_sub(Duration::from_secs(1)));
        // Spread, so that clients that connected together do not all come back together.
        let age = self.max_connection_age.map(|age| age.mul_f64(rand::random_range(0.9..1.0)));
        age.unwrap_or(Duration::MAX).min(valid_for - margin)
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

/// Resolves, with the cause, once new trust files no longer accept the peer.
async fn distrusted(peer: &Peer, mut tls: watch::Receiver<Arc<ServerTls>>) -> String {
    while tls.changed().await.is_ok() {
        if let Some(cause) = tls.borrow_and_update().distrusts(peer) {
            return cause;
        }
    }
    std::future::pending().await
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
