//! The mTLS port: handshakes, connections, and what each call learns from its connection.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::{HeaderValue, Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Status, body::Body};
use tower::ServiceExt;

use super::{
    Routes,
    requests::{MEMORY_WAIT, Requests},
    status::refusal_of_other_protocols,
};
use crate::{
    auth::{CLIENT, Caller, LiveRules, Peer, ServerTls},
    call::Call,
    config::{Limits, schema::Server, tls_errors::tls_cause},
    model::{Failure, reason_name},
    pb::Reason,
    quota::{Budget, Limit, Permit, Quotas},
    replicas::Replicas,
    shutdown::Shutdown,
    telemetry::{Counted, LogLimit, LogLine, METRICS, Traces},
};

/// Far above a stream's, so that stalled uploads starve no ack beside them. h2 also sizes its
/// tolerance for unread tiny frames by it.
const CONNECTION_WINDOW: u32 = 1 << 30;
const FRAME_BYTES: u32 = 64 << 10;
const SEND_BUFFER_BYTES: usize = 64 << 10;
/// About what an idle connection and a call take in memory.
const CONNECTION_BYTES: usize = 16 << 10;
const CALL_BYTES: usize = 4 << 10;
/// A client is told to move to a new connection this long before its certificate expires, and the
/// calls under way at the expiry get as long again for their verdicts.
const EXPIRY_MARGIN: Duration = Duration::from_secs(30);

pub struct ListenerSettings {
    pub server: Server,
    pub limits: Arc<Limits>,
    pub tls: watch::Receiver<Arc<ServerTls>>,
    pub rules: LiveRules,
}

