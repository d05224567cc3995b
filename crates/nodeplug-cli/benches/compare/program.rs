//! Starts the `nodeplug` executable that was built with the benchmark.

use std::path::Path;
use std::process::Command;

use nodeplug_testkit::Process;
use nodeplug_testkit::isolation::workspace_binary_path;

/// Returns a `nodeplug` command. `args` is split at spaces.
pub(crate) fn nodeplug(args: &str) -> Command {
    let mut command = Command::new(workspace_binary_path("nodeplug"));
    command.args(args.split(' '));
    command
}

pub(crate) fn spawn_in_root(root: impl AsRef<Path>, args: &str) -> Process {
    Process::spawn(nodeplug(args).arg("--root-dir").arg(root.as_ref()))
}
