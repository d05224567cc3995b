//! Finds a Flexvolume call that has outlived a killed host, and may yet mount something.
#![expect(
    clippy::disallowed_methods,
    reason = "the search runs on a thread for the disk"
)]

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nodeplug_wire::disk;

use crate::pods::error::Error;

/// Fails while a driver runs `call` on `dir`. The caller's turn rules out a call of our own.
pub(super) async fn check_none(call: &'static str, dir: &Path) -> Result<(), Error> {
    let owned = dir.to_owned();
    let found = disk::spawn(move || find(call, &owned)).await;
    match found.map_err(Error::retryable)? {
        None => Ok(()),
        Some(pid) => Err(Error::retryable(format!(
            "the driver's {call} from before the host's restart still runs, as the process {pid}; \
             wait for it, or kill it"
        ))),
    }
}

/// Gives the ID of the process.
fn find(call: &str, dir: &Path) -> Option<String> {
    let wanted = [call.as_bytes(), dir.as_os_str().as_bytes()];
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        let pid = entry.file_name().to_string_lossy().into_owned();
        let stat = fs::read(entry.path().join("stat")).unwrap_or_default();
        if !is_started_as_a_call(&pid, &String::from_utf8_lossy(&stat)) {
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

/// Each call leads a process group. What it forks to serve the mount has the same arguments, but
/// leads no group, or a whole session.
fn is_started_as_a_call(pid: &str, stat: &str) -> bool {
    // It starts `PID (NAME) STATE PARENT GROUP SESSION`.
    let (_, after_name) = stat.rsplit_once(") ").unwrap_or_default();
    let mut fields = after_name.split(' ').skip(2);
    fields.next() == Some(pid) && fields.next() != Some(pid)
}
