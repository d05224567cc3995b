//! Runs work that its caller must not be able to cancel.

use tokio::task::JoinError;

/// The reason why a task ended without a result. The work may have taken partial effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Interrupted {
    /// The task panicked. This error omits the panic message, because that may contain a secret.
    #[error(
        "the operation panicked, which is a bug in nodeplug; report it with the panic message \
         from the host's standard error"
    )]
    Panicked,
    /// The runtime is shutting down.
    #[error("the host is stopping; retry after it has restarted")]
    Stopping,
}

impl From<JoinError> for Interrupted {
    fn from(error: JoinError) -> Self {
        if error.is_panic() {
            Self::Panicked
        } else {
            Self::Stopping
        }
    }
}

/// Runs `work` as a task and waits for its result. The work continues if the future is dropped.
///
/// Use this for work that holds a lock across a call to a plugin or a write to the disk. If such
/// work were dropped halfway, the lock would be released while the call is still in flight.
///
/// # Errors
///
/// Returns an error if the work panics, or if the runtime shuts down before the work has ended.
pub async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Interrupted> {
    Ok(tokio::spawn(work).await?)
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;

    use futures_util::FutureExt;
    use tokio::runtime::Builder;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn the_work_continues_after_the_future_is_dropped() {
        let (finish, finished) = oneshot::channel();

        let result = run_to_completion(async { finish.send(()) }).now_or_never();

        assert_eq!(result, None);
        assert_eq!(finished.await, Ok(()));
    }

    #[tokio::test]
    async fn a_panic_is_reported_as_a_panic() {
        let result = run_to_completion(async { panic!("on purpose") }).await;

        assert_eq!(result, Err::<(), _>(Interrupted::Panicked));
    }

    #[test]
    fn a_shutdown_is_reported_as_stopping() {
        let runtime = Builder::new_current_thread().build().unwrap();
        let mut waiting = pin!(run_to_completion(pending::<()>()));
        runtime.block_on(async { assert_eq!(waiting.as_mut().now_or_never(), None) });

        drop(runtime);

        assert_eq!(waiting.now_or_never(), Some(Err(Interrupted::Stopping)));
    }
}
