//! Finds a Flexvolume driver call that is still running after the host was killed. Such a call may
//! still mount something.

use std::ffi::OsStr;
use std::path::Path;

use nodeplug_util::disk;
use nodeplug_util::procfs::Process;

use crate::pods::error::Error;

/// Returns an error if a driver process is running `call` on `dir`. The caller holds the volume's
/// lock, so such a call cannot be from this host process.
pub(super) async fn check_not_running(call: &'static str, dir: &Path) -> Result<(), Error> {
    let owned_dir = dir.to_owned();
    let found = disk::spawn(move || find_call_pid(call, &owned_dir)).await;
    match found.map_err(Error::node)? {
        None => Ok(()),
        Some(pid) => Err(Error::node(format!(
            "the driver's {call} call from before the host's restart is still running as process \
             {pid}; wait for it to finish, or kill it"
        ))),
    }
}

/// Returns the PID of the process that is running `call` on `dir`.
fn find_call_pid(call: &str, dir: &Path) -> Option<u32> {
    let call_args = [OsStr::new(call), dir.as_os_str()];
    let mut calls = Process::all().ok()?.filter(is_driver_call);
    let found = calls.find(|process| process.args_os().windows(2).any(|pair| pair == call_args));
    found?.pid()
}

/// Returns whether a process was started the way the host starts a driver call.
///
/// Each call is the leader of a process group, but not of a session. A daemon that the call forks
/// to serve the mount has the same arguments as the call. However, the daemon either is not a group
/// leader, or is also a session leader.
fn is_driver_call(process: &Process) -> bool {
    let (Some(pid), Some(stat)) = (process.pid(), process.stat()) else {
        return false;
    };
    stat.group == pid && stat.session != pid
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_a_group_leader_with_the_calls_arguments_is_found() {
        let dir = tempfile::tempdir().unwrap();
        let start = |command: &mut Command| {
            command.args(["-c", "echo; read line", "mount"]);
            command.arg(dir.path());
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = command.spawn().unwrap();
            // The command line is empty until the program has started.
            child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
            child
        };

        let mut daemon = start(&mut Command::new("sh"));
        assert_eq!(find_call_pid("mount", dir.path()), None);

        let mut call = start(Command::new("sh").process_group(0));
        assert_eq!(find_call_pid("mount", dir.path()), Some(call.id()));
        assert_eq!(find_call_pid("unmount", dir.path()), None);

        daemon.wait().unwrap();
        call.wait().unwrap();
    }
}
