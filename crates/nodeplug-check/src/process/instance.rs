//! One running instance of the plugin's command, as a process group or a container.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::container::{Container, runs_container};
use super::output::OutputTail;
use super::table::{Descendants, MARK_VARIABLE, is_group_running};
use crate::error::FailedStep;

/// How long an instance may take to exit after a signal.
pub(crate) const EXIT_DEADLINE: Duration = Duration::from_secs(5);
/// There is no notification when a process group becomes empty, so it has to be polled.
const POLL_PERIOD: Duration = Duration::from_millis(5);

/// A running command and its process group. Dropping it kills the group.
pub(super) struct Instance {
    child: Child,
    /// `None` once the group is known to be empty, because the kernel may then reuse its ID.
    group: Option<Pid>,
    container: Option<Container>,
    output: OutputTail,
}

impl Instance {
    pub(super) fn start(
        mut command_line: Vec<String>,
        descendants: Option<&Descendants>,
    ) -> Result<Self, FailedStep> {
        let mut container = None;
        if runs_container(&command_line) {
            container = Some(Container::assign_name(&mut command_line));
        }
        let Some((program, args)) = command_line.split_first() else {
            return Err(FailedStep::EmptyCommand);
        };

        let mut command = Command::new(program);
        command.args(args).stdin(Stdio::null()).process_group(0);
        // The report escapes control characters, so colour codes would make the output unreadable.
        command.env("NO_COLOR", "1");
        if let Some(Descendants::Marked(mark)) = descendants {
            command.env(MARK_VARIABLE, mark);
        }
        let output = capture_output(&mut command).map_err(FailedStep::System)?;
        let child = command.spawn().map_err(|source| FailedStep::StartPlugin {
            program: program.clone(),
            source,
        })?;

        Ok(Self {
            group: process_group_id(&child),
            child,
            container,
            output,
        })
    }

    /// Returns the command's exit status once every process in its group has exited. The group
    /// matters because a wrapper such as a shell may exit and leave the plugin running.
    pub(super) fn exit_status(&mut self) -> Option<ExitStatus> {
        let Ok(Some(status)) = self.child.try_wait() else {
            return None;
        };

        if let Some(group) = self.group {
            // The command's orphans may have been reparented to us, and stay in the group until we
            // reap them.
            while let Ok(Some(_)) = process::waitpgid(group, WaitOptions::NOHANG) {}
            if is_group_running(group) {
                return None;
            }
            self.group = None;
        }
        Some(status)
    }

    /// Signals the container or the process group, and returns whether it exited within
    /// [`EXIT_DEADLINE`].
    pub(super) async fn stop(&mut self, signal: Signal) -> bool {
        let has_reached_container = match &self.container {
            Some(container) => container.signal(signal).await,
            None => false,
        };
        if !has_reached_container {
            self.signal_group(signal);
        }

        let exited = async {
            while self.exit_status().is_none() {
                sleep(POLL_PERIOD).await;
            }
        };
        timeout(EXIT_DEADLINE, exited).await.is_ok()
    }

    /// Kills the instance, and removes its container if it has one.
    pub(super) async fn kill(&mut self) {
        self.stop(Signal::KILL).await;
        if let Some(container) = &mut self.container {
            container.remove().await;
        }
    }

    pub(super) fn last_lines(&self) -> Vec<String> {
        self.output.last_lines()
    }

    fn signal_group(&self, signal: Signal) {
        if let Some(group) = self.group {
            // The group may have exited already.
            let _ = process::kill_process_group(group, signal);
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
    }
}

/// Sends standard output and standard error through one pipe, so that their lines stay in order.
fn capture_output(command: &mut Command) -> io::Result<OutputTail> {
    let (writer, reader) = pipe::pipe()?;
    let writer = writer.into_blocking_fd()?;
    command.stdout(writer.try_clone()?).stderr(writer);
    Ok(OutputTail::read_from(reader))
}

/// Returns the ID of the child's process group, which equals the PID of the group's leader.
fn process_group_id(child: &Child) -> Option<Pid> {
    let id = i32::try_from(child.id()?).ok()?;
    Pid::from_raw(id)
}
