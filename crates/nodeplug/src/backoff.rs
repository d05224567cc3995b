use std::time::Duration;

/// Delays that double, with jitter so that plugins which failed together do not retry together.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    pub(crate) fn next(
        &mut self,
        first: Duration,
        longest: Duration,
        rng: &mut fastrand::Rng,
    ) -> Duration {
        let delay = first
            .saturating_mul(2_u32.saturating_pow(self.failures))
            .min(longest);
        self.failures = self.failures.saturating_add(1);
        delay.mul_f64(1.0 - 0.2 * rng.f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit() {
        let (mut backoff, mut rng) = (Backoff::default(), fastrand::Rng::with_seed(1));
        let delays: Vec<_> = (0..100)
            .map(|_| backoff.next(Duration::from_secs(1), Duration::from_secs(30), &mut rng))
            .collect();
        for (failures, delay) in delays.iter().enumerate() {
            let full = 2_f64.powi(failures as i32).min(30.0);
            assert!(
                (0.8 * full..=full).contains(&delay.as_secs_f64()),
                "{failures}: {delay:?}"
            );
        }
        assert_ne!(delays[98], delays[99]);
    }
}
