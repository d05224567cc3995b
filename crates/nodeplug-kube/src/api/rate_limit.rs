//! A rate limiter for requests. Any number of concurrent callers queue for one token bucket, the
//! [`TokenBucket`].

use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::clock;
use nodeplug_util::token_bucket::TokenBucket;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::error::Error;
use super::throttle::Throttle;

/// The size of a burst, in seconds' worth of requests.
const BURST_SECONDS: u32 = 2;

/// A first-in, first-out rate limiter. Clones share the queue and the budget.
#[derive(Debug, Clone)]
pub(super) struct RateLimit {
    /// The caller at the head of the queue holds this lock while it waits.
    budget: Arc<Mutex<TokenBucket>>,
}

impl RateLimit {
    pub(super) fn per_second(requests: u32) -> Self {
        let requests = requests.max(1);
        let burst = requests.saturating_mul(BURST_SECONDS);
        let budget = TokenBucket::new(burst, Duration::from_secs(1) / requests);
        Self {
            budget: Arc::new(Mutex::new(budget)),
        }
    }

    /// Waits until one request may be sent. Dropping the future removes the caller from the queue,
    /// and spends none of the budget.
    ///
    /// Returns an error if the API server has asked for a pause that ends after `deadline`.
    pub(super) async fn acquire(
        &self,
        throttle: &Throttle,
        deadline: Instant,
    ) -> Result<(), Error> {
        let mut budget = self.budget.lock().await;
        loop {
            sleep_until_available(&budget).await;
            let Some(pause) = throttle.remaining() else {
                break;
            };
            if Instant::now() + pause > deadline {
                return Err(Error::throttled(pause));
            }
            sleep(pause).await;
            // A burst right after the pause would overload the API server again.
            budget.drain(clock::now());
        }
        budget.spend(1, clock::now());
        Ok(())
    }

    /// Returns whether no request is waiting and the budget is full.
    pub(super) fn is_idle(&self) -> bool {
        let budget = self.budget.try_lock();
        budget.is_ok_and(|budget| budget.is_full(clock::now()))
    }
}

async fn sleep_until_available(budget: &TokenBucket) {
    let now = clock::now();
    let available_at = budget.available_at(now);
    // A Tokio timer takes a millisecond even if its deadline is in the past.
    if available_at > now {
        sleep_until(available_at.into()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Returns how long it takes to acquire permission for `count` more requests.
    async fn time_to_acquire(count: usize, limit: &RateLimit, throttle: &Throttle) -> Duration {
        let started = Instant::now();
        for _ in 0..count {
            let deadline = started + 60 * SECOND;
            limit.acquire(throttle, deadline).await.unwrap();
        }
        started.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn requests_are_limited_to_the_rate_after_the_burst() {
        let (limit, throttle) = (RateLimit::per_second(10), Throttle::default());

        assert_eq!(time_to_acquire(20, &limit, &throttle).await, Duration::ZERO);
        assert_eq!(time_to_acquire(30, &limit, &throttle).await, 3 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_429_there_is_a_pause_and_then_no_burst() {
        let (limit, throttle) = (RateLimit::per_second(10), Throttle::default());
        throttle.pause_for(Some(5 * SECOND));

        assert_eq!(time_to_acquire(10, &limit, &throttle).await, 6 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_beyond_the_deadline_fails_immediately() {
        let (limit, throttle) = (RateLimit::per_second(10), Throttle::default());
        throttle.pause_for(Some(5 * SECOND));

        let result = limit.acquire(&throttle, Instant::now() + SECOND).await;

        assert_eq!(result, Err(Error::throttled(5 * SECOND)));
    }
}
