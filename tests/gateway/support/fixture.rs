//! What most tests start from.

use super::{Amqp, Client, Gateway, Vhost};

/// A gateway in front of a fresh virtual host, with a client on each side of it.
pub struct Fixture {
    pub client: Client,
    pub gateway: Gateway,
    pub amqp: Amqp,
    pub vhost: Vhost,
}

impl Fixture {
    pub async fn new() -> Self {
        Self::with("").await
    }

    /// With this TOML merged into the usual settings.
    pub async fn with(settings: &str) -> Self {
        let vhost = Vhost::new().await;
        let gateway = Gateway::on(&vhost.url()).settings(settings).start().await;
        Self::of(gateway, vhost).await
    }

    /// Around a gateway that was started some other way: behind a relay, or on a node of its own.
    pub async fn of(gateway: Gateway, vhost: Vhost) -> Self {
        Self { client: gateway.client(), gateway, amqp: vhost.amqp().await, vhost }
    }
}
