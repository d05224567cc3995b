//! Retries a request that fails with a transient error, for `--wait` and for container engines.

use std::time::Duration;

use nodeplug::volume::Error;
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

/// Retries a volume request after transient failures, for at most `wait`.
pub(super) async fn retry_transient<T, F>(
    wait: Duration,
    request: impl Fn() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    retry_while(wait, request, |result| {
        result.as_ref().is_err_and(Error::should_retry)
    })
    .await
}
