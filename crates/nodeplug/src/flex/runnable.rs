//! Checks for problems that would prevent a file from running, without running it.
//!
//! For most of these problems the kernel reports only "no such file or directory" or "exec format
//! error", which does not help the person who installed the driver.
#![expect(
    clippy::disallowed_methods,
    reason = "the callers of these functions are allowed to block"
)]

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nodeplug_util::disk;
use nodeplug_util::text::printable;

use super::error::{NotRunnableError, Problem};

/// The kernel reads this many bytes of a file to decide how to run it.
const HEAD_LENGTH: u64 = 256;
const ANY_EXECUTE_BIT: u32 = 0o111;
const ELF_MAGIC: &str = "\x7fELF";
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Checks that the kernel would run the file. A script's interpreter is looked up under `root`.
pub(super) fn check(path: &Path, root: &Path) -> Result<(), Problem> {
    let metadata = match fs::metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(NotRunnableError::Missing.into());
        }
        Err(error) => return Err(Problem::Read(error)),
    };
    if !metadata.is_file() {
        return Err(NotRunnableError::NotAFile.into());
    }
    if metadata.permissions().mode() & ANY_EXECUTE_BIT == 0 {
        return Err(NotRunnableError::NotExecutable.into());
    }

    // A binary without read permission may still be executable.
    let Ok(head) = read_head(path) else {
        return Ok(());
    };
    check_head(&head)?;
    check_interpreter(&head, root)?;
    Ok(())
}

/// Fails if the executable, its directory or the plugin directory is world-writable. Any user could
/// then run code with the host's privileges. The kubelet does not check this.
pub(super) fn check_permissions(path: &Path) -> Result<(), NotRunnableError> {
    path.ancestors()
        .take(3)
        .try_for_each(disk::check_not_world_writable)
        .map_err(NotRunnableError::WorldWritable)
}

/// Runs only the checks that do not depend on the machine. The interpreter is not checked, because
/// an installer's container may lack an interpreter that the node has.
pub(super) fn check_format(path: &Path) -> Result<(), NotRunnableError> {
    match read_head(path) {
        Ok(head) => check_head(&head),
        Err(_) => Ok(()),
    }
}

fn read_head(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(HEAD_LENGTH)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn check_head(head: &str) -> Result<(), NotRunnableError> {
    if head.is_empty() {
        return Err(NotRunnableError::Empty);
    }
    if head.starts_with(ELF_MAGIC) {
        return Ok(());
    }
    if head.starts_with(BYTE_ORDER_MARK) {
        return Err(NotRunnableError::ByteOrderMark);
    }
    if !head.starts_with("#!") {
        return Err(NotRunnableError::NoShebang);
    }
    // The kernel treats the carriage return as part of the line's last word.
    if let Some((first_line, _)) = head.split_once('\n')
        && first_line.ends_with('\r')
    {
        return Err(NotRunnableError::Crlf);
    }
    Ok(())
}

fn check_interpreter(head: &str, root: &Path) -> Result<(), NotRunnableError> {
    let Some(program) = interpreter(head) else {
        return Ok(());
    };
    // The interpreter may be a symlink. Do not follow it, because an absolute target would be
    // resolved outside `root`.
    let path = root.join(program.trim_start_matches('/'));
    if path.symlink_metadata().is_err() {
        return Err(NotRunnableError::MissingInterpreter(printable(program)));
    }
    Ok(())
}

/// Returns the program that the `#!` line names.
fn interpreter(head: &str) -> Option<&str> {
    let command = head.lines().next()?.strip_prefix("#!")?;
    command.split_whitespace().next()
}
