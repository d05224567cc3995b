//! What `--wait` does on the host's side.

use std::time::Duration;

use nodeplug_wire::backoff::Backoff;
use tokio::time::{Instant, sleep};

/// A script is to go on soon after its driver has come.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

/// Repeats a request for as long as `wait`, while its result is one that can pass.
pub(super) async fn repeat_while<F: Future>(
    wait: Duration,
    request: impl Fn() -> F,
    can_pass: impl Fn(&F::Output) -> bool,
) -> F::Output {
    let started = Instant::now();
    let mut backoff = BACKOFF;
    loop {
        let result = request().await;
        let remaining = wait.saturating_sub(started.elapsed());
        if !can_pass(&result) || remaining.is_zero() {
            return result;
        }
        drop(result);
        sleep(backoff.next_delay().min(remaining)).await;
    }
}
