//! Waiting for a condition under a deadline.

use std::time::{Duration, Instant};

/// Generous, since tests share slow machines. It judges no speed.
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

/// Blocks until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(DEADLINE, what, condition);
}

/// Blocks until `condition` holds, where the deadline is itself a promise.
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
