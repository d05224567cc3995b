//! When plugins arrive, and when they hear that they are registered.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nodeplug_testkit::Fake;
use tokio::time::{sleep, timeout};

/// It only ends a run that hangs.
const DEADLINE: Duration = Duration::from_secs(120);

/// Waits for a plugin's first notice, which must be of success, and gives the time of its arrival.
pub(super) async fn notified(fake: &Fake) -> Instant {
    let notice = fake.until(|script| script.first_notice_at.is_some());
    timeout(DEADLINE, notice).await.unwrap();
    assert!(fake.verdicts()[0], "{:?}", fake.script().notices);
    fake.script().first_notice_at.unwrap()
}

/// Waits until all are notified, and gives the time of the last notice.
pub(super) async fn last_notified(fakes: &[Fake]) -> Instant {
    let times = join_all(fakes.iter().map(notified)).await;
    times.into_iter().max().unwrap()
}

/// Sleeps for `mean`, give or take half, so that arrivals fall on every phase of the kubelet's
/// loop.
pub(super) async fn pause(mean: Duration) {
    sleep(mean * fastrand::u32(500..1500) / 1000).await;
}
