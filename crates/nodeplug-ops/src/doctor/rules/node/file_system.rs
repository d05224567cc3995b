//! Finds paths that lead into a hung mount, whose server does not respond.
//!
//! Code: `path-hangs`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::doctor::facts::host_root::HostRoot;
use crate::doctor::report::Report;

/// Resolves a path of `view` to a path that we can open. If that hangs, adds a finding and returns
/// `None`.
pub(crate) async fn reach(
    view: &Arc<HostRoot>,
    path: &Path,
    report: &mut Report,
) -> Option<PathBuf> {
    match view.reach(path).await {
        Ok(resolved) => Some(resolved),
        Err(error) => {
            report_hang(path, &error, report);
            None
        }
    }
}

pub(crate) fn report_hang(path: &Path, error: &io::Error, report: &mut Report) {
    let fix = "Restart the server of the hung mount, or remove the link or path that leads into \
               it. `grep -E ' (fuse|nfs)' /proc/mounts` lists the likely mounts.";
    report.error("path-hangs", path.display(), error, fix);
}
