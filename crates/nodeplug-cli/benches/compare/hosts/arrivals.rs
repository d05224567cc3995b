//! Spaces out the arrival of plugins, and waits until they are notified of their registration.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nodeplug_testkit::FakePlugin;
use tokio::time::{sleep, timeout};

/// How long to wait for a notification. This matters only if a run hangs.
const DEADLINE: Duration = Duration::from_secs(120);

/// Waits for a plugin's first notification, which must report success. Returns the time at which
/// the notification arrived.
pub(super) async fn wait_until_notified(fake: &FakePlugin) -> Instant {
    let notice = fake.wait_until(|script| script.first_notification_at.is_some());
    timeout(DEADLINE, notice).await.unwrap();
    assert!(
        fake.registration_results()[0],
        "{:?}",
        fake.script().notifications
    );
    fake.script().first_notification_at.unwrap()
}

/// Waits until all plugins are notified, and returns the time of the last notification.
pub(super) async fn wait_until_all_notified(fakes: &[FakePlugin]) -> Instant {
    let times = join_all(fakes.iter().map(wait_until_notified)).await;
    times.into_iter().max().unwrap()
}

/// Sleeps for `mean` with 50 % of jitter either way, so that plugins arrive at every phase of the
/// kubelet's periodic reconcile loop.
pub(super) async fn sleep_with_jitter(mean: Duration) {
    sleep(mean * fastrand::u32(500..1500) / 1000).await;
}
