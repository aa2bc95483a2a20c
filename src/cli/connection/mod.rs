//! How a client command reaches the gateway, and the broker behind it.

mod address;
pub mod diagnosis;
mod dialer;
mod gateway;

use std::{error::Error as _, time::Duration};

use clap::Args;
use futures_util::TryFutureExt;
use http::Uri;
use hyper_util::rt::TokioIo;
use tonic::{
    Request, Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use self::dialer::Dialer;
pub use self::{address::Address, gateway::Gateway};
use super::error::{Exit, Result, root_cause};
use crate::pb::{
    self,
    health::{HealthCheckRequest, health_client::HealthClient},
    topology_service_client::TopologyServiceClient,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Smaller than the connection's, so that unread deliveries cannot hold up the answer to an Ack.
const STREAM_WINDOW: u32 = 4 << 20;

impl Gateway {
    /// Makes sure that the gateway answers, so that failing to reach it is never mistaken for a
    /// call with an unknown outcome.
    pub async fn connect(&self) -> Result<Connection> {
        let dialer = Dialer::new(self)?;
        let limit = self.timeout.min(CONNECT_TIMEOUT);
        let opened = tokio::time::timeout(limit, self.open(dialer)).await;
        let channel = opened.map_err(|_| diagnosis::silence(&self.address, limit))??;
        Ok(Connection { channel, deadline: Deadline(self.timeout) })
    }

    async fn open(&self, dialer: Dialer) -> Result<Channel> {
        let prober = dialer.clone();
        // The dialer does the TLS, so tonic is given a plaintext address.
        let channel = Endpoint::from(self.address.uri("http"))
            .origin(self.address.uri("https"))
            .http2_keep_alive_interval(KEEPALIVE)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(2 * STREAM_WINDOW)
            .connect_with_connector_lazy(tower::service_fn(move |_: Uri| {
                dialer.clone().dial().map_ok(TokioIo::new)
            }));
        let greeting =
            HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await;
        let Some(status) = greeting.err().filter(never_answered) else { return Ok(channel) };
        prober.probe().await.map_err(|error| diagnosis::explain(&self.address, &error))?;
        Err(Exit::Unavailable.because(format!(
            "cannot connect to {}: TLS works, but gRPC failed ({})",
            self.address,
            root_cause(&status)
        )))
    }
}

/// Only a status that the transport made up has a source.
pub fn never_answered(status: &Status) -> bool {
    status.source().is_some()
}

pub struct Connection {
    channel: Channel,
    deadline: Deadline,
}

/// A channel whose every call has the deadline of `--timeout`.
pub type Unary = InterceptedService<Channel, Deadline>;

impl Connection {
    pub fn streaming(&self) -> Channel {
        self.channel.clone()
    }

    pub fn unary(&self) -> Unary {
        InterceptedService::new(self.channel.clone(), self.deadline)
    }

    pub fn topology(&self) -> TopologyServiceClient<Unary> {
        TopologyServiceClient::new(self.unary()).max_decoding_message_size(usize::MAX)
    }
}

#[derive(Clone, Copy)]
pub struct Deadline(Duration);

impl Interceptor for Deadline {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.set_timeout(self.0);
        Ok(request)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct BrokerChoice {
    /// A broker profile in the gateway's settings, in place of "default"
    #[arg(long, global = true, value_name = "PROFILE")]
    broker: Option<String>,
    /// A virtual host that the profile lists, in place of its own
    #[arg(long, global = true, value_name = "NAME")]
    vhost: Option<String>,
}

impl BrokerChoice {
    pub fn chosen(&self) -> Option<pb::Broker> {
        (self.broker.is_some() || self.vhost.is_some()).then(|| pb::Broker {
            name: self.broker.clone().unwrap_or_default(),
            vhost: self.vhost.clone(),
        })
    }
}
