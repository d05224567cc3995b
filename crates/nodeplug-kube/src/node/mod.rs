//! A whole node: discovery, every built-in handler, volumes, pods and publishing, as one future.

mod builder;
mod handle;

use std::fmt;
use std::future::pending;
use std::time::Duration;

use nodeplug::{Host, device, flex};
use nodeplug_util::text::with_causes;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::DropGuard;

use crate::publish::{Error, Publisher};
pub use builder::NodeBuilder;
pub use handle::{NodeHandle, StoppedError};

/// How long shutdown waits for the allocation file to be saved.
const FINAL_SAVE_DEADLINE: Duration = Duration::from_secs(3);

/// The kubelet's whole plugin system on one root directory, ready to run.
///
/// A node hosts CSI drivers, device plugins, DRA drivers and Flexvolume drivers. It keeps volumes
/// and device allocations consistent across a crash, and publishes to a cluster if it has a
/// [`Publisher`].
///
/// ```no_run
/// use nodeplug_kube::{Node, Publisher};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let publisher = Publisher::new(nodeplug_kube::connect().await?, "node-1")?;
/// let node = Node::builder("/var/lib/kubelet").publisher(publisher).build()?;
/// let plugins = node.handle();
/// tokio::spawn(node.run(std::future::pending()));
///
/// plugins.ready().await?;
/// println!("{:?}", plugins.csi_driver("disk.example.com").await?);
/// # Ok(())
/// # }
/// ```
#[must_use = "a node does nothing until it runs"]
pub struct Node {
    host: Host,
    prober: flex::Prober,
    publisher: Option<Publisher>,
    handle: NodeHandle,
    /// Makes the handles' async methods fail with `StoppedError`, even if the node is dropped
    /// without having run.
    stop_on_drop: DropGuard,
}

impl Node {
    /// Returns a handle for using the node's plugins while it runs.
    pub fn handle(&self) -> NodeHandle {
        self.handle.clone()
    }

    /// Runs the node until `shutdown` completes. It keeps running if a plugin or the cluster fails.
    ///
    /// Stopping does not deregister plugins, unmount volumes, release devices or remove anything
    /// from the cluster. Dropping the future also stops the node, but skips the final check and
    /// save of the allocation file.
    ///
    /// # Errors
    ///
    /// Fails as [`Publisher::run`] does.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let handle = self.handle;
        handle.mark_started();

        // These services have nothing to clean up, so they run until they are aborted.
        let mut services = JoinSet::new();
        let devices = handle.devices().clone();
        // The first `sync` starts the monitoring of the allocation file. A failure is reported in
        // the warnings.
        services.spawn(async move { drop(devices.sync().await) });
        services.spawn(self.prober.run(pending()));
        services.spawn(handle.volumes().clone().run(pending()));
        let pods = handle.pods().clone();
        services.spawn(async move { match pods.run_background_tasks().await {} });

        let publishing = async {
            match self.publisher {
                Some(publisher) => publisher.run(handle.registry().clone(), pending()).await,
                None => pending().await,
            }
        };
        let result = tokio::select! {
            () = self.host.run(shutdown) => Ok(()),
            result = publishing => result,
        };

        drop(self.stop_on_drop);
        services.shutdown().await;
        save_allocations(handle.devices()).await;
        result
    }
}

/// Syncs the allocation file at shutdown, and writes a copy that the next start merges with it. No
/// device allocation is then lost if another process has just changed the file, or changes it
/// before the next start.
async fn save_allocations(devices: &device::Manager) {
    match timeout(FINAL_SAVE_DEADLINE, devices.checkpoint()).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("{}", with_causes(&error)),
        Err(_) => tracing::warn!("timed out saving the allocation file; leaving it as it is"),
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("host", &self.host)
            .finish_non_exhaustive()
    }
}
