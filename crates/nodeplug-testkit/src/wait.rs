//! Waiting for a condition under a deadline.

use std::time::{Duration, Instant};

/// This deadline only exists to end a hung test. It is long because tests share slow machines.
const DEADLINE: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How long a condition must stay true before it counts as settled.
const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Blocks until `condition` is true. On timeout, panics with "waiting until" followed by `what`.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    eventually_within(DEADLINE, what, condition);
}

/// Like [`eventually`] with a custom deadline, for a test that checks timing or needs longer.
#[track_caller]
pub fn eventually_within(deadline: Duration, what: &str, condition: impl FnMut() -> bool) {
    assert!(
        poll(deadline, condition),
        "gave up after {deadline:?}, waiting until {what}"
    );
}

/// Blocks until `condition` has been true at every check for two seconds. Returns `false` if that
/// has not happened by the deadline.
///
/// Use this for a result that a cluster converges on, where a single match could be a transient
/// state. Afterwards, read the result once more and assert on that.
#[must_use]
pub fn settles_within(deadline: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let mut true_since = None;
    poll(deadline, || {
        // Take the time first, so that a slow check does not count towards the two seconds.
        let checked_at = Instant::now();
        if !condition() {
            true_since = None;
            return false;
        }
        let since = *true_since.get_or_insert_with(Instant::now);
        checked_at.saturating_duration_since(since) >= SETTLE_TIME
    })
}

/// Like [`eventually`], but lets the runtime's other tasks run. Dropping the future ends the wait.
pub async fn eventually_async(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < DEADLINE,
            "gave up after {DEADLINE:?}, waiting until {what}"
        );
        tokio::time::sleep(SHORTEST_PAUSE).await;
    }
}

/// Moves Tokio's clock forward, so that a timer fires without a real wait.
///
/// The clock runs normally afterwards. A clock that stayed paused would jump to the next timer
/// whenever the runtime waits for a socket or a process. This needs a current-thread runtime.
pub async fn skip_time(duration: Duration) {
    tokio::time::pause();
    tokio::time::advance(duration).await;
    tokio::time::resume();
}

/// Checks `condition` repeatedly, and returns whether it became true before the deadline.
fn poll(deadline: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        let checked_at = Instant::now();
        if condition() {
            return true;
        }
        if start.elapsed() >= deadline {
            return false;
        }
        // Many checks start a process such as kubectl. Pause in proportion to the check's cost, or
        // a waiting test would take a whole core from the programs that it is waiting for.
        let pause = 3 * checked_at.elapsed();
        std::thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}
