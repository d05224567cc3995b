//! Delays between retries.

use std::time::Duration;

/// The largest share of a delay that [`jitter`] takes off.
const MAX_JITTER: f64 = 0.2;

/// Delays that grow with each failure, up to a limit.
///
/// It reads no clock and has no randomness of its own, so a state machine can use it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    factor: u32,
    failures: u32,
}

impl Backoff {
    /// Delays that start at `first`, double, and never exceed `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            factor: 2,
            failures: 0,
        }
    }

    /// Makes each delay this many times as long as the last.
    pub const fn factor(mut self, factor: u32) -> Self {
        self.factor = factor;
        self
    }

    /// The delay that follows this many earlier failures, for a caller that keeps its own count.
    pub fn after_failures(&self, failures: u32) -> Duration {
        let growth = self.factor.saturating_pow(failures);
        self.first.saturating_mul(growth).min(self.longest)
    }

    /// Counts a failure, and gives the delay before the next try.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.after_failures(self.failures);
        self.failures = self.failures.saturating_add(1);
        delay
    }

    /// Starts again from the first delay, after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

/// Takes up to 20 % off a delay, so that those who failed together do not retry together.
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
    fn jitter_takes_off_a_varying_fifth_at_most() {
        let mut rng = fastrand::Rng::with_seed(1);
        let delays: Vec<_> = (0..100).map(|_| jitter(10 * SECOND, &mut rng)).collect();
        for delay in &delays {
            assert!((8 * SECOND..=10 * SECOND).contains(delay), "{delay:?}");
        }
        assert_ne!(delays[98], delays[99]);
    }
}
