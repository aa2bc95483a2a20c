//! Keeps a mover running on each virtual host that has delay queues.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{Instant, sleep_until},
};

use super::mover::{Mover, OWNER};
use crate::{
    broker::{Brokers, Vhost, VhostKey},
    config::LiveSettings,
    model::Failure,
    publish::{WaitQueues, wait_queues::OVERDUE},
    quota::Quotas,
    shutdown::Shutdown,
};

const FIRST_LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// The broker logs each look that finds no queue, so they thin out to this.
const LONGEST_LOOK_INTERVAL: Duration = Duration::from_secs(60);

pub struct Movers {
    pub settings: LiveSettings,
    pub brokers: Arc<Brokers>,
    pub wait_queues: Arc<WaitQueues>,
    pub quotas: Arc<Quotas>,
    pub shutdown: Shutdown,
}

impl Movers {
    /// Serves the virtual hosts on which this replica delays something, and looks on the others for
    /// messages that an earlier run, or another replica, left waiting.
    pub async fn run(self, mut in_use: mpsc::UnboundedReceiver<Arc<Vhost>>) {
        let mut running = HashMap::<VhostKey, JoinHandle<()>>::new();
        let (mut interval, mut next_look) = (FIRST_LOOK_INTERVAL, Instant::now());
        loop {
            running.retain(|_, mover| !mover.is_finished());
            let look = async {
                sleep_until(next_look).await;
                self.look(&running).await
            };
            let found = tokio::select! {
                Some(vhost) = in_use.recv() => vec![vhost],
                (found, is_sure) = look => {
                    interval = if is_sure { interval } else { FIRST_LOOK_INTERVAL };
                    next_look = Instant::now() + interval;
                    interval = (interval * 2).min(LONGEST_LOOK_INTERVAL);
                    found
                }
            };
            running.retain(|_, mover| !mover.is_finished());
            for vhost in found {
                running.entry(vhost.key().clone()).or_insert_with(|| {
                    let memory = self.quotas.in_flight.new_budget();
                    let mover = Mover::new(
                        vhost,
                        self.wait_queues.clone(),
                        memory,
                        self.shutdown.stopping.clone(),
                    );
                    self.shutdown.unfinished.spawn(mover.run())
                });
            }
        }
    }

    /// Those that have the queues, and whether the broker was there to say.
    async fn look(&self, running: &HashMap<VhostKey, JoinHandle<()>>) -> (Vec<Arc<Vhost>>, bool) {
        let settings = self.settings.borrow().clone();
        let profiles = settings.profiles.values().filter(|profile| profile.settings.delays);
        let vhosts = profiles
            .flat_map(|profile| profile.vhosts().map(|vhost| self.brokers.vhost(profile, vhost)));
        let vhosts: Vec<_> = vhosts.filter(|vhost| !running.contains_key(vhost.key())).collect();
        let looks =
            vhosts.iter().map(async |vhost| vhost.declarer(&OWNER.into()).get_queue(OVERDUE).await);
        let looks = join_all(looks.collect::<Vec<_>>()).await;

        let is_outage = looks.iter().any(|look| look.as_ref().is_err_and(Failure::is_transient))
            && !self.brokers.default_vhost().connector.state().connected();
        let found =
            vhosts.into_iter().zip(looks).filter_map(|(vhost, look)| look.ok().map(|_| vhost));
        (found.collect(), !is_outage)
    }
}
