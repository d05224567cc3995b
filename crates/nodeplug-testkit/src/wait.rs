//! Waiting for a condition under a deadline.

use std::time::{Duration, Instant};

/// This deadline only exists to end a hung test. It is long because tests share slow machines.
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

/// Blocks until `condition` is true. On timeout, panics with "waiting until" followed by `what`.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(DEADLINE, what, condition);
}

/// Like [`eventually`] with a custom deadline, for a test that checks timing or needs longer.
#[track_caller]
pub fn within(deadline: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < deadline,
            "gave up after {deadline:?}, waiting until {what}"
        );
        std::thread::sleep(POLL);
    }
}

/// Like [`eventually`], but lets the runtime's other tasks run. Dropping the future ends the wait.
pub async fn eventually_async(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < DEADLINE,
            "gave up after {DEADLINE:?}, waiting until {what}"
        );
        tokio::time::sleep(POLL).await;
    }
}
