//! One AMQP connection: dialling it, and noticing its end.

use std::{
    io,
    net::Shutdown,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, StreamExt};
use lapin::{
    AsyncTcpStream, ConnectionProperties, ErrorKind, Event,
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{
        error,
        wire::{
            InboundGate,
            transport::{self, Socket, Transport},
            version::BrokerVersion,
        },
    },
    config::{
        Credentials, Endpoint, Profile,
        profile::Auth,
        tls_errors::{TlsPeer, tls_cause},
    },
    model::{Failure, Fault, Result},
};

/// The watchdog looks this often in each heartbeat, and gives up within two heartbeats.
const LOOKS_PER_HEARTBEAT: u32 = 8;
const SILENT_LOOKS: u32 = 14;
const CLOSE_WAIT: Duration = Duration::from_millis(300);
/// lapin reports the broker's reason from another task, a moment after the socket closes.
const REASON_WAIT: Duration = Duration::from_millis(50);

pub const BROKER: TlsPeer = TlsPeer {
    name: "the broker",
    ca_setting: "tls.ca",
    name_setting: "tls.server_name",
    own_certificate: "the gateway's certificate (tls.cert)",
    its_cas: "a CA that the broker trusts",
    plaintext_cure: "use its TLS port, usually 5671",
};

pub struct Connection {
    pub amqp: lapin::Connection,
    pub endpoint: Endpoint,
    pub vhost: String,
    pub credentials: Mutex<Credentials>,
    pub version: Option<BrokerVersion>,
    pub inbound: Arc<InboundGate>,
    /// Cancelled once its end has been counted.
    pub ended: CancellationToken,
    socket_closed: CancellationToken,
    /// Whether the gateway itself ended it.
    closed_on_purpose: AtomicBool,
    /// The broker's reason for closing it, where it gave one.
    close_reason: OnceLock<Failure>,
    socket: SocketHandle,
    heard: Arc<AtomicBool>,
}

/// A second handle on the socket. lapin writes nothing while blocked, not even a close, so
/// shutting this down is the only sure way to end its thread.
struct SocketHandle(std::net::TcpStream);

impl SocketHandle {
    fn shut_down(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Drop for SocketHandle {
    fn drop(&mut self) {
        self.shut_down();
    }
}

/// A refusal over a certificate is a refused login: trying again will not help.
fn socket_failure(error: &io::Error) -> Failure {
    match tls_cause(error) {
        Some(tls) => {
            Failure { fault: Some(Fault::Login), ..Failure::unavailable(BROKER.explain(tls)) }
        }
        None => Failure::unavailable(error.to_string()),
    }
}

impl Connection {
    pub async fn dial(
        profile: &Profile,
        endpoint: &Endpoint,
        vhost: &str,
        name: &str,
    ) -> Result<Self> {
        let limit = endpoint.connection_timeout.unwrap_or(profile.settings.connection_timeout);
        let opened = timeout(limit, Self::open(profile, endpoint, vhost, name)).await;
        opened
            .unwrap_or_else(|_| Err(Failure::unavailable(format!("no answer within {limit:?}"))))
            .map_err(|failure| failure.during(endpoint))
    }

    async fn open_socket(
        profile: &Profile,
        endpoint: &Endpoint,
    ) -> io::Result<(Box<dyn Socket>, SocketHandle)> {
        let tcp = TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?.into_std()?;
        tcp.set_nodelay(true)?;
        let handle = SocketHandle(tcp.try_clone()?);
        let tcp = TcpStream::from_std(tcp)?;
        if !endpoint.tls {
            return Ok((Box::new(tcp), handle));
        }
        let named = profile.settings.tls.as_ref().and_then(|tls| tls.server_name.as_ref());
        let server = ServerName::try_from(named.unwrap_or(&endpoint.host).clone());
        let tls =
            TlsConnector::from(profile.tls.clone()).connect(server.map_err(io::Error::other)?, tcp);
        Ok((Box::new(tls.await?), handle))
    }

    async fn open(profile: &Profile, endpoint: &Endpoint, vhost: &str, name: &str) -> Result<Self> {
        let (settings, credentials) = (&profile.settings, profile.credentials(endpoint).await?);
        let (socket, handle) =
            Self::open_socket(profile, endpoint).await.map_err(|error| socket_failure(&error))?;

        let heartbeat = endpoint.heartbeat.unwrap_or(settings.heartbeat);
        let userinfo = AMQPUserInfo {
            username: credentials.user.clone(),
            password: credentials.password.expose().into(),
        };
        let uri = AMQPUri {
            authority: AMQPAuthority { userinfo, host: endpoint.host.clone(), port: endpoint.port },
            vhost: vhost.into(),
            query: AMQPQueryString {
                heartbeat: Some(heartbeat.as_secs().try_into().unwrap_or(u16::MAX)),
                auth_mechanism: (settings.auth == Auth::External)
                    .then_some(SASLMechanism::External),
                ..AMQPQueryString::default()
            },
            ..AMQPUri::default()
        };

        let (socket_closed, heard) = (CancellationToken::new(), Arc::new(AtomicBool::new(true)));
        let inbound = Arc::new(InboundGate::default());
        let stream = Transport::new(socket, inbound.clone(), heard.clone(), socket_closed.clone());
        let version = stream.version.clone();
        let stream = Mutex::new(Some(stream));
        let connect = async move |_, _| {
            let stream = stream.lock().take();
            Ok(AsyncTcpStream::Plain(
                stream.ok_or(io::Error::from(io::ErrorKind::ConnectionAborted))?,
            ))
        };
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let connected =
            lapin::Connection::connector(uri, transport::runtime(), connect, properties);
        let amqp = connected.await.map_err(|error| match error.kind() {
            // Under TLS 1.3 a refusal of our certificate comes only with the first read.
            ErrorKind::IOError(error) => socket_failure(error),
            _ => error::explain(&error),
        })?;
        Ok(Self {
            amqp,
            endpoint: endpoint.clone(),
            vhost: vhost.into(),
            credentials: credentials.into(),
            version: version.get().copied().flatten(),
            inbound,
            ended: CancellationToken::new(),
            socket_closed,
            closed_on_purpose: false.into(),
            close_reason: OnceLock::new(),
            socket: handle,
            heard,
        })
    }

    /// Empty where a certificate is the login and the profile names no user.
    pub fn user(&self) -> String {
        self.credentials.lock().user.clone()
    }

    pub fn is_open(&self) -> bool {
        !self.socket_closed.is_cancelled() && self.amqp.status().connected()
    }

    /// Awaits one of lapin's calls, but not past the end of the connection.
    pub async fn call<T>(&self, call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            result = call => result.map_err(|error| error::explain(&error)),
            lost = self.lost() => Err(lost),
        }
    }

    pub async fn lost(&self) -> Failure {
        self.socket_closed.cancelled().await;
        tokio::time::sleep(REASON_WAIT).await;
        let fault =
            self.close_reason.get().map_or(Some(Fault::ConnectionLost), |reason| reason.fault);
        let cause = format!("the connection to the broker at {} was lost", self.endpoint);
        Failure { fault, ..Failure::unavailable(cause) }
    }

    /// Whether it ended for a reason that the broker's other connections are likely to share.
    pub(super) fn was_lost(&self) -> bool {
        let is_own_fault = self.close_reason.get().is_some_and(|reason| reason.fault.is_some());
        !self.closed_on_purpose.load(Ordering::Relaxed) && !is_own_fault
    }

    /// Reports each alarm and its end, until the connection ends or falls silent.
    pub(super) async fn watch(&self, on_alarm: impl Fn(bool)) {
        let mut events = pin!(self.amqp.events_listener());
        let heartbeat = Duration::from_secs(self.amqp.configuration().heartbeat().max(1).into());
        let mut looks = tokio::time::interval(heartbeat / LOOKS_PER_HEARTBEAT);
        looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut silent_looks, mut blocked) = (0, false);

        while self.is_open() && silent_looks < SILENT_LOOKS {
            tokio::select! {
                biased;
                Some(event) = events.next() => self.note(event),
                () = self.socket_closed.cancelled() => {}
                _ = looks.tick() => {
                    let heard = self.heard.swap(false, Ordering::Relaxed) || self.inbound.is_closed();
                    silent_looks = if heard { 0 } else { silent_looks + 1 };
                    self.leave_before_token_expires(2 * looks.period());
                }
            }
            if blocked != self.amqp.status().blocked() {
                blocked = !blocked;
                on_alarm(blocked);
            }
        }
        while let Some(Some(event)) = events.next().now_or_never() {
            self.note(event);
        }
        if silent_looks == SILENT_LOOKS {
            tracing::warn!(broker = %self.endpoint, "the broker missed its heartbeats");
        }
        blocked.then(|| on_alarm(false));
        self.shut_down();
    }

