//! What every source may need.

use std::{path::PathBuf, sync::Arc};

use super::{duplicates::Duplicates, losses::Losses, registry::Registry};
use crate::{
    broker::Brokers, config::Limits, publish::WaitQueues, quota::PerIdentity, replicas::Replicas,
};

pub struct SourceContext {
    pub(super) brokers: Arc<Brokers>,
    pub(super) limits: Arc<Limits>,
    pub(super) wait_queues: Arc<WaitQueues>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) spill_folder: Arc<PathBuf>,
    pub(super) registry: Arc<Registry>,
    pub(super) losses: Losses,
    pub(super) duplicates: PerIdentity<Duplicates>,
}

impl SourceContext {
    pub fn new(
        brokers: Arc<Brokers>,
        limits: Arc<Limits>,
        wait_queues: Arc<WaitQueues>,
        replicas: Arc<Replicas>,
        spill_folder: PathBuf,
    ) -> Self {
        let (registry, losses, duplicates) = Default::default();
        Self {
            brokers,
            limits,
            wait_queues,
            replicas,
            spill_folder: spill_folder.into(),
            registry,
            losses,
            duplicates,
        }
    }
}
