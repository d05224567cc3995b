//! Spaces out the arrival of plugins, and waits until they are notified of their registration.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nodeplug_testkit::Fake;
use tokio::time::{sleep, timeout};

/// This matters only if a run hangs.
const DEADLINE: Duration = Duration::from_secs(120);

/// Waits for a plugin's first notification, which must report success. Returns when it arrived.
pub(super) async fn notified(fake: &Fake) -> Instant {
    let notice = fake.until(|script| script.first_notification_at.is_some());
    timeout(DEADLINE, notice).await.unwrap();
    assert!(fake.verdicts()[0], "{:?}", fake.script().notices);
    fake.script().first_notification_at.unwrap()
}

/// Waits until all plugins are notified, and returns the time of the last notification.
pub(super) async fn last_notified(fakes: &[Fake]) -> Instant {
    let times = join_all(fakes.iter().map(notified)).await;
    times.into_iter().max().unwrap()
}

/// Sleeps for `mean` with 50 % of jitter either way, so that arrivals fall on every phase of the
/// kubelet's loop.
pub(super) async fn pause(mean: Duration) {
    sleep(mean * fastrand::u32(500..1500) / 1000).await;
}