    fn note(&self, event: Event) {
        match event {
            Event::ConnectionBlocked(alarm) => {
                tracing::warn!(broker = %self.endpoint, alarm, "the broker blocks publishing");
            }
            Event::Error(error) if error.is_amqp_hard_error() => {
                let _ = self.close_reason.set(error::explain(&error));
            }
            _ => {}
        }
    }

    /// Gives the broker a new OAuth 2 token from the credentials file, if there is one.
    pub(super) async fn renew_token(self: Arc<Self>, profile: Arc<Profile>) {
        let current = self.credentials.lock().clone();
        if current.token_expiry().is_none() {
            return;
        }
        let Ok(renewed) = profile.credentials(&self.endpoint).await else { return };
        if renewed.password != current.password && renewed.token_expiry().is_some() {
            let update =
                self.amqp.update_secret(renewed.password.expose().into(), "renewed".into());
            match self.call(update).await {
                Ok(()) => self.credentials.lock().password = renewed.password,
                Err(cause) => {
                    tracing::warn!(broker = %self.endpoint, %cause, "cannot renew the token")
                }
            }
        }
    }

    /// After its expiry an old broker denies each publish, which would look like a lasting refusal.
    fn leave_before_token_expires(&self, margin: Duration) {
        let expiry = self.credentials.lock().token_expiry();
        if expiry.is_some_and(|expiry| expiry < SystemTime::now() + margin) {
            tracing::warn!(broker = %self.endpoint, "the token expires, and the credentials file has no newer one");
            self.shut_down();
        }
    }

    fn shut_down(&self) {
        self.socket.shut_down();
        self.socket_closed.cancel();
        self.inbound.open_for_good();
    }

    /// Ends it at once, for when the broker has stopped answering on it.
    pub fn cut(&self) {
        self.closed_on_purpose.store(true, Ordering::Relaxed);
        self.shut_down();
    }

    pub async fn close(self: Arc<Self>) {
        self.closed_on_purpose.store(true, Ordering::Relaxed);
        let _ = timeout(CLOSE_WAIT, self.amqp.close(200, "OK".into())).await;
        self.shut_down();
    }
}
