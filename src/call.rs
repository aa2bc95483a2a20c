//! Who is calling, within which budgets, and until when.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{auth::Caller, quota::Quota, telemetry::TraceContext};

#[derive(Clone)]
pub struct Call {
    pub caller: Arc<Caller>,
    pub quota: Arc<Quota>,
    /// A little before the caller's own deadline, so that it learns the reason.
    pub answer_by: Option<Instant>,
    pub trace: Option<TraceContext>,
}

impl Call {
    pub fn owner(&self) -> &Arc<str> {
        self.caller.owner()
    }

    /// The end of a wait of `longest`, or of the call if that comes first.
    pub fn deadline(&self, longest: Duration) -> Instant {
        let limit = Instant::now() + longest;
        self.answer_by.map_or(limit, |answer_by| answer_by.min(limit))
    }
}
