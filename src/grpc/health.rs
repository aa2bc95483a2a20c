//! The health names, kept in step with the broker and with shutdown.

use std::sync::Arc;

use tokio::sync::watch;
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};

use crate::{
    gateway::Gateway,
    pb::{
        consumer_service_server, outbox_service_server, publisher_service_server,
        topology_service_server,
    },
};

#[derive(Clone)]
pub struct Health {
    reporter: HealthReporter,
    ready: watch::Sender<bool>,
}

impl Health {
    /// Returns once the first statuses are set, because tonic-health starts out as SERVING.
    pub async fn follow(gateway: Arc<Gateway>) -> Self {
        let health = Self { reporter: HealthReporter::new(), ready: watch::Sender::new(false) };
        let mut reported = Vec::new();
        health.report(&gateway, &mut reported).await;
        let follower = health.clone();
        tokio::spawn(async move {
            loop {
                let (mut settings, mut states, draining) = (
                    gateway.settings_changed(),
                    gateway.default_link().states(),
                    gateway.draining.is_cancelled(),
                );
                follower.report(&gateway, &mut reported).await;
                tokio::select! {
                    _ = states.changed() => {}
                    Ok(()) = settings.changed() => {}
                    () = gateway.draining.cancelled(), if !draining => {}
                }
            }
        });
        health
    }

    async fn report(&self, gateway: &Gateway, reported: &mut Vec<(&'static str, bool)>) {
        let (broker, running) = (gateway.default_link().state(), !gateway.draining.is_cancelled());
        let (ready, working) = (
            running && (broker.connected() || gateway.has_outbox()),
            running && broker.connected(),
        );
        let statuses = vec![
            ("liveness", true),
            ("broker", broker.connected()),
            (publisher_service_server::SERVICE_NAME, working && !broker.blocked()),
            (consumer_service_server::SERVICE_NAME, working),
            (topology_service_server::SERVICE_NAME, working),
            (outbox_service_server::SERVICE_NAME, working),
            ("", ready),
        ];
        // Every report wakes the watchers, so only changes are made.
        for (name, serving) in statuses.iter().filter(|status| !reported.contains(status)) {
            let status = if *serving { ServingStatus::Serving } else { ServingStatus::NotServing };
            self.reporter.set_service_status(name, status).await;
        }
        self.ready.send_replace(ready);
        *reported = statuses;
    }

    pub fn is_ready(&self) -> bool {
        *self.ready.borrow()
    }

    pub(super) fn service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.reporter.clone()))
    }
}
