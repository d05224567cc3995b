//! A sleep whose deadline is optional, for a branch of `select!`.

use tokio::time::Instant;

/// Sleeps until the deadline. Never returns if there is no deadline.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
