//! Builds each service, hands it what it uses, and starts the work that runs without a call.

use std::sync::Arc;

use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::reload::Reloadable;
use crate::{
    api::{ParkedService, Services},
    broker::{Brokers, Vhost},
    config::{Limits, LiveSettings},
    consume::{Control, Pulls, Settler, SourceContext, Streams},
    delay::{Movers, ParkedDelayed},
    outbox::Outbox,
    publish::{Backlogs, ParkedStored, PublishPath, PublishService, Targets, WaitQueues},
    quota::Quotas,
    replicas::Replicas,
    shutdown::Shutdown,
    topology::{ListingService, TopologyService},
};

/// The parts that the listener and the shutdown need.
pub struct Parts {
    pub services: Services,
    pub limits: Arc<Limits>,
    pub brokers: Arc<Brokers>,
    pub outbox: Option<Arc<Outbox>>,
    pub quotas: Arc<Quotas>,
    pub replicas: Arc<Replicas>,
    pub shutdown: Shutdown,
    backlogs: Arc<Backlogs>,
}

impl Parts {
    /// Opening the outbox can take a while.
    pub async fn start(settings: LiveSettings, reloadable: &Reloadable) -> Result<Self, String> {
        let schema = &settings.borrow().clone().schema;
        let (limits, shutdown) = (Arc::new(schema.limits.clone()), Shutdown::default());
        let (quotas, brokers) =
            (Arc::new(Quotas::new(&limits)), Arc::new(Brokers::new(settings.clone())));
        let (new_backlogs, stored_backlogs) = mpsc::unbounded_channel();
        let outbox = match schema.server.data_dir.clone() {
            Some(folder) => Some(Arc::new(Outbox::open(folder, &limits, new_backlogs).await?)),
            None => None,
        };

        let (delays_in_use, vhosts_with_delays) = mpsc::unbounded_channel();
        let wait_queues = Arc::new(WaitQueues::new(delays_in_use));
        let catalog = reloadable.publishers.subscribe();
        let targets = Arc::new(Targets {
            brokers: brokers.clone(),
            catalog,
            wait_queues: wait_queues.clone(),
        });
        let backlogs = Arc::new(Backlogs::new(targets.clone(), quotas.clone(), shutdown.clone()));
        let publish = PublishService::new(PublishPath {
            settings: settings.clone(),
            limits: limits.clone(),
            targets,
            backlogs: backlogs.clone(),
            outbox: outbox.clone(),
            shutdown: shutdown.clone(),
        });

        let replicas =
            Arc::new(Replicas::new(brokers.clone(), reloadable.rules.subscribe(), quotas.clone()));
        let spill_folder = schema.server.data_dir.clone().unwrap_or_else(std::env::temp_dir);
        let sources = SourceContext::new(
            brokers.clone(),
            limits.clone(),
            wait_queues.clone(),
            replicas.clone(),
            spill_folder,
        );
        let settler = Arc::new(Settler::new(&sources));
        let (subscriptions, notice_interval) =
            (reloadable.subscriptions.subscribe(), schema.server.idle_notice_interval);
        let streams = Arc::new(Streams::new(
            sources.into(),
            shutdown.clone(),
            subscriptions,
            notice_interval,
        ));
        let control = Arc::new(Control { streams, settler });

        let services = Services {
            publish: publish.into(),
            pulls: Pulls::new(control.clone()).into(),
            control,
            topology: TopologyService { brokers: brokers.clone(), limits: limits.fields() }.into(),
            listing: ListingService { brokers: brokers.clone() }.into(),
            parked: Arc::new(ParkedService {
                stored: ParkedStored { outbox: outbox.clone(), brokers: brokers.clone() },
                delayed: ParkedDelayed::new(brokers.clone(), wait_queues.clone()),
            }),
        };

        if let Some(outbox) = &outbox {
            tokio::spawn(backlogs.clone().send_stored(outbox.clone(), stored_backlogs));
        }
        let movers = Movers {
            settings,
            brokers: brokers.clone(),
            wait_queues,
            quotas: quotas.clone(),
            shutdown: shutdown.clone(),
        };
        tokio::spawn(movers.run(vhosts_with_delays));
        let parts =
            Self { services, limits, brokers, outbox, quotas, replicas, shutdown, backlogs };
        parts.start_broker_tasks();
        Ok(parts)
    }

    /// Tidies connections, keeps one to the default broker, and answers other replicas there.
    fn start_broker_tasks(&self) {
        let (brokers, replicas) = (self.brokers.clone(), self.replicas.clone());
        let (control, tasks) = (self.services.control.clone(), self.shutdown.unfinished.clone());
        let answer = move |call, request| {
            let control = control.clone();
            async move { control.answer(&call, request, true).await }
        };
        tokio::spawn(async move {
            let (replicas, tasks) = (&replicas, &tasks);
            let on_default = |vhost: Arc<Vhost>| {
                let answer = answer.clone();
                async move {
                    tokio::join!(
                        vhost.publishers.pool.keep_connected(),
                        replicas.serve(vhost.clone(), tasks, answer)
                    )
                }
            };
            tokio::join!(brokers.tidy(), brokers.follow_default(on_default))
        });
    }

    /// Stops deliveries, and waits until those already sent are settled.
    pub async fn drain(&self, deadline: Instant) {
        let streams = &self.services.control.streams.running;
        self.shutdown.draining.cancel();
        streams.close();
        let _ = timeout_at(deadline, streams.wait()).await;
    }

    /// Ends the streams, and waits for calls, confirms and buffered messages.
    pub async fn flush(&self, deadline: Instant) {
        self.shutdown.stopping.cancel();
        self.shutdown.unfinished.close();
        let flushed = async {
            self.services.control.streams.running.wait().await;
            self.shutdown.unfinished.wait().await;
            self.quotas.in_flight.emptied().await;
            self.quotas.buffer.emptied().await;
        };
        let _ = timeout_at(deadline, flushed).await;
        self.backlogs.report_unsent();
    }

    pub async fn close(&self) {
        self.brokers.close().await;
        if let Some(outbox) = &self.outbox {
            outbox.close().await;
        }
    }
}
