//! Finds and ends the processes that have left the plugin's process group, as daemons do.

use std::fs;
use std::io;
use std::time::Duration;

use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::time::sleep;

/// A process that is stuck in the kernel does not die, so the killing ends after about 5 s.
const MAX_ROUNDS: usize = 1000;
const ROUND_PERIOD: Duration = Duration::from_millis(5);

/// Makes whatever the plugin orphans a child of ours, and not of init, so that it can be found.
pub(super) fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Kills and reaps every child of this process.
///
/// The children of each one that dies become ours, so it goes round until none is left.
pub(crate) async fn kill_all_children() {
    for _ in 0..MAX_ROUNDS {
        let children = children();
        if children.is_empty() {
            return;
        }
        for child in children {
            // It may have ended, or been reaped, since it was listed.
            let _ = process::kill_process(child, Signal::KILL);
            let _ = process::waitpid(Some(child), WaitOptions::NOHANG);
        }
        sleep(ROUND_PERIOD).await;
    }
}

fn children() -> Vec<Pid> {
    let Ok(entries) = fs::read_dir("/proc") else {
        return Vec::new();
    };

    let mut children = Vec::new();
    for entry in entries.flatten() {
        let Some(pid) = parse_pid(&entry.file_name().to_string_lossy()) else {
            continue;
        };
        let Ok(stat) = fs::read_to_string(entry.path().join("stat")) else {
            continue;
        };
        if parent_in(&stat) == Some(process::getpid()) {
            children.push(pid);
        }
    }
    children
}

/// Reads the parent from a process's `stat`, which starts `PID (NAME) STATE PARENT`.
fn parent_in(stat: &str) -> Option<Pid> {
    // The name may itself hold spaces and parentheses.
    let (_, after_name) = stat.rsplit_once(") ")?;
    parse_pid(after_name.split(' ').nth(1)?)
}

fn parse_pid(text: &str) -> Option<Pid> {
    let number: u32 = text.parse().ok()?;
    Pid::from_raw(number.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_looks_like_fields_does_not_hide_the_parent() {
        assert_eq!(parent_in("12 (a) S 99 (b) S 34 12 12"), Pid::from_raw(34));
    }

    #[test]
    fn the_first_process_has_no_parent() {
        assert_eq!(parent_in("1 (init) S 0 1 1"), None);
    }
}
