//! The errors that end a publisher. Those of the cluster do not: see [`Health`](crate::Health).

/// Why a [`Publisher`](crate::Publisher) will not publish.
///
/// ```
/// use nodeplug_kube::Error;
///
/// /// Whether the same command may succeed later.
/// fn is_worth_retrying(error: &Error) -> bool {
///     matches!(error, Error::LiveKubelet { .. })
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No Node can have this name. The text says which rule it breaks.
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
        /// How long the Lease lasts if nobody renews it.
        seconds_left: i64,
    },
}
