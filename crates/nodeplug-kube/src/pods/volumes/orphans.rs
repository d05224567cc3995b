//! Finds a Flexvolume driver call that is still running after the host was killed. Such a call may
//! yet mount something.
#![expect(
    clippy::disallowed_methods,
    reason = "the search runs on a blocking thread"
)]

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nodeplug_util::disk;

use crate::pods::error::Error;

/// Returns an error if a driver process is running `call` on `dir`. The caller holds the volume's
/// lock, so such a call cannot be from this host process.
pub(super) async fn check_none(call: &'static str, dir: &Path) -> Result<(), Error> {
    let owned = dir.to_owned();
    let found = disk::spawn(move || find(call, &owned)).await;
    match found.map_err(Error::retryable)? {
        None => Ok(()),
        Some(pid) => Err(Error::retryable(format!(
            "the driver's {call} call from before the host's restart is still running as process \
             {pid}; wait for it to finish, or kill it"
        ))),
    }
}

/// Returns the PID of the process that is running `call` on `dir`.
fn find(call: &str, dir: &Path) -> Option<String> {
    let wanted = [call.as_bytes(), dir.as_os_str().as_bytes()];
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        let pid = entry.file_name().to_string_lossy().into_owned();
        let stat = fs::read(entry.path().join("stat")).unwrap_or_default();
        if !is_driver_call(&pid, &String::from_utf8_lossy(&stat)) {
            continue;
        }
        let line = fs::read(entry.path().join("cmdline")).unwrap_or_default();
        let arguments: Vec<_> = line.split(|&byte| byte == 0).collect();
        if arguments.windows(2).any(|pair| pair == wanted) {
            return Some(pid);
        }
    }
    None
}

/// Returns whether a process was started the way the host starts a driver call.
///
/// Each call is the leader of a process group. A daemon that the call forks to serve the mount has
/// the same arguments, but it is either not a group leader or the leader of a whole session.
fn is_driver_call(pid: &str, stat: &str) -> bool {
    // The stat line starts with `PID (NAME) STATE PARENT GROUP SESSION`.
    let (_, after_name) = stat.rsplit_once(") ").unwrap_or_default();
    let mut fields = after_name.split(' ').skip(2);
    fields.next() == Some(pid) && fields.next() != Some(pid)
}
