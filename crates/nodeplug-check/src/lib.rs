//! Starts a plugin and tests it against a scripted kubelet. The entry point is [`Check`].
//!
//! A case fails only for a defect that breaks the plugin on a real kubelet in normal operation.
//! Other defects are warnings.
//!
//! # Adding a case
//!
//! Each module in this table imports only from the modules listed below it:
//!
//! | Module | Purpose |
//! | --- | --- |
//! | `cases/` | Each case acts on the plugin and evaluates the result. `cases/mod.rs` lists the cases in order |
//! | `harness.rs` | Combines `kubelet/` and `process/`: starts the plugin's command, and waits until its plugins register or the command exits |
//! | `kubelet/` | The scripted kubelet: its directories, its `kubelet.sock`, and its calls |
//! | `process/` | The plugin's processes and containers, none of which outlives the check |
//!
//! 1. In `cases/`, define a constant with the case's name and rationale, and below it a function
//!    that returns an `Observation`. A disruptive case, such as a kubelet restart, returns an
//!    `Observation` for each plugin.
//! 2. In `cases/mod.rs`, add the constant to `ALL`, and add a line that runs the case.
//! 3. Add a row to the table in `docs/plugins.md`. In the CLI's `tests/cli/`, add the defect that
//!    the case catches to `defective_plugin.rs`, and a test for it to `check/mod.rs`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]
#![expect(
    clippy::disallowed_methods,
    reason = "a check runs in its own process and directory"
)]

mod cases;
mod error;
mod harness;
mod image;
mod kubelet;
mod observation;
mod process;
mod report;
mod selection;
mod temp_root;

use std::future::pending;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

pub use cases::Volumes;
use cases::{Inputs, PendingCleanup};
pub use error::Error;
use harness::Harness;
pub use image::Image;
use kubelet::{Kubelet, Root};
pub use nodeplug_wire::ErrorKind;
use nodeplug_wire::proto::dra::v1::Claim;
use process::{Descendants, Instances};
pub use report::{Case, CheckedPlugin, Report, Verdict};
use selection::Selection;
use temp_root::TempRoot;

use crate::error::FailedStep;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout is capped so that adding it to the current time cannot overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// The placeholder for the kubelet's root directory in a command line.
const ROOT_PLACEHOLDER: &str = "{root}";

/// Tests that each plugin started by a command registers, serves its calls, and registers again
/// after the disruptions that occur on a real node.
///
/// In a test of your plugin's crate:
///
/// ```no_run
/// use nodeplug_check::Check;
///
/// # let program = "";
/// // The program is `env!("CARGO_BIN_EXE_my-plugin")`.
/// let check = Check::in_temporary_root([program, "--dir", "{root}/device-plugins"]);
/// let report = check.strict(true).run_in_test()?;
/// assert!(report.is_success(), "{report}");
/// # Ok::<(), nodeplug_check::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Check {
    /// `None` means that a temporary directory is used.
    root: Option<PathBuf>,
    device_plugin_dir: Option<PathBuf>,
    csi_endpoint: Option<String>,
    command: Vec<String>,
    image: Option<Image>,
    timeout: Duration,
    inputs: Inputs,
    selection: Selection,
}

