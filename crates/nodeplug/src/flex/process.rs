//! Running a driver once, under a deadline and with bounded output.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nodeplug_wire::disk;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::capture::Capture;
use super::error::Problem;
use super::output::{MAX_OUTPUT, Output};

/// How long a killed driver is waited for. One that is stuck in the kernel, on a dead mount say,
/// outlasts even `SIGKILL`.
const REAP_DEADLINE: Duration = Duration::from_secs(5);
/// A start may take this long under any deadline, so that a short one is not blamed on the disk.
const SHORTEST_START: Duration = Duration::from_secs(2);

/// A driver could not be started, or had to be killed.
pub(super) struct RunError {
    pub(super) problem: Problem,
    /// What it had written to standard error until then. It may hold secrets.
    pub(super) stderr: Vec<u8>,
}

/// Runs a driver until it exits. Dropping the future kills its process group.
pub(super) async fn run(
    path: &Path,
    call: &str,
    args: &[OsString],
    deadline: Duration,
) -> Result<Output, RunError> {
    // Starting a program waits for its file, its interpreter and their file systems. One that
    // starts after the deadline is dropped, and so killed.
    let (program, first, rest) = (path.to_owned(), call.to_owned(), args.to_vec());
    let starting = disk::run_within(deadline.max(SHORTEST_START), path, move || {
        Process::spawn(&program, &first, &rest)
    });
    let mut process = starting.await.flatten().map_err(|error| RunError {
        problem: Problem::Run(error),
        stderr: Vec::new(),
    })?;

    let problem = match timeout(deadline, process.wait(call)).await {
        Ok(Ok(status)) => {
            return Ok(Output {
                status,
                stdout: process.stdout.finish(),
                stderr: whole_lines(process.stderr.finish()),
            });
        }
        Ok(Err(problem)) => problem,
        Err(_) => Problem::TimedOut {
            call: call.into(),
            deadline,
        },
    };

    process.group.kill();
    // If this gives up, Tokio reaps the driver later.
    let _ = timeout(REAP_DEADLINE, process.group.leader.wait()).await;
    Err(RunError {
        problem,
        stderr: whole_lines(process.stderr.abort()),
    })
}

/// Drops the last line of a stream that was cut at the limit. A secret that was cut in two would
/// not be recognised.
fn whole_lines(mut bytes: Vec<u8>) -> Vec<u8> {
    if bytes.len() > MAX_OUTPUT {
        let last_newline = bytes.iter().rposition(|&byte| byte == b'\n');
        bytes.truncate(last_newline.unwrap_or(0));
    }
    bytes
}

/// A driver that has been started.
struct Process {
    group: ProcessGroup,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    #[expect(
        clippy::disallowed_methods,
        reason = "it runs on a thread for the disk"
    )]
    fn spawn(path: &Path, call: &str, args: &[OsString]) -> io::Result<Self> {
        let (stdout, stdout_end) = Capture::new()?;
        let (stderr, stderr_end) = Capture::new()?;
        let leader = Command::new(path)
            .arg(call)
            .args(args)
            .stdin(Stdio::null())
            .stdout(stdout_end)
            .stderr(stderr_end)
            .process_group(0)
            // That socket is for the host's own messages to systemd.
            .env_remove("NOTIFY_SOCKET")
            .spawn()?;
        Ok(Self {
            group: ProcessGroup { leader },
            stdout,
            stderr,
        })
    }

    /// Waits for the driver to exit. It reads both streams meanwhile, since a full pipe would
    /// block the driver.
    async fn wait(&mut self, call: &str) -> Result<ExitStatus, Problem> {
        while !self.stdout.is_over_limit() {
            tokio::select! {
                status = self.group.leader.wait() => return status.map_err(Problem::Run),
                () = self.stdout.read_some() => {}
                () = self.stderr.read_some() => {}
            }
            // A driver that prints without pause must not keep the deadline from firing.
            tokio::task::yield_now().await;
        }
        Err(Problem::TooMuchOutput { call: call.into() })
    }
}

/// A driver and its children. Dropping it kills them all, unless the driver has exited by itself.
struct ProcessGroup {
    leader: Child,
}

impl ProcessGroup {
    fn kill(&self) {
        // A child has an ID only until it is reaped, so this cannot hit another's processes.
        let Some(id) = self.leader.id() else {
            return;
        };
        if let Ok(id) = i32::try_from(id)
            && let Some(group) = Pid::from_raw(id)
        {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
    }
}
