//! The command line that runs a plugin's image.

use std::path::Path;
use std::process::Stdio;

use nodeplug_wire::text::printable;
use tokio::process::Command;

use super::kubelet::USUAL_ROOT;
use super::process::runs_container;
use crate::error::Step;

/// A plugin's image, and how to run it. See [`Check::image`](super::Check::image).
#[derive(Debug, Clone)]
#[must_use]
pub struct Image {
    name: String,
    engine: String,
    engine_args: Vec<String>,
}

impl Image {
    /// The image of this name, which is pulled if the engine does not have it.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            engine: "podman".into(),
            engine_args: Vec::new(),
        }
    }

    /// The name or the path of `podman`, which is the default, or of `docker` or `nerdctl`.
    pub fn engine(mut self, program: impl Into<String>) -> Self {
        self.engine = program.into();
        self
    }

    /// Adds an argument to the engine's `run`, such as `--device=/dev/fuse`.
    pub fn engine_arg(mut self, argument: impl Into<String>) -> Self {
        self.engine_args.push(argument.into());
        self
    }

    /// `mounts_volumes` gives the container what a driver's pod has for that.
    pub(super) fn command(
        &self,
        root: &Path,
        arguments: &[String],
        mounts_volumes: bool,
    ) -> Result<Vec<String>, Step> {
        let mut command = vec![self.engine.clone(), "run".into()];
        if !runs_container(&command) {
            return Err(Step::UnknownEngine(self.engine.clone()));
        }

        let root = root.display();
        let propagation = if mounts_volumes { ":rshared" } else { "" };
        command.extend([
            "--rm".into(),
            // The kubelet labels its directories so that containers may write to them.
            "--security-opt=label=disable".into(),
            format!("--volume={root}:{root}{propagation}"),
            format!("--volume={root}:{USUAL_ROOT}{propagation}"),
        ]);
        if mounts_volumes {
            command.push("--privileged".into());
        }

        command.extend(self.engine_args.iter().cloned());
        command.push(self.name.clone());
        command.extend(arguments.iter().cloned());
        Ok(command)
    }

    /// The time that a pull takes must not count against the plugin.
    pub(super) async fn pull_if_missing(&self) -> Result<(), Step> {
        let mut reason = String::new();
        for arguments in [&["image", "inspect"][..], &["pull"]] {
            let mut command = Command::new(&self.engine);
            command.args(arguments).arg(&self.name);
            let output = command
                .stdin(Stdio::null())
                .kill_on_drop(true)
                .output()
                .await;
            let output = output.map_err(|source| Step::StartPlugin {
                program: self.engine.clone(),
                source,
            })?;
            if output.status.success() {
                return Ok(());
            }
            let errors = String::from_utf8_lossy(&output.stderr);
            reason = printable(errors.lines().last().unwrap_or_default());
        }
        let image = self.name.clone();
        Err(Step::PullImage { image, reason })
    }
}
