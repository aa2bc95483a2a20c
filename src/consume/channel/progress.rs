//! What a source carries from one of its channels to the next.

use std::{sync::Arc, time::Duration};

use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    consume::{duplicates::Deduplicator, spill::Holder, stream::SourceHandle},
    pb::FieldValue,
};

pub struct Progress {
    pub handle: Arc<SourceHandle>,
    pub holder: Holder,
    pub deduplicator: Option<Deduplicator>,
    /// Unknown until the broker has said, or an offset or a delivery gives cause to ask.
    pub is_stream: Option<bool>,
    /// Where a stream queue goes on from.
    pub offset: Option<FieldValue>,
    pub consumer_timeout: Duration,
    /// Its client went silent, so it consumes last in line and one at a time, until the client speaks.
    pub is_demoted: bool,
    /// Held while it may still deliver.
    pub delivering: Option<TaskTrackerToken>,
}

impl Progress {
    pub fn fall_quiet(&mut self) {
        self.delivering = None;
        self.handle.quiet.cancel();
    }
}
