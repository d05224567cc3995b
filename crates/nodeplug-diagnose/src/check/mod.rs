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
//! | `harness.rs` | Joins the two below: starts the command, and waits until its plugins register or it exits |
//! | `kubelet/` | The scripted kubelet: its directories, its `kubelet.sock`, and its calls |
//! | `process/` | The plugin's processes and containers, none of which outlives the check |
//!
//! 1. In `cases/`, write a constant with the case's name and its reason, and below it a function
//!    that gives what was seen. A case that disturbs the registered plugins gives that for each.
//! 2. In `cases/mod.rs`, add it to `ALL` and add a line that runs it.
//! 3. Add a row to the table in `docs/plugins.md`. In the CLI's `tests/cli/`, give
//!    `defective_plugin.rs` the defect that the case catches, and `check.rs` a test of that.
#![expect(
    clippy::disallowed_methods,
    reason = "a check has a process and a directory of its own"
)]

mod cases;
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
use cases::{Inputs, Pending};
use harness::Harness;
pub use image::Image;
use kubelet::{Kubelet, Root};
use nodeplug_wire::proto::dra::v1::Claim;
use process::{Instances, Offspring};
pub use report::{Case, CheckedPlugin, Report, Verdict};
use selection::Selection;
#[doc(hidden)]
pub use temp_root::TempRoot;

use crate::error::{Error, Step};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Deadlines are the present time plus the timeout, and that sum must not overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
/// Stands for the kubelet's root in a command line.
const ROOT_PLACEHOLDER: &str = "{root}";

