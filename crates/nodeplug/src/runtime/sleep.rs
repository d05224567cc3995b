//! A sleep whose deadline is optional, for a branch of `select!`.

use tokio::time::Instant;

/// Sleeps until the deadline, or for ever if there is none.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
