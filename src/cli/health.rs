//! `health`: grpc.health.v1 on the admin port, which needs no certificate.

use std::time::Duration;

use clap::Args;
use tonic::{Code, transport::Endpoint};

use super::{
    connection::{Address, diagnosis, never_answered},
    error::{Exit, Result},
    terminal, values,
};
use crate::pb::health::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

#[derive(Args)]
#[command(after_help = "\
Examples:
  rabbitgate health
  rabbitgate health --admin gateway.internal:9090 --service liveness")]
pub struct Health {
    /// The gateway's plaintext admin port
    #[arg(
        long,
        env = "RABBITGATE_SERVER__ADMIN_LISTEN",
        default_value = "127.0.0.1:9090",
        value_name = "HOST:PORT"
    )]
    admin: Address,
    /// liveness, broker, or a service such as rabbitgate.v1.PublisherService. Without it, readiness
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// How long to wait for the answer
    #[arg(long, default_value = "3s", value_parser = values::duration, value_name = "DURATION")]
    timeout: Duration,
}

impl Health {
    pub async fn run(self) -> Result<()> {
        let answer = tokio::time::timeout(self.timeout, self.ask()).await;
        let status = answer.map_err(|_| diagnosis::silence(&self.admin, self.timeout))??;
        terminal::say(status.as_str_name())?;
        if status == ServingStatus::Serving {
            return Ok(());
        }
        Err(Exit::Incomplete.because(format!("{} is not serving", self.admin)))
    }

    async fn ask(&self) -> Result<ServingStatus> {
        let admin = &self.admin;
        let service = self.service.clone().unwrap_or_default();
        let mut client = HealthClient::new(Endpoint::from(admin.uri("http")).connect_lazy());
        match client.check(HealthCheckRequest { service: service.clone() }).await {
            Ok(response) => Ok(response.get_ref().status()),
            Err(status) if never_answered(&status) => {
                admin.connect().await.map_err(|error| diagnosis::explain(admin, &error))?;
                Err(Exit::Unavailable.because(format!(
                    "{admin} does not speak plaintext gRPC; use the gateway's \
                     server.admin_listen, not its mTLS port"
                )))
            }
            Err(status) if status.code() == Code::NotFound => {
                Err(Exit::NotFound.because(format!("the gateway has no health name {service:?}")))
            }
            Err(status) => Err(status.into()),
        }
    }
}
