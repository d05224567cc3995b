//! Builds the command line that runs a plugin's container image.

use std::path::Path;
use std::process::Stdio;

use nodeplug_util::text::printable;
use tokio::process::Command;

use super::kubelet::DEFAULT_KUBELET_ROOT;
use super::process::runs_container;
use crate::error::FailedStep;

/// A plugin's image, and how to run it. See [`Check::image`](super::Check::image).
#[derive(Debug, Clone)]
#[must_use]
pub struct Image {
    name: String,
    engine: String,
    engine_args: Vec<String>,
}

impl Image {
    /// Selects the image with this name. The image is pulled if the container engine does not have
    /// it.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            engine: "podman".into(),
            engine_args: Vec::new(),
        }
    }

    /// Sets the container engine: the name or path of `podman` (the default), `docker` or
    /// `nerdctl`.
    pub fn engine(mut self, program: impl Into<String>) -> Self {
        self.engine = program.into();
        self
    }

    /// Adds an argument to the engine's `run` command, such as `--device=/dev/fuse`.
    pub fn engine_arg(mut self, argument: impl Into<String>) -> Self {
        self.engine_args.push(argument.into());
        self
    }

    /// Returns the engine's command line. With `mounts_volumes`, the container is privileged and
    /// has bidirectional mount propagation, like a CSI driver's pod.
    pub(super) fn run_command_line(
        &self,
        root: &Path,
        arguments: &[String],
        mounts_volumes: bool,
    ) -> Result<Vec<String>, FailedStep> {
        let mut command = vec![self.engine.clone(), "run".into()];
        if !runs_container(&command) {
            return Err(FailedStep::UnknownEngine(self.engine.clone()));
        }

        let root = root.display();
        let propagation = if mounts_volumes { ":rshared" } else { "" };
        command.extend([
            "--rm".into(),
            // A real kubelet sets SELinux labels that let containers write to its directories. The
            // scripted kubelet's directories have no such labels, so turn labelling off.
            "--security-opt=label=disable".into(),
            format!("--volume={root}:{root}{propagation}"),
            format!("--volume={root}:{DEFAULT_KUBELET_ROOT}{propagation}"),
        ]);
        if mounts_volumes {
            command.push("--privileged".into());
        }

        command.extend(self.engine_args.iter().cloned());
        command.push(self.name.clone());
        command.extend(arguments.iter().cloned());
        Ok(command)
    }

    /// Pulls the image in advance, so that the pull does not count against the plugin's timeout.
    pub(super) async fn pull_if_missing(&self) -> Result<(), FailedStep> {
        let mut reason = String::new();
        for arguments in [&["image", "inspect"][..], &["pull"]] {
            let mut command = Command::new(&self.engine);
            command.args(arguments).arg(&self.name);
            let output = command
                .stdin(Stdio::null())
                .kill_on_drop(true)
                .output()
                .await;
            let output = output.map_err(|source| FailedStep::StartPlugin {
                program: self.engine.clone(),
                source,
            })?;
            if output.status.success() {
                return Ok(());
            }
            let stderr = String::from_utf8_lossy(&output.stderr);
            reason = printable(stderr.lines().last().unwrap_or_default());
        }
        let image = self.name.clone();
        Err(FailedStep::PullImage { image, reason })
    }
}
