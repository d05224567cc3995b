//! Running a driver once, under a deadline and with bounded output.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

use super::error::Fault;

pub(super) const MAX_OUTPUT: usize = 1 << 20;
/// A process that is stuck in the kernel, on a dead mount say, outlasts even SIGKILL.
const REAP_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Output {
    pub(super) status: ExitStatus,
    /// Each is cut at one byte over [`MAX_OUTPUT`].
    pub(super) stdout: Vec<u8>,
    pub(super) stderr: Vec<u8>,
}

/// `killed` gets the standard error of a driver that had to be killed.
pub(super) async fn run(
    path: &Path,
    call: &str,
    args: &[OsString],
    deadline: Duration,
    killed: impl FnOnce(&[u8]),
) -> Result<Output, Fault> {
    let failed = |error| Fault::Io("run", error);
    let (mut group, mut stdout, mut stderr) = spawn(path, call, args).map_err(failed)?;
    let exit = async {
        while stdout.bytes.len() <= MAX_OUTPUT {
            tokio::select! {
                status = group.0.wait() => return status.map_err(failed),
                () = stdout.read_some() => {}
                () = stderr.read_some() => {}
            }
            tokio::task::yield_now().await;
        }
        Err(Fault::Call {
            call: call.into(),
            reason: "printed over 1 MiB, and was killed".into(),
        })
    };
    let exit = tokio::time::timeout(deadline, exit).await;
    match exit.unwrap_or_else(|_| {
        Err(Fault::TimedOut {
            call: call.into(),
            deadline,
        })
    }) {
        Ok(status) => Ok(Output {
            status,
            stdout: stdout.finish(),
            stderr: whole_lines(stderr.finish()),
        }),
        Err(fault) => {
            group.kill();
            // If this gives up, Tokio reaps it later.
            let _ = tokio::time::timeout(REAP_DEADLINE, group.0.wait()).await;
            killed(&whole_lines(stderr.bytes));
            Err(fault)
        }
    }
}

/// A secret that was cut in two would no longer be recognised.
fn whole_lines(mut bytes: Vec<u8>) -> Vec<u8> {
    if bytes.len() > MAX_OUTPUT {
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').unwrap_or(0));
    }
    bytes
}

fn spawn(path: &Path, call: &str, args: &[OsString]) -> io::Result<(Group, Capture, Capture)> {
    let ((stdout, stdout_end), (stderr, stderr_end)) = (Capture::new()?, Capture::new()?);
    let mut command = Command::new(path);
    command
        .arg(call)
        .args(args)
        .stdin(Stdio::null())
        .stdout(stdout_end)
        .stderr(stderr_end)
        .process_group(0);
    // It is the host that systemd listens to.
    command.env_remove("NOTIFY_SOCKET");
    Ok((Group(command.spawn()?), stdout, stderr))
}

/// A driver and its children, killed together unless the driver has exited by itself.
struct Group(Child);

impl Group {
    fn kill(&self) {
        // A child has an ID only until it is reaped, so this cannot hit a stranger.
        if let Some(leader) = self
            .0
            .id()
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
    }
}

struct Capture {
    pipe: pipe::Receiver,
    bytes: Vec<u8>,
    ended: bool,
}

impl Capture {
    fn new() -> io::Result<(Self, Stdio)> {
        let (sender, pipe) = pipe::pipe()?;
        Ok((
            Self {
                pipe,
                bytes: Vec::new(),
                ended: false,
            },
            sender.into_blocking_fd()?.into(),
        ))
    }

    async fn read_some(&mut self) {
        if self.ended || self.pipe.readable().await.is_err() {
            return std::future::pending().await;
        }
        self.take(|pipe, buffer| pipe.try_read(buffer));
    }

    /// Returns whether there may be more to read now.
    fn take(&mut self, read: impl FnOnce(&pipe::Receiver, &mut [u8]) -> io::Result<usize>) -> bool {
        let mut buffer = [0; 16 << 10];
        match read(&self.pipe, &mut buffer) {
            Ok(count @ 1..) => self
                .bytes
                .extend_from_slice(&buffer[..count.min(MAX_OUTPUT + 1 - self.bytes.len())]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            _ => self.ended = true,
        }
        !self.ended && self.bytes.len() <= MAX_OUTPUT
    }

    /// Takes what the driver wrote before it exited, without waiting for a daemon that inherited the pipe.
    fn finish(mut self) -> Vec<u8> {
        while self.take(|pipe, buffer| Ok(rustix::io::read(pipe, buffer)?)) {}
        if !self.ended {
            // With no reader left, the daemon's next write would kill it. This reader outlives even our process.
            let drain = |pipe| {
                Command::new("cat")
                    .stdin(pipe)
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .process_group(0)
                    .spawn()
            };
            if let Err(error) = self.pipe.into_blocking_fd().and_then(drain) {
                tracing::warn!("cannot run cat to drain the output of a driver's daemon: {error}");
            }
        }
        self.bytes
    }
}
