//! The error type of pod operations.

use std::fmt::Display;

use nodeplug::{device, volume};
use nodeplug_util::text::{printable, with_causes};

/// A pod's volume, device or claim could not be set up or released.
///
/// The message names the object and the cause. It contains no secrets and is safe to print.
///
/// ```
/// fn report(error: &nodeplug_kube::pods::Error) {
///     if error.should_retry() {
///         println!("the pod is waiting: {error}");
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
    /// Returns whether a retry may succeed, for example after a claim is bound or a driver has
    /// registered. If not, the pod or its volume has to be recreated, or the node reconfigured.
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

    pub(super) fn from_volume(error: volume::Error) -> Self {
        match error.kind() {
            volume::ErrorKind::Invalid => Self::permanent(error),
            _ => Self::retryable(error),
        }
    }

    pub(super) fn from_device(error: device::Error) -> Self {
        match error {
            device::Error::InvalidRequest(_) | device::Error::CountDiffers { .. } => {
                Self::permanent(error)
            }
            _ => Self::retryable(with_causes(&error)),
        }
    }

    /// Prefixes the message with the part of the pod or the step that failed.
    pub(super) fn context(mut self, part: impl Display) -> Self {
        self.message = printable(&format!("{part}: {}", self.message));
        self
    }

    /// Combines the errors in `results`, if any, into one. The combined error is retryable only if
    /// all of them are.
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
