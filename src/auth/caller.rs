//! An identity together with the rules that are in force for it.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Grants, Identity, Rules};
use crate::{
    model::{Failure, Result},
    pb::Reason,
};

pub type LiveRules = watch::Receiver<Arc<Rules>>;

pub struct Caller {
    pub identity: Identity,
    /// Cancelled when the certificate of its connection expires.
    pub expired: CancellationToken,
    /// Chosen once for each reload, so that a call's cost does not grow with the number of rules.
    chosen: Mutex<(LiveRules, Arc<Grants>)>,
}

impl Caller {
    pub fn new(identity: Identity, mut rules: LiveRules) -> Self {
        let grants = Arc::new(rules.borrow_and_update().grants(&identity));
        Self { identity, expired: CancellationToken::new(), chosen: Mutex::new((rules, grants)) }
    }

    /// Fails if no rule matches the identity at all.
    pub fn grants(&self) -> Result<Arc<Grants>> {
        if self.expired.is_cancelled() {
            // This reason makes clients call again, on a connection with their renewed certificate.
            let cause = "the certificate of this connection has expired; call again";
            return Err(Failure::new(Reason::ShuttingDown, cause));
        }
        let (rules, grants) = &mut *self.chosen.lock();
        if rules.has_changed().unwrap_or(false) {
            *grants = Arc::new(rules.borrow_and_update().grants(&self.identity));
        }
        grants.any().map(|()| grants.clone())
    }

    /// Resolves once `check` no longer passes under the rules in force, or the certificate expires.
    pub async fn until_denied(&self, check: impl Fn(&Grants) -> Result<()>) -> Failure {
        let mut rules = self.chosen.lock().0.clone();
        loop {
            if let Err(failure) = self.grants().and_then(|grants| check(&grants)) {
                return failure;
            }
            tokio::select! {
                Ok(()) = rules.changed() => {}
                () = self.expired.cancelled() => {}
            }
        }
    }

    pub fn owner(&self) -> &Arc<str> {
        self.identity.owner()
    }
}
