//! The deadline for a handler's call to a plugin during registration.
//!
//! The deadline starts short, so that a hang is reported quickly. It grows with each failure, so
//! that a slow plugin eventually succeeds.

use std::time::Duration;

use nodeplug_util::backoff::Backoff;

const INITIAL_DEADLINE: Duration = Duration::from_secs(5);
const GROWTH_FACTOR: u32 = 3;
/// The deadline that the kubelet uses for every attempt.
const MAX_DEADLINE: Duration = Duration::from_secs(120);

/// Returns the deadline for a plugin that has failed this many times.
pub(super) fn after_failures(failures: u32) -> Duration {
    Backoff::new(INITIAL_DEADLINE, MAX_DEADLINE)
        .factor(GROWTH_FACTOR)
        .delay_after_failures(failures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_grows_from_five_seconds_to_two_minutes() {
        let seconds = [0, 1, 2, 3, u32::MAX].map(|failures| after_failures(failures).as_secs());
        assert_eq!(seconds, [5, 15, 45, 120, 120]);
    }
}
