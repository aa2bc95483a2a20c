//! A steady rate, with bursts of up to one second's worth.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct Rate {
    pub per_second: u32,
    /// When everything taken so far would have been sent at exactly the rate.
    caught_up_at: Mutex<Instant>,
}

impl Rate {
    pub(super) fn new(per_second: u32) -> Self {
        Self { per_second, caught_up_at: Instant::now().into() }
    }

    /// Takes one, or says when one will be free.
    pub fn take(&self) -> Result<(), Instant> {
        let (now, burst) = (Instant::now(), Duration::from_secs(1));
        let mut caught_up_at = self.caught_up_at.lock();
        let next = now.max(*caught_up_at) + burst / self.per_second;
        if next > now + burst {
            return Err(next - burst);
        }
        *caught_up_at = next;
        Ok(())
    }
}
