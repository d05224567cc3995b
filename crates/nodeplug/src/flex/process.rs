//! Runs a driver once, with a deadline and a limit on its output.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nodeplug_util::disk;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::capture::Capture;
use super::error::Problem;
use super::output::{MAX_OUTPUT, Output};

/// How long to wait for a killed driver to exit. A process that is stuck in the kernel, for example
/// on a dead mount, survives even `SIGKILL`.
const REAP_DEADLINE: Duration = Duration::from_secs(5);
/// The minimum time allowed for spawning, so that a very short deadline is not misreported as a
/// hung disk.
const MIN_SPAWN_DEADLINE: Duration = Duration::from_secs(2);

/// A driver could not be started, or had to be killed.
pub(super) struct RunError {
    pub(super) problem: Problem,
    /// What the driver wrote to standard error before the failure. It may contain secrets.
    pub(super) stderr: Vec<u8>,
}

/// Runs a driver until it exits. Dropping the future kills its process group.
pub(super) async fn run(
    path: &Path,
    call: &str,
    args: &[OsString],
    deadline: Duration,
) -> Result<Output, RunError> {
    // Spawning can block on the file systems of the executable and its interpreter. If the spawn
    // completes only after the deadline, the `Process` is dropped, which kills the driver.
    let (program, owned_call, owned_args) = (path.to_owned(), call.to_owned(), args.to_vec());
    let spawning = disk::run_within(deadline.max(MIN_SPAWN_DEADLINE), path, move || {
        Process::spawn(&program, &owned_call, &owned_args)
    });
    let mut process = spawning.await.flatten().map_err(|error| RunError {
        problem: Problem::Run(error),
        stderr: Vec::new(),
    })?;

    let problem = match timeout(deadline, process.wait(call)).await {
        Ok(Ok(status)) => {
            return Ok(Output {
                status,
                stdout: process.stdout.finish(),
                stderr: drop_truncated_line(process.stderr.finish()),
            });
        }
        Ok(Err(problem)) => problem,
        Err(_) => Problem::TimedOut {
            call: call.into(),
            deadline,
        },
    };

    process.group.kill();
    // If this times out, Tokio reaps the driver later.
    let _ = timeout(REAP_DEADLINE, process.group.leader.wait()).await;
    Err(RunError {
        problem,
        stderr: drop_truncated_line(process.stderr.into_partial_output()),
    })
}

/// Drops the last line of a stream that was truncated at the limit. The redactor would not
/// recognise a secret that was cut in two.
fn drop_truncated_line(mut bytes: Vec<u8>) -> Vec<u8> {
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
    #[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
    fn spawn(path: &Path, call: &str, args: &[OsString]) -> io::Result<Self> {
        let (stdout, stdout_writer) = Capture::new()?;
        let (stderr, stderr_writer) = Capture::new()?;
        let leader = Command::new(path)
            .arg(call)
            .args(args)
            .stdin(Stdio::null())
            .stdout(stdout_writer)
            .stderr(stderr_writer)
            .process_group(0)
            // Only the host may send notifications to systemd, so hide the socket from the driver.
            .env_remove("NOTIFY_SOCKET")
            .spawn()?;
        Ok(Self {
            group: ProcessGroup { leader },
            stdout,
            stderr,
        })
    }

    /// Waits for the driver to exit. Reads both streams meanwhile, because a full pipe would block
    /// the driver.
    async fn wait(&mut self, call: &str) -> Result<ExitStatus, Problem> {
        while !self.stdout.is_over_limit() {
            tokio::select! {
                status = self.group.leader.wait() => return status.map_err(Problem::Run),
                () = self.stdout.read_some() => {}
                () = self.stderr.read_some() => {}
            }
            // Yield, so that a driver that prints continuously cannot prevent the timeout.
            tokio::task::yield_now().await;
        }
        Err(Problem::TooMuchOutput { call: call.into() })
    }
}

/// A driver and its children. Dropping this kills them all, unless the driver has already exited.
struct ProcessGroup {
    leader: Child,
}

impl ProcessGroup {
    fn kill(&self) {
        // `Child::id` returns `None` once the driver has been reaped, so this cannot kill an
        // unrelated process that has reused the PID.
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
