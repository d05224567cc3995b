//! Finds paths that lead into a mount whose server does not answer.
//!
//! Code: `path-hangs`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::doctor::facts::host_root::HostRoot;
use crate::doctor::report::Report;

/// The path by which we reach one of `view`'s, or `None` with a finding.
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
    let fix = "Restart the server of that mount, or remove what leads into it. \
               `grep -E ' (fuse|nfs)' /proc/mounts` lists the likely ones.";
    report.error("path-hangs", path.display(), error, fix);
}
