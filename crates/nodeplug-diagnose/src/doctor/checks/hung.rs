//! Finds paths that lead into a mount whose server does not answer.
//!
//! Code: `path-hangs`.

use std::io;
use std::path::{Path, PathBuf};

use crate::doctor::facts::node::Node;
use crate::doctor::report::Report;

/// The path by which we reach one of the node's, or `None` with a finding.
pub(crate) async fn reach(node: &Node, path: &Path, report: &mut Report) -> Option<PathBuf> {
    match node.reach(path).await {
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
