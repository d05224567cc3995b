//! The default way for an agent to connect to its cluster.

use crate::cluster;

/// Returns a client for the cluster that kubectl would find: through `$KUBECONFIG`,
/// `~/.kube/config`, or the pod's service account.
///
/// Unlike `kube::Client::try_default`, this client reloads a certificate or a token that has been
/// renewed. It also never retries a request itself, which would bypass nodeplug's rate limits.
///
/// If the future is dropped, a credential helper that has already started runs to completion.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let publisher = nodeplug_kube::Publisher::new(nodeplug_kube::connect().await?, "node-1")?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// Fails if there is no usable configuration. It sends no request, so it succeeds even if the
/// cluster is down.
pub async fn connect() -> Result<kube::Client, ConnectError> {
    let client = cluster::connect_for_controller(None, None).await;
    client.map_err(|error| match error {
        // Skip this error's own message, which names a flag of the `nodeplug` program.
        cluster::Error::NoCluster(cause) => ConnectError(cause.into()),
        error => ConnectError(error.into()),
    })
}

/// The error when [`connect`] finds no usable configuration. Its `source()` is the cause.
///
/// ```no_run
/// # async fn example() {
/// if let Err(error) = nodeplug_kube::connect().await {
///     eprintln!("{error}: {:?}", std::error::Error::source(&error));
/// }
/// # }
/// ```
#[derive(Debug, thiserror::Error)]
#[error("cannot load the cluster's configuration; check $KUBECONFIG")]
pub struct ConnectError(#[source] Box<dyn std::error::Error + Send + Sync>);