/// Tests that each plugin of a command registers, does its work, and registers again after whatever
/// happens to it on a node.
///
/// In a test of your plugin's crate:
///
/// ```no_run
/// use nodeplug_diagnose::check::Check;
///
/// # let program = "";
/// // The program is `env!("CARGO_BIN_EXE_my-plugin")`.
/// let check = Check::in_temporary_root([program, "--dir", "{root}/device-plugins"]);
/// let report = check.strict(true).run_in_test()?;
/// assert!(report.is_success(), "{report}");
/// # Ok::<(), nodeplug_diagnose::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Check {
    /// `None` for a temporary one.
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
    /// Tests the plugins that `command` starts, which have to take `root` for the kubelet's root.
    /// `{root}` in the command stands for it.
    ///
    /// `root` must be an absolute path, and should be a directory made for the purpose: the check
    /// deletes sockets in it, as a kubelet does.
    pub fn new(
        root: impl Into<PathBuf>,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            root: Some(root.into()),
            ..Self::in_temporary_root(command)
        }
    }

    /// Like [`new`](Self::new), with a root that is made for the check and removed after it. It is
    /// kept if a driver leaves a mount in it.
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

    /// Runs the plugin in a container, with the command as the arguments after the image's name.
    /// The container has the root at its own path, and at `/var/lib/kubelet`.
    pub fn image(mut self, image: Image) -> Self {
        self.image = Some(image);
        self
    }

    /// Checks the CSI driver that serves on this socket, and needs no registrar. `{root}` stands
    /// for the root.
    pub fn csi_endpoint(mut self, socket: impl Into<String>) -> Self {
        self.csi_endpoint = Some(socket.into());
        self
    }

    /// Requires this many plugins. By default the check goes on once no further one has come for
    /// a second.
    pub fn plugins(mut self, count: usize) -> Self {
        self.inputs.plugin_count = Some(count);
        self
    }

    /// Also takes a real volume through each CSI driver. That mostly needs root.
    pub fn volumes(mut self, volumes: Volumes) -> Self {
        self.inputs.volumes = Some(volumes);
        self
    }

    /// Also has each DRA driver prepare and unprepare this claim, which it has to know.
    pub fn claim(mut self, namespace: &str, name: &str, uid: &str) -> Self {
        self.inputs.claims.push(Claim {
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        });
        self
    }

    /// Runs this case, and no others but those that are named in the same way. A failure in the
    /// handshake is still reported.
    pub fn only(mut self, case: impl Into<String>) -> Self {
        self.selection.only.insert(case.into());
        self
    }

    /// Keeps this case from counting against the plugin. It still runs, and shows its verdict.
    /// A failed handshake counts all the same, since no other case runs after it.
    pub fn allow(mut self, case: impl Into<String>) -> Self {
        self.selection.allowed.insert(case.into());
        self
    }

    /// Whether a warning or a skipped case counts as a failure does. By default it does not.
    pub fn strict(mut self, is_strict: bool) -> Self {
        self.selection.is_strict = is_strict;
        self
    }

    /// The absolute path of the directory in which to serve `kubelet.sock`. The default is
    /// `device-plugins` in the root.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.device_plugin_dir = Some(dir.into());
        self
    }

    /// How long the plugin may take to start, and to do each thing that it must. The default is
    /// 10 s, and anything over an hour counts as an hour.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_TIMEOUT);
        self
    }

    /// Runs the cases, unless `interrupt` completes first. Either way, all of the plugin's
    /// processes have ended when it returns, and the volume and the claims that it has tried are
    /// undone.
    ///
    /// **This needs a process of its own.** So that nothing which the plugin starts outlives it, it
    /// makes this process a child subreaper, and kills *all* of its children. Beside other tests,
    /// use [`run_in_test`](Self::run_in_test).
    ///
    /// Dropping the future kills the plugin's process groups, but not a process that has left its
    /// group. Use `interrupt` to stop early.
    ///
    /// # Errors
    ///
    /// A plugin that fails a case or exits is no error: see the [`Report`].
    ///
    /// - [`RootInUse`](crate::ErrorKind::RootInUse): a kubelet or a plugin is serving in the root.
    /// - [`CannotStart`](crate::ErrorKind::CannotStart): the command is empty or cannot be run, or
    ///   no case has a name that was given.
    /// - [`Interrupted`](crate::ErrorKind::Interrupted): `interrupt` has completed.
    /// - [`System`](crate::ErrorKind::System): a directory, a socket or a pipe cannot be made.
    pub async fn run(self, interrupt: impl Future<Output = ()>) -> Result<Report, Error> {
        Ok(self.run_with(Offspring::AllChildren, interrupt).await?)
    }

    /// Runs the cases on a thread of its own, and blocks until they have ended.
    ///
    /// Any number of these may run at once, and other children of this process are left alone. It
    /// finds the plugin's daemons by the variable `NODEPLUG_CHECK`, so it misses one that clears
    /// its environment.
    ///
    /// # Errors
    ///
    /// Those of [`run`](Self::run).
    pub fn run_in_test(self) -> Result<Report, Error> {
        let offspring = Offspring::Marked(format!("{:016x}", fastrand::u64(..)));
        // The caller may be inside a runtime of its own, which cannot be blocked on.
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime
                .map_err(Step::System)?
                .block_on(self.run_with(offspring, pending()))
        });
        Ok(thread
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }

    async fn run_with(
        self,
        offspring: Offspring,
        interrupt: impl Future<Output = ()>,
    ) -> Result<Report, Step> {
        self.selection.check_names(cases::ALL)?;
        let temporary;
        let dir = match &self.root {
            Some(dir) => std::path::absolute(dir).map_err(Step::System)?,
            None => {
                temporary = TempRoot::new().map_err(Step::System)?;
                temporary.path().to_owned()
            }
        };

        // An interrupt that has come already must keep the plugin from starting.
        let mut interrupt = pin!(interrupt);
        let mut harness = tokio::select! {
            biased;
            () = &mut interrupt => return Err(Step::Interrupted),
            harness = self.harness(dir, offspring) => harness?,
        };

        let mut report = Report::new(self.selection);
        let mut pending = Pending::default();
        let mut result = tokio::select! {
            biased;
            () = interrupt => Err(Step::Interrupted),
            result = cases::run(&mut harness, &self.inputs, &mut pending, &mut report) => result,
        };
        if let Some(remains) = pending.undo(&mut harness).await {
            result = Err(Step::LeftBehind(remains));
        }
        harness.instances.kill_all().await;

        result?;
        report.record_unrun(cases::ALL);
        report.set_output(harness.take_last_output());
        Ok(report)
    }

    /// Starts the kubelet, but not yet the plugin.
    async fn harness(&self, dir: PathBuf, offspring: Offspring) -> Result<Harness, Step> {
        let dir_text = dir.to_string_lossy().into_owned();
        let fill_in = |text: &String| text.replace(ROOT_PLACEHOLDER, &dir_text);

        let mut root = Root::at(dir);
        if let Some(dir) = &self.device_plugin_dir {
            root.device_plugins = std::path::absolute(dir).map_err(Step::System)?;
        }
        root.is_in_container = self.image.is_some();
        if let Some(socket) = &self.csi_endpoint {
            let socket = root.outside_container(fill_in(socket));
            root.csi_endpoint = Some(std::path::absolute(socket).map_err(Step::System)?);
        }

        let mut command = self.command.clone();
        if let Some(image) = &self.image {
            command = image.command(root.dir(), &command, self.inputs.volumes.is_some())?;
            image.pull_if_missing().await?;
        }
        let instances = Instances::new(command.iter().map(fill_in).collect(), offspring);
        Ok(Harness::new(
            Kubelet::start(root, self.timeout)?,
            instances,
            self.timeout,
        ))
    }
}
