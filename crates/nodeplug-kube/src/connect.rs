//! The default way for an agent to reach its cluster.

use crate::cluster;

/// Returns a client for the cluster that kubectl would find: through `$KUBECONFIG`,
/// `~/.kube/config`, or the pod's service account.
///
/// Unlike `kube::Client::try_default`, this client reloads a certificate or a token that has been
/// renewed, and never retries a request behind the back of nodeplug's budget.
///
/// If the future is dropped, a credential helper that has started runs to its end.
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
/// Fails if there is no usable configuration. It makes no request, so a cluster that is down is no
/// error.
pub async fn connect() -> Result<kube::Client, ConnectError> {
    let client = cluster::connect_for_controller(None, None).await;
    client.map_err(|error| match error {
        // Its own message names a flag of the `nodeplug` program.
        cluster::Error::NoCluster(cause) => ConnectError(cause.into()),
        error => ConnectError(error.into()),
    })
}

/// Why [`connect`] found no usable configuration. The cause is its `source()`.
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
