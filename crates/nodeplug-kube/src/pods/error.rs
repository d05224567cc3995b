//! Why something of a pod's is not ready, or has not been released.

use std::fmt::Display;

use nodeplug::{device, volume};
use nodeplug_wire::text::{printable, with_causes};

/// Something of a pod's is not ready, or has not been released.
///
/// The message names the object and the cause. It has no secret, and is safe to print.
///
/// ```
/// fn report(error: &nodeplug_kube::pods::Error) {
///     if error.should_retry() {
///         println!("the pod waits: {error}");
///     } else {
///         println!("the pod cannot run here: {error}");
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    retry: bool,
}

impl Error {
    /// Whether asking again may succeed, as it does once a claim is bound or a driver has come.
    /// If not, the pod or its volume has to be made anew, or the node set up in another way.
    pub fn should_retry(&self) -> bool {
        self.retry
    }

    pub(super) fn retryable(message: impl Display) -> Self {
        Self {
            message: printable(&message.to_string()),
            retry: true,
        }
    }

    pub(super) fn permanent(message: impl Display) -> Self {
        Self {
            retry: false,
            ..Self::retryable(message)
        }
    }

    pub(super) fn of_volume(error: volume::Error) -> Self {
        match error.kind() {
            volume::ErrorKind::Invalid => Self::permanent(error),
            _ => Self::retryable(error),
        }
    }

    pub(super) fn of_device(error: device::Error) -> Self {
        match error {
            device::Error::InvalidRequest(_) | device::Error::CountDiffers { .. } => {
                Self::permanent(error)
            }
            _ => Self::retryable(with_causes(&error)),
        }
    }

    /// Says which part of the pod has failed.
    pub(super) fn about(mut self, part: impl Display) -> Self {
        self.message = printable(&format!("{part}: {}", self.message));
        self
    }

    /// Makes one error of the failures of several parts, if there are any.
    pub(super) fn join(results: impl IntoIterator<Item = Result<(), Self>>) -> Result<(), Self> {
        let mut errors = results.into_iter().filter_map(Result::err);
        let Some(mut joined) = errors.next() else {
            return Ok(());
        };
        for error in errors {
            joined.message = format!("{}; {}", joined.message, error.message);
            joined.retry &= error.retry;
        }
        Err(joined)
    }
}
