//! How often a job is tried, how long it waits between attempts, and where it ends.

use std::time::Duration;

use crate::{
    model::{Result, time},
    pb,
};

pub struct RetryPolicy {
    pub max_attempts: u32,
    initial_delay: Duration,
    max_delay: Duration,
    /// Unset is the queue's own.
    pub dead_letter_queue: Option<String>,
}

impl RetryPolicy {
    pub fn new(policy: pb::RetryPolicy) -> Result<Self> {
        let delay = |field, value| time::optional_duration(field, value, time::MAX_DELAY);
        let initial_delay =
            delay("retry.initial_delay", policy.initial_delay)?.unwrap_or(Duration::from_secs(1));
        Ok(Self {
            max_attempts: if policy.max_attempts == 0 { 5 } else { policy.max_attempts },
            initial_delay,
            max_delay: delay("retry.max_delay", policy.max_delay)?
                .unwrap_or(initial_delay.max(Duration::from_mins(10))),
            dead_letter_queue: Some(policy.dead_letter_queue).filter(|name| !name.is_empty()),
        })
    }

    pub fn delay_after(&self, attempt: u32) -> Duration {
        self.initial_delay.saturating_mul(2u32.saturating_pow(attempt - 1)).min(self.max_delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_limit() {
        let policy = RetryPolicy::new(pb::RetryPolicy::default()).unwrap();
        assert_eq!(
            [1, 2, 3, 10, 11, u32::MAX].map(|attempt| policy.delay_after(attempt).as_secs()),
            [1, 2, 4, 512, 600, 600]
        );
    }
}
