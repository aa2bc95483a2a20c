//! An amount that identities share, such as bytes or connections, and each one's part of it.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::InUse;
use crate::model::{Failure, Result};

/// An identity has to leave a quarter of what it holds free in the pool. So however many greedy
/// ones there are, one that holds little still finds room.
const HEADROOM_DIVISOR: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub amount: usize,
    /// The unit and the setting, such as "bytes (limits.buffer_bytes)".
    pub of: &'static str,
}

/// The replica's whole amount.
pub struct Pool {
    whole: Arc<Account>,
    share: Limit,
    shares: InUse<Arc<str>, Share>,
}

/// One identity's part of a pool. Clones are the same part.
#[derive(Clone)]
pub struct Budget(Arc<Share>);

/// Gives its amount back when it is dropped.
pub struct Permit {
    share: Arc<Share>,
    amount: usize,
}

struct Share {
    own: Account,
    whole: Arc<Account>,
    /// Held by the first of those who wait, so that they are served in order.
    line: tokio::sync::Mutex<()>,
    last_served: Mutex<Instant>,
}

struct Account {
    limit: Limit,
    used: AtomicUsize,
    freed: Notify,
}

impl Limit {
    pub const NONE: Self = Self { amount: usize::MAX / 2, of: "in all" };

    pub fn new(amount: usize, of: &'static str) -> Self {
        Self { amount, of }
    }
}

impl Account {
    fn new(limit: Limit) -> Self {
        Self { limit, used: AtomicUsize::new(0), freed: Notify::new() }
    }

    /// Returns what was in use before.
    fn add(&self, amount: usize, headroom: usize, may_go_alone: bool) -> Result<usize, &Self> {
        let fits =
            |used| used + amount + headroom <= self.limit.amount || (may_go_alone && used == 0);
        self.used
            .try_update(Relaxed, Relaxed, |used| fits(used).then_some(used + amount))
            .map_err(|_| self)
    }

    fn subtract(&self, amount: usize) {
        self.used.fetch_sub(amount, Relaxed);
        self.freed.notify_waiters();
    }

    fn refusal(&self) -> Failure {
        Failure::limit(format!("the limit is {} {}", self.limit.amount, self.limit.of))
    }
}

impl Pool {
    pub fn new(whole: Limit, share: Limit) -> Self {
        Self { whole: Account::new(whole).into(), share, shares: InUse::default() }
    }

    /// The same budget for as long as any of its permits lives.
    pub fn budget_of(&self, owner: &Arc<str>) -> Budget {
        Budget(self.shares.get_or_make(owner.clone(), || self.new_share()))
    }

    /// A budget that belongs to no identity.
    pub fn new_budget(&self) -> Budget {
        Budget(self.new_share().into())
    }

    fn new_share(&self) -> Share {
        Share {
            own: Account::new(self.share),
            whole: self.whole.clone(),
            line: Default::default(),
            last_served: Instant::now().into(),
        }
    }

    pub fn used(&self) -> usize {
        self.whole.used.load(Relaxed)
    }

    pub async fn emptied(&self) {
        loop {
            let freed = self.whole.freed.notified();
            if self.used() == 0 {
                return;
            }
            freed.await;
        }
    }
}

impl Budget {
    /// A budget with no pool behind it.
    pub fn alone(limit: Limit) -> Self {
        Pool::new(Limit::NONE, limit).new_budget()
    }

    /// For what may be held for long. One message larger than a share counts as a whole share, so
    /// that it goes alone and still leaves the rest of the pool to others.
    pub fn within_share(&self, amount: usize) -> usize {
        amount.min(self.0.own.limit.amount)
    }

    /// Refuses at once what does not fit.
    pub fn try_take(&self, amount: usize) -> Result<Permit> {
        self.attempt(amount, false).map_err(Account::refusal)
    }

    /// [`Self::take`] without the wait.
    pub fn take_now(&self, amount: usize) -> Result<Permit> {
        let _turn = self.0.line.try_lock().map_err(|_| self.refusal(amount))?;
        self.attempt(amount, true).map_err(Account::refusal)
    }

