//! An identity together with the rules that are in force for it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Grants, Identity, Rules};
use crate::model::Result;

pub type LiveRules = watch::Receiver<Arc<Rules>>;

pub struct Caller {
    pub identity: Identity,
    /// Chosen once for each reload, so that a call's cost does not grow with the number of rules.
    chosen: Mutex<(LiveRules, Arc<Grants>)>,
}

impl Caller {
    pub fn new(identity: Identity, mut rules: LiveRules) -> Self {
        let grants = Arc::new(rules.borrow_and_update().grants(&identity));
        Self { identity, chosen: Mutex::new((rules, grants)) }
    }

    /// Fails if no rule matches the identity at all.
    pub fn grants(&self) -> Result<Arc<Grants>> {
        let (rules, grants) = &mut *self.chosen.lock();
        if rules.has_changed().unwrap_or(false) {
            *grants = Arc::new(rules.borrow_and_update().grants(&self.identity));
        }
        grants.any().map(|()| grants.clone())
    }

    /// Resolves once `check` no longer passes under the rules in force.
    pub async fn until_denied(
        &self,
        check: impl Fn(&Grants) -> Result<()>,
    ) -> crate::model::Failure {
        let mut rules = self.chosen.lock().0.clone();
        loop {
            if let Err(failure) = self.grants().and_then(|grants| check(&grants)) {
                return failure;
            }
            if rules.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    pub fn owner(&self) -> &Arc<str> {
        self.identity.owner()
    }
}
