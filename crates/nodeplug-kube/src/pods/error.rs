//! The error type of pod operations.

use std::fmt::Display;

use nodeplug::{csi, device, volume};
use nodeplug_util::text::{printable, with_causes};

use crate::api;

/// A pod's volume, device or ResourceClaim could not be set up or released.
///
/// The message names the object and the cause. It contains no secrets and is safe to print.
///
/// ```
/// use nodeplug_kube::pods::{Error, ErrorKind};
///
/// fn report(error: &Error) {
///     if error.kind() == ErrorKind::Forbidden {
///         println!("the node needs another permission: {error}");
///     } else if error.should_retry() {
///         println!("the pod is waiting: {error}");
///     } else {
///         println!("the pod cannot run here: {error}");
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of failure of a request for a pod. See [`Error`] for an example.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The pod cannot run on this node as it is specified. This is the only kind for which a retry
    /// cannot help.
    Invalid,
    /// An object that the pod refers to is missing or not ready, such as a PersistentVolumeClaim
    /// that is not bound or a volume that is not attached.
    NotReady,
    /// The API server denied a request. The node's credentials lack a permission.
    Forbidden,
    /// The API server is unreachable or overloaded, or its response cannot be parsed.
    ApiServer,
    /// A driver or a device plugin is not registered on this node, or is unreachable.
    PluginAbsent,
    /// A call to a driver or a device plugin failed.
    PluginFailed,
    /// The state of the node prevents the request, for example a full disk, a damaged record, a
    /// volume that is still in use, or too few free devices.
    Node,
    /// The pod was released, or the [`Node`](crate::Node) stopped running, during the request.
    Cancelled,
}

impl Error {
    /// Returns the kind of failure. If several volumes or ResourceClaims failed, this is
    /// [`Invalid`](ErrorKind::Invalid) if any failure has that kind. Otherwise it is the kind of
    /// the first failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns whether a retry may succeed, for example after a PersistentVolumeClaim is bound or a
    /// driver has registered. If not, the pod or its volume has to be recreated, or the node
    /// reconfigured.
    pub fn should_retry(&self) -> bool {
        self.kind != ErrorKind::Invalid
    }

    pub(super) fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = printable(&message.to_string());
        Self { kind, message }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(super) fn not_ready(message: impl Display) -> Self {
        Self::new(ErrorKind::NotReady, message)
    }

    pub(super) fn plugin_absent(message: impl Display) -> Self {
        Self::new(ErrorKind::PluginAbsent, message)
    }

    pub(super) fn plugin_failed(message: impl Display) -> Self {
        Self::new(ErrorKind::PluginFailed, message)
    }

    pub(super) fn node(message: impl Display) -> Self {
        Self::new(ErrorKind::Node, message)
    }

    pub(super) fn from_api(error: api::Error) -> Self {
        match error.kind() {
            api::ErrorKind::Rejected => Self::new(ErrorKind::Forbidden, error),
            _ => Self::new(ErrorKind::ApiServer, error),
        }
    }

    pub(super) fn from_volume(error: volume::Error) -> Self {
        let kind = match error.kind() {
            volume::ErrorKind::Invalid => ErrorKind::Invalid,
            volume::ErrorKind::DriverAbsent => ErrorKind::PluginAbsent,
            volume::ErrorKind::Refused | volume::ErrorKind::Uncertain => ErrorKind::PluginFailed,
            _ => ErrorKind::Node,
        };
        // Use only the reason. The full message has the volume manager's internal name for the
        // volume, which means nothing to the user who runs the pod.
        Self::new(kind, error.reason())
    }

    pub(super) fn from_csi(error: csi::Error) -> Self {
        match error.kind() {
            csi::ErrorKind::Absent => Self::plugin_absent(error),
            _ => Self::plugin_failed(error),
        }
    }

    pub(super) fn from_device(error: device::Error) -> Self {
        let kind = match error {
            device::Error::InvalidRequest { .. }
            | device::Error::CountDiffers { .. }
            | device::Error::AdoptionConflict { .. } => ErrorKind::Invalid,
            device::Error::Offline { .. } | device::Error::Awaited { .. } => {
                ErrorKind::PluginAbsent
            }
            device::Error::Call { .. } => ErrorKind::PluginFailed,
            _ => ErrorKind::Node,
        };
        Self::new(kind, with_causes(&error))
    }

    /// Appends advice on how to fix the error.
    pub(super) fn with_hint(self, hint: impl Display) -> Self {
        Self::new(self.kind, format!("{}; {hint}", self.message))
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
            if !error.should_retry() {
                joined.kind = error.kind;
            }
        }
        Err(joined)
    }
}
