//! The host's side of `--wait`: retries a request that fails with a transient error.

use std::time::Duration;

use nodeplug_util::backoff::Backoff;
use tokio::time::{Instant, sleep};

/// The delays are short, so that a script continues soon after its driver has registered.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

/// Repeats a request for up to `wait`, as long as `should_retry` is true for its result.
pub(super) async fn retry_while<F: Future>(
    wait: Duration,
    request: impl Fn() -> F,
    should_retry: impl Fn(&F::Output) -> bool,
) -> F::Output {
    let started = Instant::now();
    let mut backoff = BACKOFF;
    loop {
        let result = request().await;
        let remaining = wait.saturating_sub(started.elapsed());
        if !should_retry(&result) || remaining.is_zero() {
            return result;
        }
        drop(result);
        sleep(backoff.next_delay().min(remaining)).await;
    }
}
