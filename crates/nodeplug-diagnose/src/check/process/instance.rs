//! The plugin's processes, none of which outlives the check.

use std::collections::VecDeque;
use std::fs;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Context;
use nodeplug_wire::text::printable;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::CouldNotLook;

const KEPT_BYTES: usize = 8 << 10;
const KEPT_LINES: usize = 10;
const POLL: Duration = Duration::from_millis(5);

/// One start of the command, as a process group. Dropping it kills the group.
pub(crate) struct Instance {
    child: Child,
    /// Forgotten once the group is seen to be empty, since its number may then be reused.
    group: Option<Pid>,
    output: Arc<Mutex<VecDeque<u8>>>,
    _reader: AbortOnDropHandle<()>,
}

impl Instance {
    pub(crate) fn start(command: &[String]) -> anyhow::Result<Self> {
        // Whatever the plugin orphans becomes our child, so that it can be found and ended.
        process::set_child_subreaper(Some(process::getpid()))?;
        let (program, args) = command.split_first().context("the command is empty")?;
        let (writer, mut reader) = pipe::pipe()?;
        let writer = writer.into_blocking_fd()?;
        let child = Command::new(program)
            .args(args)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .process_group(0)
            .spawn();
        let child = child.with_context(|| CouldNotLook(format!("cannot start {program}")))?;
        let output = Arc::new(Mutex::new(VecDeque::new()));
        let kept = output.clone();
        let reader = tokio::spawn(async move {
            let mut chunk = vec![0; KEPT_BYTES];
            while let Ok(count @ 1..) = reader.read(&mut chunk).await {
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                kept.extend(&chunk[..count]);
                let excess = kept.len().saturating_sub(KEPT_BYTES);
                kept.drain(..excess);
            }
        });
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self {
            child,
            group,
            output,
            _reader: AbortOnDropHandle::new(reader),
        })
    }

    /// Set once the whole group has ended. A wrapper may exit and leave the plugin running.
    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().ok()??;
        while self.group.is_some_and(|group| {
            matches!(process::waitpgid(group, WaitOptions::NOHANG), Ok(Some(_)))
        }) {}
        self.group
            .take_if(|group| process::test_kill_process_group(*group).is_err());
        self.group.is_none().then_some(status)
    }

    /// Signals the group, and says whether it has ended in time.
    pub(crate) async fn stop(&mut self, signal: Signal, deadline: Duration) -> bool {
        self.signal(signal);
        let ended = async {
            while self.exit_status().is_none() {
                sleep(POLL).await;
            }
        };
        timeout(deadline, ended).await.is_ok()
    }

    fn signal(&self, signal: Signal) {
        // The group may have ended by itself.
        let _ = self
            .group
            .map(|group| process::kill_process_group(group, signal));
    }

    pub(crate) fn last_lines(&self) -> Vec<String> {
        let bytes = Vec::from(
            self.output
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone(),
        );
        let lines: Vec<_> = String::from_utf8_lossy(&bytes)
            .lines()
            .map(printable)
            .collect();
        lines[lines.len().saturating_sub(KEPT_LINES)..].to_vec()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

/// Kills and reaps all of our children: those that left their group, and then theirs.
pub async fn end_strays() {
    let own = process::getpid().as_raw_pid().to_string();
    let child = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let is_ours = stat.rsplit_once(") ")?.1.split(' ').nth(1)? == own;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?).filter(|_| is_ours)
    };
    for _ in 0..1000 {
        let children: Vec<_> = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(child)
            .collect();
        if children.is_empty() {
            return;
        }
        for child in children {
            // It may have ended, or been reaped, just now.
            let _ = (
                process::kill_process(child, Signal::KILL),
                process::waitpid(Some(child), WaitOptions::NOHANG),
            );
        }
        sleep(POLL).await;
    }
}