impl Check {
    /// Creates a check of the plugins that `command` starts. They must use `root` as the kubelet's
    /// root directory. `{root}` in the command is replaced with that path.
    ///
    /// Use a dedicated directory, because the check deletes sockets in it, as a kubelet does.
    pub fn new(
        root: impl Into<PathBuf>,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            root: Some(root.into()),
            ..Self::in_temporary_root(command)
        }
    }

    /// Like [`new`](Self::new), but uses a temporary root directory that is removed afterwards. The
    /// directory is kept if a driver leaves a mount in it.
    pub fn in_temporary_root(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            root: None,
            device_plugin_dir: None,
            csi_endpoint: None,
            command: command.into_iter().map(Into::into).collect(),
            image: None,
            timeout: DEFAULT_TIMEOUT,
            inputs: Inputs::default(),
            selection: Selection::default(),
        }
    }

    /// Runs the plugin in a container. The command becomes the arguments after the image name. The
    /// root directory is mounted in the container at its own path and at `/var/lib/kubelet`.
    pub fn image(mut self, image: Image) -> Self {
        self.image = Some(image);
        self
    }

    /// Checks the CSI driver that serves on `socket` directly, without a registrar. `{root}` in
    /// `socket` is replaced with the root directory.
    pub fn csi_endpoint(mut self, socket: impl Into<String>) -> Self {
        self.csi_endpoint = Some(socket.into());
        self
    }

    /// Requires the command to start this many plugins. By default the check continues once no new
    /// plugin has appeared for one second.
    pub fn plugins(mut self, count: usize) -> Self {
        self.inputs.plugin_count = Some(count);
        self
    }

    /// Also tests each CSI driver with a real volume. This usually requires root privileges.
    pub fn volumes(mut self, volumes: Volumes) -> Self {
        self.inputs.volumes = Some(volumes);
        self
    }

    /// Also asks each DRA driver to prepare and unprepare this ResourceClaim. The claim must be one
    /// that the driver can look up.
    pub fn claim(mut self, namespace: &str, name: &str, uid: &str) -> Self {
        self.inputs.claims.push(Claim {
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        });
        self
    }

    /// Runs only this case. Call this repeatedly to select several cases. The cases of the
    /// registration handshake always run, and are reported if they fail.
    pub fn only(mut self, case: impl Into<String>) -> Self {
        self.selection.only.insert(case.into());
        self
    }

    /// Keeps this case from failing the check. The case still runs, and its verdict is reported. A
    /// failed handshake always fails the check, because no other case runs after it.
    pub fn allow(mut self, case: impl Into<String>) -> Self {
        self.selection.allowed.insert(case.into());
        self
    }

    /// Sets whether a warning or a skipped case also fails the check. The default is false.
    pub fn strict(mut self, is_strict: bool) -> Self {
        self.selection.is_strict = is_strict;
        self
    }

    /// Sets the directory in which to serve `kubelet.sock`. The default is
    /// `device-plugins` in the root directory.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.device_plugin_dir = Some(dir.into());
        self
    }

    /// Sets how long the plugin may take to start, and to complete each required step. The default
    /// is 10 s, and the value is capped at one hour.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Runs the cases, or stops early if `interrupt` completes. Either way, all of the plugin's
    /// processes have exited and the test volume and ResourceClaims have been cleaned up when this
    /// returns.
    ///
    /// **Call this only in a dedicated process.** To ensure that nothing started by the plugin
    /// outlives the check, it makes this process a child subreaper and kills *all* of this
    /// process's children. In a test binary, use [`run_in_test`](Self::run_in_test).
    ///
    /// Dropping the future kills the plugin's process groups, but not a process that has left its
    /// group. Use `interrupt` to stop early.
    ///
    /// # Errors
    ///
    /// A plugin that fails a case or exits does not cause an error. The [`Report`] describes what
    /// happened.
    ///
    /// | Kind | Meaning |
    /// | --- | --- |
    /// | [`InUse`](ErrorKind::InUse) | A kubelet or a plugin is already serving in the root directory |
    /// | [`Invalid`](ErrorKind::Invalid) | The command cannot be run, or a setting is wrong or missing |
    /// | [`Absent`](ErrorKind::Absent) | The plugin's image cannot be pulled |
    /// | [`Interrupted`](ErrorKind::Interrupted) | `interrupt` has completed |
    /// | [`Disk`](ErrorKind::Disk), [`Conflict`](ErrorKind::Conflict) | A directory or `kubelet.sock` cannot be created in the root directory |
    /// | [`Local`](ErrorKind::Local) | Another system call failed in this process |
    pub async fn run(self, interrupt: impl Future<Output = ()>) -> Result<Report, Error> {
        Ok(self.run_with(Descendants::AllChildren, interrupt).await?)
    }

    /// Runs the cases on a separate thread, and blocks until they finish.
    ///
    /// Any number of these checks may run concurrently, and other children of this process are not
    /// affected. Daemons started by the plugin are identified by the environment variable
    /// `NODEPLUG_CHECK`, so a daemon that clears its environment is not killed.
    ///
    /// # Errors
    ///
    /// The same as for [`run`](Self::run).
    pub fn run_in_test(self) -> Result<Report, Error> {
        let descendants = Descendants::Marked(format!("{:016x}", fastrand::u64(..)));
        // Use a new thread, because the caller may be inside a Tokio runtime, where `block_on`
        // panics.
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime
                .map_err(FailedStep::System)?
                .block_on(self.run_with(descendants, pending()))
        });
        Ok(thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }

    async fn run_with(
        self,
        descendants: Descendants,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, FailedStep> {
        self.selection.validate_names(cases::ALL)?;
        let temp_root;
        let dir = match &self.root {
            Some(dir) => std::path::absolute(dir).map_err(FailedStep::System)?,
            None => {
                temp_root = TempRoot::new().map_err(FailedStep::CreateTemporaryRoot)?;
                temp_root.path().to_owned()
            }
        };

        // Poll the interrupt first, so that the plugin is not started if the interrupt has already
        // fired.
        let mut interrupt = pin!(interrupt);
        let mut harness = tokio::select! {
            biased;
            () = &mut interrupt => return Err(FailedStep::Interrupted),
            harness = self.build_harness(dir, descendants) => harness?,
        };

        let mut report = Report::new(self.selection);
        let mut cleanup = PendingCleanup::default();
        let result = tokio::select! {
            biased;
            () = interrupt => Err(FailedStep::Interrupted),
            result = cases::run(&mut harness, &self.inputs, &mut cleanup, &mut report) => result,
        };
        let remains = cleanup.clean_up(&mut harness).await;
        harness.instances.kill_all().await;

        // A case that completes does its own cleanup and reports what it could not remove. So
        // cleanup is pending only if an error or an interrupt aborted a case.
        result.map_err(|cause| match remains {
            Some(remains) => FailedStep::CleanupFailed {
                cause: Box::new(cause),
                remains,
            },
            None => cause,
        })?;
        report.record_not_run(cases::ALL);
        report.set_output(harness.take_last_output());
        Ok(report)
    }

    /// Starts the scripted kubelet and builds the harness. The plugin is not started yet.
    async fn build_harness(
        &self,
        dir: PathBuf,
        descendants: Descendants,
    ) -> Result<Harness, FailedStep> {
        let dir_text = dir.to_string_lossy().into_owned();
        let expand_root = |text: &String| text.replace(ROOT_PLACEHOLDER, &dir_text);

        let mut root = Root::new(dir);
        if let Some(dir) = &self.device_plugin_dir {
            root.device_plugins = std::path::absolute(dir).map_err(FailedStep::System)?;
        }
        root.is_in_container = self.image.is_some();
        if let Some(socket) = &self.csi_endpoint {
            let socket = root.to_host_path(expand_root(socket));
            root.csi_endpoint = Some(std::path::absolute(socket).map_err(FailedStep::System)?);
        }

        let mut command = self.command.clone();
        if let Some(image) = &self.image {
            command =
                image.run_command_line(root.dir(), &command, self.inputs.volumes.is_some())?;
            image.pull_if_missing().await?;
        }
        let instances = Instances::new(command.iter().map(expand_root).collect(), descendants);
        Ok(Harness::new(
            Kubelet::start(root, self.timeout)?,
            instances,
            self.timeout,
        ))
    }
}
