//! Isolates a handler's panic or hang, so that it affects only the plugin that the call was for.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::model::HandlerError;

/// The deadline for a call to a handler. It leaves room for one call to a plugin with the kubelet's
/// longest deadline, which is 2 minutes.
const DEADLINE: Duration = Duration::from_secs(150);

/// Runs a call to a handler, and converts a panic or a timeout into a transient failure.
pub(super) async fn catch_panic_and_timeout<T>(
    call: impl Future<Output = Result<T, HandlerError>>,
) -> Result<T, HandlerError> {
    let reason = match timeout(DEADLINE, AssertUnwindSafe(call).catch_unwind()).await {
        Ok(Ok(result)) => return result,
        Ok(Err(panic)) => format!("the handler panicked: {}", panic_message(&*panic)),
        Err(_elapsed) => format!("the handler did not finish within {DEADLINE:?}"),
    };
    Err(HandlerError::passing(reason))
}

/// Runs a handler's `register` until it finishes or is cancelled. Cancellation drops the future and
/// returns a transient failure.
pub(super) async fn register_until_cancelled<T>(
    cancel: CancellationToken,
    registration: impl Future<Output = Result<T, HandlerError>>,
) -> Result<T, HandlerError> {
    // Dropping the future runs the handler's destructors, and they can panic too.
    let cancellable = AssertUnwindSafe(cancel.run_until_cancelled(registration));
    match cancellable.catch_unwind().await {
        Ok(Some(result)) => result,
        Ok(None) | Err(_) => Err(HandlerError::passing("the registration was cancelled")),
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    if let Some(message) = panic.downcast_ref::<String>() {
        message
    } else if let Some(message) = panic.downcast_ref::<&str>() {
        message
    } else {
        "no message"
    }
}
