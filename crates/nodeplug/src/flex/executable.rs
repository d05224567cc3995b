use std::ffi::OsString;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_wire::names::check_qualified_name;
use nodeplug_wire::text::printable;

use super::error::Fault;
use super::redact::Secrets;
use super::{Error, Reply, process};

const INIT_DEADLINE: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(600);

/// The place of a driver's file, whether or not one is there.
#[derive(Debug, Clone)]
pub struct Executable {
    name: String,
    path: PathBuf,
    deadline: Option<Duration>,
}

impl Executable {
    /// Locates the driver `vendor/driver`, or just `driver`. A name that would lead out of `dir` is an error.
    pub fn new(dir: impl AsRef<Path>, name: &str) -> Result<Self, Error> {
        let dir = dir.as_ref();
        check_qualified_name(name, "driver name").map_err(|error| Error {
            path: dir.into(),
            fault: Fault::Name(error),
        })?;
        let file = name.rsplit('/').next().unwrap_or(name);
        Ok(Self {
            name: name.into(),
            path: dir.join(name.replace('/', "~")).join(file),
            deadline: None,
        })
    }

    /// Gives every call this deadline, instead of 10 s for `init` and 10 minutes for the others.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self {
            deadline: Some(deadline),
            ..self
        }
    }

    /// The driver's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its file belongs.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Installs or upgrades the driver atomically: nobody ever runs a part of it. This blocks on the disk.
    pub fn install(&self, mut content: impl Read) -> Result<(), Error> {
        let dir = self.path.parent().unwrap_or(&self.path);
        let staged = dir.join(format!(".{:08x}", fastrand::u32(..)));
        let mut write = || {
            fs::create_dir_all(dir)?;
            let mut file = OpenOptions::new()
                .write(true)
                .create_new(true)
                .open(&staged)?;
            io::copy(&mut content, &mut file)?;
            file.set_permissions(Permissions::from_mode(0o755))?;
            file.sync_all()
        };
        let install = |error| Fault::Io("install", error);
        let checked = write()
            .map_err(install)
            .and_then(|()| check_format(&staged));
        checked
            .and_then(|()| {
                fs::rename(&staged, &self.path)
                    .and_then(|()| File::open(dir)?.sync_all())
                    .map_err(install)
            })
            .map_err(|fault| {
                // There may be nothing to clean up, and a directory that holds a driver stays.
                let _ = (fs::remove_file(&staged), fs::remove_dir(dir));
                self.error(fault)
            })
    }

    /// Looks for what would keep the file from running, without running it. Its interpreter is sought under `root`.
    pub fn check(&self, root: &Path) -> Result<(), Error> {
        check_runnable(&self.path, root).map_err(|fault| self.error(fault))
    }

    /// Makes any call with literal arguments, which pass through no shell. [`Driver`](super::Driver) has typed calls.
    ///
    /// At the deadline, or if the future is dropped, the driver's whole process group is killed. Otherwise the call
    /// ends when the driver exits, and a daemon that it left lives on.
    pub async fn call(&self, call: &str, args: &[OsString]) -> Result<Reply, Error> {
        self.try_call(call, args)
            .await
            .map_err(|fault| self.error(fault))
    }

    async fn try_call(&self, call: &str, args: &[OsString]) -> Result<Reply, Fault> {
        check_runnable(&self.path, Path::new("/"))?;
        let deadline = self.deadline.unwrap_or(if call == "init" {
            INIT_DEADLINE
        } else {
            DEADLINE
        });
        let secrets = Secrets::in_arguments(args);
        let log = |noise: Option<&str>| {
            if let Some(text) = noise {
                tracing::warn!(
                    name = self.name,
                    call,
                    text,
                    "the driver wrote to standard error"
                );
            }
        };
        let log_last_words =
            |stderr: &[u8]| log(secrets.noise(&String::from_utf8_lossy(stderr)).as_deref());
        let output = process::run(&self.path, call, args, deadline, log_last_words).await?;
        let reply = Reply::parse(&output, &secrets);
        let reply = reply.map_err(|reason| Fault::Call {
            call: call.into(),
            reason,
        })?;
        log(reply.noise());
        Ok(reply)
    }

    pub(super) fn error(&self, fault: Fault) -> Error {
        Error {
            path: self.path.clone(),
            fault,
        }
    }
}

/// For most of these faults the kernel says only "no such file or directory".
fn check_runnable(path: &Path, root: &Path) -> Result<(), Fault> {
    let unfit = |reason: &str| Err(Fault::Unfit(reason.into()));
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            unfit("the file is missing; install the driver under this name")
        }
        Err(error) => Err(Fault::Io("read", error)),
        Ok(file) if !file.is_file() => {
            unfit("it is not a regular file; install the driver under this name")
        }
        Ok(file) if file.permissions().mode() & 0o111 == 0 => {
            unfit("the file is not executable; run chmod +x on it")
        }
        Ok(_) => check_format(path).and_then(|()| match interpreter(&head(path)) {
            Some(program)
                if root
                    .join(program.trim_start_matches('/'))
                    .symlink_metadata()
                    .is_err() =>
            {
                unfit(&format!(
                    "its interpreter {} is missing; install that, or change the #! line",
                    printable(&program)
                ))
            }
            _ => Ok(()),
        }),
    }
}

/// What can be judged on any machine: an installer's container may lack the node's interpreter.
fn check_format(path: &Path) -> Result<(), Fault> {
    let Some(head) = head(path) else {
        return Ok(());
    };
    let reason = match head.lines().next() {
        Some(line) if line.starts_with("\x7fELF") => return Ok(()),
        Some(line) if line.starts_with("#!") && !head[line.len()..].starts_with('\r') => {
            return Ok(());
        }
        Some(line) if line.starts_with("#!") => {
            "its #! line ends in CRLF; convert the file with dos2unix"
        }
        Some(line) if line.starts_with('\u{feff}') => {
            "a byte order mark hides its #! line; convert the file with dos2unix"
        }
        Some(_) => "it is no program and has no #! line; start it with #!/bin/sh",
        None => "the file is empty",
    };
    Err(Fault::Unfit(reason.into()))
}

/// `None` if the file cannot be read, which need not keep it from running.
fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .ok()?
        .take(256)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

fn interpreter(head: &Option<String>) -> Option<String> {
    Some(
        head.as_ref()?
            .lines()
            .next()?
            .strip_prefix("#!")?
            .split_whitespace()
            .next()?
            .to_owned(),
    )
}
