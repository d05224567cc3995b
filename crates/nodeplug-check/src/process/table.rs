//! Looks processes up in `/proc`, and kills those that have left the plugin's process group, as
//! daemons do.

use std::io;
use std::time::Duration;

use nodeplug_util::procfs::Process;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::time::sleep;

/// Limits the kill loop to about 5 s, because a process that is stuck in the kernel cannot be
/// killed.
const MAX_KILL_ROUNDS: usize = 1000;
const KILL_ROUND_PERIOD: Duration = Duration::from_millis(5);

/// The environment variable that marks the plugin's processes when the check runs in a process that
/// may have other children, such as a test binary.
pub(super) const MARK_VARIABLE: &str = "NODEPLUG_CHECK";

/// How to identify the processes that the plugin's command has started.
#[derive(Debug, Clone)]
pub(crate) enum Descendants {
    /// Every child of this process belongs to the plugin, including orphans that are reparented to
    /// us.
    AllChildren,
    /// The plugin's processes have this value in [`MARK_VARIABLE`], unless they have cleared their
    /// environment.
    Marked(String),
}

impl Descendants {
    /// Sets this process up to track the descendants. Call this before the plugin is first started.
    pub(super) fn enable_tracking(&self) -> io::Result<()> {
        if let Self::AllChildren = self {
            // The plugin's orphans are then reparented to us instead of to init.
            process::set_child_subreaper(Some(process::getpid()))?;
        }
        Ok(())
    }

    /// Kills all descendants. A process may start another process just before it dies, so this
    /// repeats until no descendant is left.
    pub(super) async fn kill_all(&self) {
        for _ in 0..MAX_KILL_ROUNDS {
            let found: Vec<_> = all_processes()
                .filter(|process| self.includes(process))
                .filter_map(|process| Pid::from_raw(process.pid()?.try_into().ok()?))
                .collect();
            if found.is_empty() {
                return;
            }
            for pid in found {
                // The process may have exited, or been reaped, since it was listed.
                let _ = process::kill_process(pid, Signal::KILL);
                let _ = process::waitpid(Some(pid), WaitOptions::NOHANG);
            }
            sleep(KILL_ROUND_PERIOD).await;
        }
    }

    fn includes(&self, process: &Process) -> bool {
        match self {
            Self::AllChildren => process
                .stat()
                .is_some_and(|stat| stat.parent == std::process::id()),
            Self::Marked(mark) => process.environment().get(MARK_VARIABLE) == Some(mark),
        }
    }
}

/// Returns whether a process is running. A zombie does not count as running.
pub(crate) fn is_running(pid: Pid) -> bool {
    let stat = Process::with_pid(pid_to_u32(pid)).stat();
    stat.is_some_and(|stat| !stat.has_exited)
}

pub(super) fn is_group_running(group: Pid) -> bool {
    let mut stats = all_processes().filter_map(|process| process.stat());
    stats.any(|stat| stat.group == pid_to_u32(group) && !stat.has_exited)
}

/// Returns the file name of the program that a process runs.
pub(crate) fn program_name(pid: Pid) -> Option<String> {
    let args = Process::with_pid(pid_to_u32(pid)).args();
    args.first()?.rsplit('/').next().map(String::from)
}

fn all_processes() -> impl Iterator<Item = Process> {
    Process::all().into_iter().flatten()
}

fn pid_to_u32(pid: Pid) -> u32 {
    pid.as_raw_pid().unsigned_abs()
}
