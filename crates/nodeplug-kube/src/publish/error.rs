//! The errors that stop a publisher. Failed requests to the API server do not stop it, and are
//! reported through [`Health`](crate::Health) instead.

/// An error that keeps a [`Publisher`](crate::Publisher) from starting, or stops it.
///
/// ```
/// /// Returns the exit status for a supervisor that restarts the program only after status 1.
/// fn exit_status(error: &nodeplug_kube::Error) -> u8 {
///     if error.should_retry() { 1 } else { 2 }
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The node name is invalid. The text says which rule it breaks.
    #[error("{0}")]
    NodeName(String),
    /// The node's Lease is held; see [`yield_to_kubelet`](crate::Publisher::yield_to_kubelet).
    #[error(
        "a live kubelet is renewing the Lease of node {node}; stop it and wait {seconds_left} s"
    )]
    #[non_exhaustive]
    LiveKubelet {
        /// The node's name.
        node: String,
        /// The number of seconds until the Lease expires, unless it is renewed.
        seconds_left: i64,
    },
}

impl Error {
    /// Returns whether a new publisher with the same settings may succeed later.
    pub fn should_retry(&self) -> bool {
        matches!(self, Self::LiveKubelet { .. })
    }
}