    /// Waits for room. An amount above the limit is given once nothing else is held.
    pub async fn take(&self, amount: usize) -> Permit {
        let _turn = self.0.line.lock().await;
        loop {
            let (own, whole) =
                (pin!(self.0.own.freed.notified()), pin!(self.0.whole.freed.notified()));
            match self.attempt(amount, true) {
                Ok(permit) => {
                    *self.0.last_served.lock() = Instant::now();
                    return permit;
                }
                Err(full) if std::ptr::eq(full, &self.0.own) => own.await,
                Err(_) => whole.await,
            }
        }
    }

    /// Counts what already exists, whether or not it fits.
    pub fn force(&self, amount: usize) -> Permit {
        self.0.own.used.fetch_add(amount, Relaxed);
        self.0.whole.used.fetch_add(amount, Relaxed);
        Permit { share: self.0.clone(), amount }
    }

    /// When a wait last ended. While that goes on happening, waiting is worth it.
    pub fn last_served(&self) -> Instant {
        *self.0.last_served.lock()
    }

    /// Names the limit that stands in the way of that amount.
    pub fn refusal(&self, amount: usize) -> Failure {
        let Share { own, whole, .. } = &*self.0;
        let held = own.used.load(Relaxed);
        let pool_is_full =
            whole.used.load(Relaxed) + amount + held / HEADROOM_DIVISOR > whole.limit.amount;
        if pool_is_full && held + amount <= own.limit.amount {
            whole.refusal()
        } else {
            own.refusal()
        }
    }

    fn attempt(&self, amount: usize, may_go_alone: bool) -> Result<Permit, &Account> {
        let Share { own, whole, .. } = &*self.0;
        let held = own.add(amount, 0, may_go_alone)?;
        whole
            .add(amount, held / HEADROOM_DIVISOR, may_go_alone)
            .inspect_err(|_| own.subtract(amount))?;
        Ok(Permit { share: self.0.clone(), amount })
    }
}

impl Permit {
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Moves up to `amount` of it to a permit of its own.
    pub fn split(&mut self, amount: usize) -> Self {
        let amount = amount.min(self.amount);
        self.amount -= amount;
        Self { share: self.share.clone(), amount }
    }

    /// Adds what it lacks, whether or not that fits.
    pub fn grow_to(&mut self, amount: usize) {
        self.merge(Budget(self.share.clone()).force(amount.saturating_sub(self.amount)));
    }

    /// `other` must come from the same budget.
    pub fn merge(&mut self, mut other: Self) {
        self.amount += std::mem::take(&mut other.amount);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.amount > 0 {
            self.share.own.subtract(self.amount);
            self.share.whole.subtract(self.amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn pool() -> Pool {
        Pool::new(Limit::new(1000, "in all"), Limit::new(600, "each"))
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn no_limit_is_passed_and_everything_comes_back(
            steps in prop::collection::vec((0..4usize, 0..300usize, any::<bool>()), 0..80),
        ) {
            let (pool, mut held) = (pool(), [const { Vec::<Permit>::new() }; 4]);
            for (who, amount, takes) in steps {
                match takes {
                    true => held[who].extend(pool.budget_of(&who.to_string().into()).try_take(amount)),
                    false => drop(held[who].pop()),
                }
                let sums = held.each_ref().map(|permits| permits.iter().map(Permit::amount).sum::<usize>());
                prop_assert!(sums.iter().all(|sum| *sum <= 600) && pool.used() <= 1000);
                prop_assert_eq!(sums.iter().sum::<usize>(), pool.used());
            }
        }
    }

    #[test]
    fn greedy_identities_leave_room_for_a_modest_one() {
        let pool = pool();
        let budgets: Vec<_> = (0..5).map(|_| pool.new_budget()).collect();
        let turns = budgets.iter().cycle().take(5000);
        let _held: Vec<_> = turns.filter_map(|budget| budget.try_take(1).ok()).collect();
        pool.new_budget().try_take(40).unwrap();
    }

    #[tokio::test]
    async fn an_oversized_amount_goes_alone_and_is_not_overtaken() {
        let budget = pool().new_budget();
        let small = budget.try_take(1).unwrap();
        let mut large = pin!(budget.take(5000));
        assert!((&mut large).now_or_never().is_none());
        assert!(budget.take_now(1).is_err());
        drop(small);
        assert_eq!(large.await.amount(), 5000);
    }
}