pub struct Listener {
    pub settings: ListenerSettings,
    pub routes: Routes,
    pub quotas: Arc<Quotas>,
    pub replicas: Arc<Replicas>,
    pub traces: Traces,
    pub shutdown: Shutdown,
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
    /// Accepts until the gateway stops.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let handshakes =
            Limit::new(self.settings.limits.handshakes, "handshakes under way (limits.handshakes)");
        let (handshakes, refusals_logged) =
            (Budget::alone(handshakes), Arc::new(LogLimit::default()));
        while let Some((socket, address)) =
            self.shutdown.stopping.run_until_cancelled(accept(&listener)).await
        {
            let (listener, handshake, logged) =
                (self.clone(), handshakes.try_take(1), refusals_logged.clone());
            self.connections.spawn(async move {
                let served = async {
                    listener.connection(socket, handshake.map_err(|limit| limit.message)?).await
                };
                if let Err(cause) = served.await
                    && let Some(LogLine { skipped }) = logged.next_line()
                {
                    tracing::warn!(%address, cause, skipped, "refused or ended a connection");
                }
            });
        }
    }

    fn http2(&self) -> http2::Builder<TokioExecutor> {
        let ListenerSettings { server, limits, .. } = &self.settings;
        let mut http2 = http2::Builder::new(TokioExecutor::new());
        http2
            .timer(TokioTimer::new())
            .initial_stream_window_size(limits.stream_window_bytes.0 as u32)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_send_buf_size(SEND_BUFFER_BYTES)
            .max_concurrent_streams(limits.calls_per_connection)
            .max_pending_accept_reset_streams(limits.calls_per_connection as usize)
            .auto_date_header(false)
            .keep_alive_interval(server.keepalive / 2)
            .keep_alive_timeout(server.keepalive / 2);
        http2
    }

    async fn connection(
        self: Arc<Self>,
        socket: TcpStream,
        handshake: Permit,
    ) -> Result<(), String> {
        let (stopping, mut tls) = (&self.shutdown.stopping, self.settings.tls.clone());
        let current = tls.borrow_and_update().clone();
        let accepting =
            timeout(self.settings.limits.handshake_timeout, Box::pin(current.accept(socket)));
        let (stream, peer) = match stopping.run_until_cancelled(accepting).await {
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

        let caller = Arc::new(Caller::new(peer.identity.clone(), self.settings.rules.clone()));
        let (owner, quota, expired) =
            (caller.owner().clone(), self.quotas.of(caller.owner()), caller.expired.clone());
        let permits = quota
            .connections
            .try_take(1)
            .and_then(|count| Ok([count, quota.calls.try_take(CONNECTION_BYTES)?]));
        let _permits = permits.map_err(|failure| format!("{owner}: {failure}"))?;
        let _counted = Counted::new(&METRICS.client_connections, 1);

        let (listener, template) =
            (self.clone(), Call { caller, quota, answer_by: None, trace: None });
        let go_away = stopping.child_token();
        let told_to_go = go_away.clone();
        let service = service_fn(move |request| {
            listener.clone().answer(template.clone(), request, told_to_go.clone())
        });
        let mut connection = pin!(self.http2().serve_connection(TokioIo::new(stream), service));

        let valid_for = peer.expires_at.duration_since(SystemTime::now()).unwrap_or_default();
        let mut retirement = pin!(timeout(self.lifetime(valid_for), go_away.cancelled()));
        let mut expiry = pin!(async {
            sleep(valid_for).await;
            expired.cancel();
            sleep(EXPIRY_MARGIN).await;
        });
        let (mut distrusted, mut retired) = (pin!(distrusted(&peer, tls)), false);

        loop {
            tokio::select! {
                biased;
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
        let age = self
            .settings
            .server
            .max_connection_age
            .map(|age| age.mul_f64(rand::random_range(0.9..1.0)));
        age.unwrap_or(Duration::MAX).min(valid_for - margin)
    }

    async fn answer(
        self: Arc<Self>,
        mut call: Call,
        request: Request<Incoming>,
        go_away: CancellationToken,
    ) -> Result<Response<Body>, Infallible> {
        if let Some(refusal) =
            refusal_of_other_protocols(&request).or_else(|| refusal_of_encoding(&request))
        {
            return Ok(refusal);
        }
        let _unfinished = self.shutdown.unfinished.token();
        call.answer_by = answer_by(request.headers());
        call.trace = self.traces.begin(request.uri().path(), request.headers(), call.owner());
        let trace = call.trace.clone();

        Ok(self.route(call, request).await.unwrap_or_else(|failure| {
            trace.iter().for_each(|trace| trace.record_failure(reason_name(failure.reason)));
            // A worker that wants more work during a drain has to get to another replica. Its acks then
            // go there too, so this is only for where they can be forwarded back.
            if failure.reason == Reason::ShuttingDown && self.replicas.mailbox().address().is_some()
            {
                go_away.cancel();
            }
            Status::from(failure).into_http()
        }))
    }

    async fn route(
        &self,
        call: Call,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Failure> {
        let (limits, quota) = (&self.settings.limits, &call.quota);
        let window_bytes = limits.stream_window_bytes.0;
        let mut memory = quota.calls.try_take(CALL_BYTES)?;
        let response = match self.routes.own.get(request.uri().path()) {
            Some(handler) => {
                let requests = Requests {
                    is_gzip: request
                        .headers()
                        .get(ENCODING)
                        .is_some_and(|encoding| encoding == "gzip"),
                    body: request.into_body(),
                    unread: Default::default(),
                    size_limit: limits.request_bytes.0,
                    memory: quota.calls.clone(),
                    windows: quota.windows.clone(),
                    window_bytes,
                    give_up_at: Some(call.deadline(MEMORY_WAIT)),
                };
                handler(call, requests).await?
            }
            None => {
                // Reflection is the one standard call that takes a stream.
                if request.uri().path().starts_with("/grpc.reflection") {
                    memory.merge(quota.calls.try_take(2 * window_bytes)?);
                }
                let Ok(response) = Box::pin(self.routes.standard.clone().oneshot(request)).await;
                response
            }
        };
        Ok(response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                let _until_the_last_frame = &memory;
                frame
            }))
        }))
    }
}

const ENCODING: &str = "grpc-encoding";

fn refusal_of_encoding<B>(request: &Request<B>) -> Option<Response<Body>> {
    request
        .headers()
        .get(ENCODING)
        .filter(|encoding| *encoding != "gzip" && *encoding != "identity")?;
    let mut response =
        Status::unimplemented("that grpc-encoding is not supported; use gzip").into_http();
    response
        .headers_mut()
        .insert("grpc-accept-encoding", HeaderValue::from_static("gzip,identity"));
    Some(response)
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
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    let allowed = unit.checked_mul(amount.parse().ok()?)?;
    Instant::now().checked_add(allowed - (allowed / 10).min(Duration::from_millis(250)))
}
