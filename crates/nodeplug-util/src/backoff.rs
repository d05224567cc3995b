//! Exponential backoff between retries.

use std::time::Duration;

/// The largest fraction of a delay that [`jitter`] subtracts.
const MAX_JITTER: f64 = 0.2;

/// An exponential backoff: the delay grows with each failure, up to a maximum.
///
/// This type uses neither a clock nor a random number generator, so a pure state machine can use
/// it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    factor: u32,
    failures: u32,
}

impl Backoff {
    /// Creates a backoff that starts at `first`, doubles after each failure, and never exceeds
    /// `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            factor: 2,
            failures: 0,
        }
    }

    /// Sets the factor by which the delay is multiplied after each failure.
    pub const fn factor(mut self, factor: u32) -> Self {
        self.factor = factor;
        self
    }

    /// Returns the delay to use after `failures` earlier failures. This is for callers that count
    /// the failures themselves.
    pub fn delay_after_failures(&self, failures: u32) -> Duration {
        let growth = self.factor.saturating_pow(failures);
        self.first.saturating_mul(growth).min(self.longest)
    }

    /// Records a failure, and returns the delay before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay_after_failures(self.failures);
        self.failures = self.failures.saturating_add(1);
        delay
    }

    /// Resets the backoff to its first delay. Call this after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

/// Shortens a delay by a random amount of up to 20%, so that operations that failed at the same
/// time do not all retry at the same time.
pub fn jitter(delay: Duration, rng: &mut fastrand::Rng) -> Duration {
    delay.saturating_sub(delay.mul_f64(MAX_JITTER * rng.f64()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn delays_double_up_to_the_limit() {
        let mut backoff = Backoff::new(SECOND, 30 * SECOND);
        let seconds: Vec<_> = (0..100).map(|_| backoff.next_delay().as_secs()).collect();
        assert_eq!(seconds[..5], [1, 2, 4, 8, 16]);
        assert_eq!(seconds[5..], [30; 95]);
    }

    #[test]
    fn a_reset_starts_from_the_first_delay() {
        let mut backoff = Backoff::new(SECOND, 30 * SECOND);
        backoff.next_delay();
        backoff.reset();
        assert_eq!(backoff.next_delay(), SECOND);
    }

    #[test]
    fn jitter_shortens_a_delay_by_up_to_20_percent() {
        let mut rng = fastrand::Rng::with_seed(1);
        let delays: Vec<_> = (0..100).map(|_| jitter(10 * SECOND, &mut rng)).collect();
        for delay in &delays {
            assert!((8 * SECOND..=10 * SECOND).contains(delay), "{delay:?}");
        }
        assert_ne!(delays[98], delays[99]);
    }
}
