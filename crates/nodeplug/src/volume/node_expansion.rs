//! Expands a node-only volume, after somebody else has expanded it on the storage system.

use super::calls::build_target;
use super::error::Error;
use super::locking::VolumeGuard;
use super::operations::check_mounted;
use crate::csi::{self, Secrets};

/// How a driver has responded to [`Manager::expand_on_node`](super::Manager::expand_on_node).
#[derive(Debug, Clone)]
#[must_use]
#[non_exhaustive]
pub enum NodeExpansion {
    /// The volume has the new size.
    Done,
    /// The driver does not have the capability `EXPAND_VOLUME`, so it was not called.
    Unsupported,
    /// The driver cannot expand the volume while it is staged or published.
    NeedsUnmount(csi::Error),
    /// The driver can never expand the volume to this size.
    Infeasible(csi::Error),
    /// The call has failed or timed out, and may be repeated.
    Failed(csi::Error),
}

/// The request holds the volume's lock, so no unmount can begin during the call.
pub(super) async fn expand(
    guard: &VolumeGuard,
    owner: &str,
    access: csi::Access,
    size: u64,
    secrets: &Secrets,
) -> Result<NodeExpansion, Error> {
    let volume = guard.volume();
    if !volume.is_node_only() {
        return Err(Error::conflict(
            "this host manages the whole volume; use `expand` instead",
        ));
    }

    // The driver would otherwise be asked to expand the node's own file system.
    check_mounted(volume, owner).await?;
    let client = guard.shared().client(&volume.driver).await;
    if !client
        .node_capabilities()
        .await
        .map_err(Error::from_csi_error)?
        .expands
    {
        return Ok(NodeExpansion::Unsupported);
    }

    let csi_volume = csi::Volume::new(&volume.csi.handle, access);
    let mut target = build_target(volume, Some(owner));
    // The kubelet sends this path even to a driver that does not stage.
    if target.staging.is_none() && !volume.csi.access.is_block {
        target.staging = Some(
            guard
                .shared()
                .layout
                .staging_dir(&volume.driver, &volume.csi.handle),
        );
    }
    Ok(
        match client
            .expand_on_node(&csi_volume, &target, size, secrets)
            .await
        {
            Ok(_) => NodeExpansion::Done,
            Err(error) if error.kind() == csi::ErrorKind::Absent => {
                return Err(Error::from_csi_error(error));
            }
            Err(error) if error.rules_out_expansion() => NodeExpansion::Infeasible(error),
            Err(error) if error.is_failed_precondition() => NodeExpansion::NeedsUnmount(error),
            Err(error) => NodeExpansion::Failed(error),
        },
    )
}
