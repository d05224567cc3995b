//! Looks processes up in `/proc`, and kills those that have left the plugin's process group, as
//! daemons do.

use std::fs;
use std::io;
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::time::sleep;

/// Limits the kill loop to about 5 s, because a process that is stuck in the kernel cannot be
/// killed.
const MAX_ROUNDS: usize = 1000;
const ROUND_PERIOD: Duration = Duration::from_millis(5);

/// The environment variable that marks the plugin's processes when the check shares its process
/// with other code.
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
    pub(super) fn prepare(&self) -> io::Result<()> {
        if let Self::AllChildren = self {
            // The plugin's orphans are then reparented to us instead of to init.
            process::set_child_subreaper(Some(process::getpid()))?;
        }
        Ok(())
    }

    /// Kills all descendants. A process may start another just before it dies, so this repeats
    /// until none is left.
    pub(super) async fn kill_all(&self) {
        for _ in 0..MAX_ROUNDS {
            let found: Vec<_> = all_pids().filter(|&pid| self.includes(pid)).collect();
            if found.is_empty() {
                return;
            }
            for pid in found {
                // It may have ended, or been reaped, since it was listed.
                let _ = process::kill_process(pid, Signal::KILL);
                let _ = process::waitpid(Some(pid), WaitOptions::NOHANG);
            }
            sleep(ROUND_PERIOD).await;
        }
    }

    fn includes(&self, pid: Pid) -> bool {
        match self {
            Self::AllChildren => {
                Stat::of(pid).is_some_and(|stat| stat.parent == Some(process::getpid()))
            }
            Self::Marked(mark) => {
                let entry = format!("{MARK_VARIABLE}={mark}");
                let environment = read(pid, "environ").unwrap_or_default();
                environment.split('\0').any(|one| one == entry)
            }
        }
    }
}

/// Returns whether a process is running. A zombie does not count as running.
pub(crate) fn is_running(pid: Pid) -> bool {
    Stat::of(pid).is_some_and(|stat| !stat.has_ended)
}

pub(super) fn is_group_running(group: Pid) -> bool {
    let mut stats = all_pids().filter_map(Stat::of);
    stats.any(|stat| stat.group == Some(group) && !stat.has_ended)
}

/// Returns the file name of the program that a process runs.
pub(crate) fn program_of(pid: Pid) -> Option<String> {
    let arguments = read(pid, "cmdline")?;
    let path = arguments.split('\0').next()?;
    path.rsplit('/').next().map(String::from)
}

fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| parse_pid(&entry.file_name().to_string_lossy()))
}

fn read(pid: Pid, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[derive(Debug, PartialEq, Eq)]
struct Stat {
    has_ended: bool,
    parent: Option<Pid>,
    group: Option<Pid>,
}

impl Stat {
    fn of(pid: Pid) -> Option<Self> {
        Self::parse(&read(pid, "stat")?)
    }

    /// Parses `/proc/PID/stat`. The line starts with `PID (NAME) STATE PARENT GROUP`, and its 20th
    /// field is the number of threads.
    fn parse(stat: &str) -> Option<Self> {
        // The name may itself contain spaces and parentheses.
        let (_, after_name) = stat.rsplit_once(") ")?;
        let fields: Vec<_> = after_name.split(' ').collect();
        // The main thread may exit before the other threads, which keep the sockets open.
        let has_other_threads = fields.get(17).is_some_and(|&count| count != "1");
        Some(Self {
            has_ended: matches!(*fields.first()?, "Z" | "X") && !has_other_threads,
            parent: parse_pid(fields.get(1)?),
            group: parse_pid(fields.get(2)?),
        })
    }
}

fn parse_pid(text: &str) -> Option<Pid> {
    let number: u32 = text.parse().ok()?;
    Pid::from_raw(number.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_spaces_and_parentheses_is_parsed() {
        let expected = Stat {
            has_ended: true,
            parent: Pid::from_raw(34),
            group: Pid::from_raw(12),
        };
        assert_eq!(Stat::parse("12 (a) S 99 (b) Z 34 12 12"), Some(expected));
    }

    #[test]
    fn the_first_process_has_no_parent() {
        assert_eq!(Stat::parse("1 (init) S 0 1 1").unwrap().parent, None);
    }
}
