//! Starts a plugin, and plays the kubelet against it. Start at [`Check`].
//!
//! A case fails only for what breaks against a real kubelet in ordinary operation, and warns for
//! the rest.
//!
//! # Adding a case
//!
//! Each part of the source imports only from those below it:
//!
//! | Part | Job |
//! | --- | --- |
//! | `cases/` | Does something to the plugin, and judges what it sees. `cases/mod.rs` lists them in order |
//! | `harness.rs` | Joins the two below: starts the plugin, and waits until it registers or exits |
//! | `kubelet/` | The scripted kubelet: its directories, its `kubelet.sock`, and its calls |
//! | `process/` | The plugin's processes, none of which outlives the check |
//!
//! 1. In `cases/`, write a constant with the case's name and its reason, and below it a function
//!    that gives what was seen. It goes in `registration.rs` or `endpoint.rs` if it is about the
//!    first handshake, and in `recovery.rs` or `shutdown.rs` if it disturbs a registered plugin.
//! 2. Add a line for it to `cases/mod.rs`.
//! 3. Add a row to the table in `docs/plugins.md`. In the CLI's `tests/cli/`, give
//!    `defective_plugin.rs` the defect that the case catches, and `check.rs` a test of that.
#![expect(
    clippy::disallowed_methods,
    reason = "a check has a process and a directory of its own"
)]

mod cases;
mod harness;
mod kubelet;
mod process;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use harness::Harness;
use kubelet::Root;
pub use report::{Case, Report, Verdict};

use crate::error::{Error, Step};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Deadlines are the present time plus the timeout, and that sum must not overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// Tests that a plugin registers, and that it does so again after whatever happens to it on a node.
///
/// **A check needs a process of its own.** So that nothing which the plugin starts outlives it,
/// [`run`](Self::run) makes this process a child subreaper, and kills *all* of its children. Start
/// no other child process, and no other check, while it runs.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use nodeplug_diagnose::check::Check;
///
/// let command = ["my-plugin", "--registry", "/tmp/root/plugins_registry"];
/// let check = Check::new("/tmp/root", command).run(std::future::pending());
/// let report = tokio::spawn(check).await??;
/// assert!(!report.has_failure(), "{report:#?}");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Check {
    root: Root,
    command: Vec<String>,
    timeout: Duration,
}

impl Check {
    /// Tests the plugin that `command` starts, which has to take `root` for the kubelet's root.
    ///
    /// `root` must be an absolute path, and should be a directory made for the purpose: the check
    /// deletes sockets in it, as a kubelet does.
    pub fn new(
        root: impl Into<PathBuf>,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            root: Root::at(root.into()),
            command: command.into_iter().map(Into::into).collect(),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// The absolute path of the directory in which to serve `kubelet.sock`. The default is
    /// `device-plugins` in the root.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.root.device_plugins = dir.into();
        self
    }

    /// How long the plugin may take to start, and to do each thing that it must. The default is
    /// 10 s, and anything over an hour counts as an hour.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Runs the cases, unless `interrupt` completes first. Either way, all of the plugin's
    /// processes have ended when it returns.
    ///
    /// Dropping the future kills the plugin's process groups, but not a process that has left its
    /// group. Use `interrupt` to stop early.
    ///
    /// # Errors
    ///
    /// A plugin that fails a case or exits is no error: see the [`Report`].
    ///
    /// - [`RootInUse`](crate::ErrorKind::RootInUse): a kubelet or a plugin is serving in the root.
    /// - [`CannotStart`](crate::ErrorKind::CannotStart): the command is empty, or cannot be run.
    /// - [`Interrupted`](crate::ErrorKind::Interrupted): `interrupt` has completed.
    /// - [`System`](crate::ErrorKind::System): a directory, a socket or a pipe cannot be made.
    pub async fn run(self, interrupt: impl Future<Output = ()>) -> Result<Report, Error> {
        let result = tokio::select! {
            // An interrupt that has come already must keep the plugin from starting.
            biased;
            () = interrupt => Err(Step::Interrupted),
            result = self.run_cases() => result,
        };
        process::kill_all_children().await;
        Ok(result?)
    }

    async fn run_cases(self) -> Result<Report, Step> {
        let mut harness = Harness::new(self.root, self.command, self.timeout)?;
        let mut report = Report::default();
        cases::run(&mut harness, &mut report).await?;
        report.set_output(harness.into_last_output());
        Ok(report)
    }
}
