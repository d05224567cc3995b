//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// A token bucket. It reads no clock, so a state machine can use it.
///
/// It may be overdrawn, for work whose cost shows only afterwards. The debt is then paid off first.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    interval: Duration,
    burst: u32,
    /// When the bucket is full again. `None` until something has been spent.
    full_at: Option<Instant>,
}

impl Budget {
    /// A full bucket of `burst` tokens, which gains one in each `interval`.
    pub const fn new(burst: u32, interval: Duration) -> Self {
        Self {
            interval,
            burst,
            full_at: None,
        }
    }

    /// When the bucket next holds a token, which is `now` if it holds one.
    pub fn available_at(&self, now: Instant) -> Instant {
        let Some(full_at) = self.full_at else {
            return now;
        };
        let refill_of_the_rest = self.interval * self.burst.saturating_sub(1);
        let until_full = full_at.saturating_duration_since(now);
        now + until_full.saturating_sub(refill_of_the_rest)
    }

    /// Whether it is as if nothing had been spent.
    pub fn is_full(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at <= now)
    }

    /// Takes tokens, whether or not they are there.
    pub fn spend(&mut self, tokens: u32, now: Instant) {
        let start = self.full_at.unwrap_or(now).max(now);
        self.full_at = Some(start + self.interval * tokens);
    }

    /// Takes all tokens that are left.
    pub fn drain(&mut self, now: Instant) {
        self.full_at = self.full_at.max(Some(now + self.interval * self.burst));
    }

    /// Takes one token if there is one, and says whether there was.
    pub fn try_spend(&mut self, now: Instant) -> bool {
        if self.available_at(now) > now {
            return false;
        }
        self.spend(1, now);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn after_the_burst_there_is_one_token_in_each_interval() {
        let now = Instant::now();
        let mut budget = Budget::new(2, SECOND);

        let times = [0, 0, 0, 1, 1].map(|seconds| now + seconds * SECOND);
        let allowed = times.map(|time| budget.try_spend(time));

        assert_eq!(allowed, [true, true, false, true, false]);
    }

    #[test]
    fn a_debt_is_paid_off_first() {
        let now = Instant::now();
        let mut budget = Budget::new(2, SECOND);

        budget.spend(10, now);

        assert_eq!(budget.available_at(now), now + 9 * SECOND);
    }

    #[test]
    fn a_long_rest_saves_no_more_than_the_burst() {
        let now = Instant::now();
        let mut budget = Budget::new(2, SECOND);
        budget.spend(1, now);

        let later = now + 100 * SECOND;
        assert!(budget.is_full(later));
        budget.spend(2, later);

        assert!(!budget.try_spend(later));
    }
}
