//! Finds paths that lead into a hung mount, and mounts below the kubelet's plugin registry
//! directory.
//!
//! Codes: `path-hangs`, `mount-in-registry`.

use crate::doctor::facts::host::{HostFacts, HungPath};
use crate::doctor::report::{Finding, Report};

pub(crate) fn check(host: &HostFacts, report: &mut Report) {
    for hung in &host.hung {
        report.add(hung_path_finding(hung));
    }
    let message = if host.is_nodeplug_root() {
        "the plugin host does not look for plugins inside this mount"
    } else {
        "the kubelet watches every directory in this mount, which can use up the node's inotify \
         watches"
    };
    for mount in &host.mounts_in_registry {
        let fix = "Change the program that creates this mount to use a path outside the registry, \
                   and unmount it.";
        report.add_warning("mount-in-registry", mount, message, fix);
    }
}

pub(crate) fn hung_path_finding(hung: &HungPath) -> Finding {
    let fix = "Restart the server of the hung mount, or remove the link or path that leads into \
               it. `grep -E ' (fuse|nfs)' /proc/mounts` lists the likely mounts.";
    Finding::error("path-hangs", hung.path.display(), &hung.error, fix)
}
