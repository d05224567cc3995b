//! Finds mounts below the registry.
//!
//! Code: `mount-in-registry`.

use crate::doctor::facts::sockets::{Listing, MOUNT_NOT_ENTERED};
use crate::doctor::report::Report;

pub(crate) fn check(listing: &Listing, report: &mut Report) {
    for mount in &listing.mounts_in_registry {
        let message = "the kubelet watches every directory in this mount, which can use up the \
                       node's inotify watches";
        let fix = "Change the program that creates this mount to use a path outside the registry, \
                   and unmount it.";
        report.warning("mount-in-registry", mount.display(), message, fix);
        report.skip(mount.display(), MOUNT_NOT_ENTERED);
    }
}
