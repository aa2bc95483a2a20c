//! One AMQP connection: dialling it, and noticing its end.

use std::{
    net::Shutdown,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::StreamExt;
use lapin::{
    AsyncTcpStream, ConnectionProperties, Event,
    uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism},
};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::{net::TcpStream, sync::watch, time::timeout};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use super::{
    LinkState, error,
    pool::Role,
    transport::{self, Socket, Transport},
};
use crate::{
    config::{Endpoint, Profile, profile::Auth},
    model::{Failure, Result},
};

/// The watchdog looks this often in each heartbeat, and gives up within two heartbeats.
const LOOKS_PER_HEARTBEAT: u32 = 8;
const SILENT_LOOKS: u32 = 14;
const CLOSE_WAIT: Duration = Duration::from_millis(300);

pub(super) struct Connection {
    pub amqp: lapin::Connection,
    pub endpoint: Endpoint,
    pub vhost: String,
    /// Empty where a certificate is the login and the profile names no user.
    pub user: String,
    pub ended: CancellationToken,
    socket: Plug,
    heard: Arc<AtomicBool>,
}

/// A second handle on the socket. lapin writes nothing while blocked, not even a close, so
/// pulling this is the only sure way to end its thread.
struct Plug(std::net::TcpStream);

impl Plug {
    fn pull(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.pull();
    }
}

impl Connection {
    pub async fn dial(
        profile: &Profile,
        endpoint: &Endpoint,
        vhost: &str,
        name: &str,
    ) -> Result<Self, String> {
        let limit = endpoint
            .connection_timeout
            .filter(|limit| !limit.is_zero())
            .unwrap_or(profile.settings.connection_timeout);
        let opened = timeout(limit, Self::open(profile, endpoint, vhost, name)).await;
        opened
            .unwrap_or_else(|_| Err(format!("no answer within {limit:?}").into()))
            .map_err(|error| format!("{endpoint}: {error}"))
    }

    async fn open(
        profile: &Profile,
        endpoint: &Endpoint,
        vhost: &str,
        name: &str,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let settings = &profile.settings;
        let credentials = profile.credentials(endpoint)?;
        let tcp = TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?.into_std()?;
        tcp.set_nodelay(true)?;
        let plug = Plug(tcp.try_clone()?);
        let tcp = TcpStream::from_std(tcp)?;
        let socket: Box<dyn Socket> = match endpoint.tls {
            false => Box::new(tcp),
            true => {
                let named = settings.tls.as_ref().and_then(|tls| tls.server_name.as_ref());
                let server = ServerName::try_from(named.unwrap_or(&endpoint.host).clone())?;
                Box::new(TlsConnector::from(profile.tls.clone()).connect(server, tcp).await?)
            }
        };

        let heartbeat = endpoint
            .heartbeat
            .filter(|heartbeat| !heartbeat.is_zero())
            .unwrap_or(settings.heartbeat);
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
        let (ended, heard) = (CancellationToken::new(), Arc::new(AtomicBool::new(true)));
        let stream = Transport {
            socket,
            frames: Default::default(),
            heard: heard.clone(),
            _ended: ended.clone().drop_guard(),
        };
        let stream = Mutex::new(Some(stream));
        let connect = async move |_, _| {
            let stream = stream
                .lock()
                .take()
                .ok_or(std::io::Error::from(std::io::ErrorKind::ConnectionAborted))?;
            Ok(AsyncTcpStream::Plain(stream))
        };
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let amqp = lapin::Connection::connector(uri, transport::runtime(), connect, properties)
            .await
            .map_err(|error| error::explain(&error))?;
        Ok(Self {
            amqp,
            endpoint: endpoint.clone(),
            vhost: vhost.into(),
            user: credentials.user,
            ended,
            socket: plug,
            heard,
        })
    }

    pub fn is_open(&self) -> bool {
        !self.ended.is_cancelled() && self.amqp.status().connected()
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
        self.ended.cancelled().await;
        // lapin reports the broker's reason from another task, a moment after the socket closes.
        tokio::time::sleep(Duration::from_millis(50)).await;
        Failure::unavailable(format!("the connection to the broker at {} was lost", self.endpoint))
    }

    /// Counts this connection and its alarms in `state`, until it ends or falls silent.
    pub async fn watch(self: Arc<Self>, role: Role, state: watch::Sender<LinkState>) {
        let mut events = pin!(self.amqp.events_listener());
        let heartbeat = Duration::from_secs(self.amqp.configuration().heartbeat().max(1).into());
        let mut looks = tokio::time::interval(heartbeat / LOOKS_PER_HEARTBEAT);
        looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut silent_looks, mut blocked) = (0, false);
        while self.is_open() && silent_looks < SILENT_LOOKS {
            tokio::select! {
                () = self.ended.cancelled() => {}
                _ = looks.tick() => {
                    let heard = self.heard.swap(false, Ordering::Relaxed);
                    silent_looks = if heard { 0 } else { silent_looks + 1 };
                }
                Some(event) = events.next() => if let Event::ConnectionBlocked(alarm) = event {
                    tracing::warn!(broker = %self.endpoint, alarm, "the broker blocks publishing");
                },
            }
            if blocked != self.amqp.status().blocked() {
                blocked = !blocked;
                state.send_modify(|state| state.count_blocked(blocked));
            }
        }
        if silent_looks == SILENT_LOOKS {
            tracing::warn!(broker = %self.endpoint, "the broker missed its heartbeats");
        }
        self.cut();
        state.send_modify(|state| state.count_ended(role, blocked));
    }

    pub fn cut(&self) {
        self.socket.pull();
        self.ended.cancel();
    }

    pub async fn close(self: Arc<Self>) {
        let _ = timeout(CLOSE_WAIT, self.amqp.close(200, "OK".into())).await;
        self.cut();
    }
}
