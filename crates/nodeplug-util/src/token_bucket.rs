//! A token bucket for rate limiting.

use std::time::{Duration, Instant};

/// A token bucket. The caller supplies the current time, so a pure state machine can use it.
///
/// The bucket can be overdrawn, for work whose cost is known only afterwards. No token is then
/// available until the deficit has been refilled.
#[derive(Debug, Clone, Copy)]
pub struct TokenBucket {
    interval: Duration,
    burst: u32,
    /// The time at which the bucket will be full again, or `None` if no token has been spent yet.
    full_at: Option<Instant>,
}

impl TokenBucket {
    /// Creates a full bucket of `burst` tokens, which refills at one token per `interval`.
    pub const fn new(burst: u32, interval: Duration) -> Self {
        Self {
            interval,
            burst,
            full_at: None,
        }
    }

    /// Returns the earliest time at which a token is available. That is `now` if the bucket is not
    /// empty.
    pub fn available_at(&self, now: Instant) -> Instant {
        let Some(full_at) = self.full_at else {
            return now;
        };
        let time_to_refill_other_tokens = self.interval * self.burst.saturating_sub(1);
        let until_full = full_at.saturating_duration_since(now);
        now + until_full.saturating_sub(time_to_refill_other_tokens)
    }

    /// Returns whether the bucket has refilled completely.
    pub fn is_full(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at <= now)
    }

    /// Spends `tokens`, and overdraws the bucket if fewer are available.
    pub fn spend(&mut self, tokens: u32, now: Instant) {
        let start = self.full_at.unwrap_or(now).max(now);
        self.full_at = Some(start + self.interval * tokens);
    }

    /// Spends all the remaining tokens.
    pub fn drain(&mut self, now: Instant) {
        self.full_at = self.full_at.max(Some(now + self.interval * self.burst));
    }

    /// Spends one token and returns `true`, or returns `false` if the bucket is empty.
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
    fn after_the_burst_one_token_is_available_per_interval() {
        let now = Instant::now();
        let mut budget = TokenBucket::new(2, SECOND);

        let times = [0, 0, 0, 1, 1].map(|seconds| now + seconds * SECOND);
        let allowed = times.map(|time| budget.try_spend(time));

        assert_eq!(allowed, [true, true, false, true, false]);
    }

    #[test]
    fn an_overdrawn_bucket_has_no_token_until_the_deficit_is_refilled() {
        let now = Instant::now();
        let mut budget = TokenBucket::new(2, SECOND);

        budget.spend(10, now);

        assert_eq!(budget.available_at(now), now + 9 * SECOND);
    }

    #[test]
    fn an_idle_bucket_accumulates_no_more_than_the_burst() {
        let now = Instant::now();
        let mut budget = TokenBucket::new(2, SECOND);
        budget.spend(1, now);

        let later = now + 100 * SECOND;
        assert!(budget.is_full(later));
        budget.spend(2, later);

        assert!(!budget.try_spend(later));
    }
}
