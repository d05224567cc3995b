//! Waiting for a condition under a deadline.

use std::time::{Duration, Instant};

/// It is long, since tests share slow machines, and is meant only to end a test that hangs.
const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

/// Blocks until `condition` holds. `what` completes the panic's "waiting until".
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(DEADLINE, what, condition);
}

/// Like [`eventually`], for a test that checks how soon something happens, or that needs longer.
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
