//! Locates, installs, checks and runs a driver's executable.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_wire::names::check_qualified_name;

use super::error::{Error, Problem};
use super::redact::Secrets;
use super::reply::Reply;
use super::{install, process, runnable};
use crate::runtime::may_log;

/// The deadline for `init`. It is short, because `init` has very little to do, and the first scan
/// waits for it.
const INIT_DEADLINE: Duration = Duration::from_secs(10);
/// The deadline for the other calls, which may have to attach or format a disk.
const CALL_DEADLINE: Duration = Duration::from_secs(600);

/// The location of a driver's executable, which may not exist yet. Use it to install, check or run
/// the driver.
///
/// ```no_run
/// use nodeplug::flex::Executable;
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let executable = Executable::new("/var/lib/agent/volumeplugins", "example.com/nfs")?;
/// executable.install(std::fs::File::open("nfs.sh")?)?;
///
/// let reply = executable.call("init", &[]).await?;
/// println!("{:?}", reply.capabilities());
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Executable {
    name: String,
    path: PathBuf,
    deadline: Option<Duration>,
}

impl Executable {
    /// Locates the driver `vendor/driver`, or just `driver`, in the plugin directory `dir`.
    ///
    /// # Errors
    ///
    /// Fails if `name` is not a Kubernetes qualified name. This ensures that the path cannot escape
    /// from `dir`.
    pub fn new(dir: impl AsRef<Path>, name: &str) -> Result<Self, Error> {
        let dir = dir.as_ref();
        if let Err(error) = check_qualified_name(name, "driver name") {
            return Err(Error::new(dir, Problem::InvalidName(error)));
        }
        let dir_name = name.replace('/', "~");
        let file_name = name.rsplit('/').next().unwrap_or(name);
        Ok(Self {
            name: name.into(),
            path: dir.join(dir_name).join(file_name),
            deadline: None,
        })
    }

    /// Sets the deadline of every call. The default is 10 s for `init` and 10 minutes for the other
    /// calls.
    #[must_use]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// The driver's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path of the driver's executable.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Installs or upgrades the driver atomically, so that a partly written file is never run. This
    /// does blocking I/O.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be written, or if `content` is neither an ELF binary nor a script
    /// with a valid `#!` line. Invalid content does not replace an installed driver.
    pub fn install(&self, content: impl Read) -> Result<(), Error> {
        install::install(&self.path, content).map_err(|problem| self.error(problem))
    }

    /// Checks for problems that would prevent the file from running, without running it. A script's
    /// interpreter is looked up under `root`. This does blocking I/O.
    ///
    /// # Errors
    ///
    /// Returns the first problem found, with a message that says how to fix it.
    pub fn check(&self, root: &Path) -> Result<(), Error> {
        runnable::check(&self.path, root).map_err(|problem| self.error(problem))
    }

    /// Runs the driver with any call name and arguments. The arguments are passed as they are,
    /// without a shell. For typed calls, use [`Driver`](super::Driver).
    ///
    /// At the deadline, or if the future is dropped, the driver's whole process group is killed.
    /// Otherwise the call ends when the driver exits, and any daemon that it started keeps running.
    ///
    /// # Errors
    ///
    /// Fails if the driver cannot be run, exceeds its deadline, replies `Failure`, or prints no
    /// valid reply. [`Error::kind`] distinguishes these cases. `Not supported` is not an error.
    ///
    /// The driver is not run if its executable, its directory or the plugin directory is
    /// world-writable.
    pub async fn call(&self, call: &str, args: &[OsString]) -> Result<Reply, Error> {
        self.check_before_call().await?;
        let secrets = Secrets::from_arguments(args);

        let output = match process::run(&self.path, call, args, self.call_deadline(call)).await {
            Ok(output) => output,
            Err(error) => {
                let stderr = String::from_utf8_lossy(&error.stderr);
                if let Some(stderr_tail) = secrets.redacted_tail(&stderr) {
                    self.log_stderr(call, &stderr_tail);
                }
                return Err(self.error(error.problem));
            }
        };

        let reply = Reply::parse(&output, &secrets).map_err(|error| {
            let call = call.to_owned();
            self.error(Problem::Reply { call, error })
        })?;
        if let Some(stderr_tail) = reply.noise() {
            self.log_stderr(call, stderr_tail);
        }
        Ok(reply)
    }

    pub(super) async fn check_before_call(&self) -> Result<(), Error> {
        let path = self.path.clone();
        let check = move || {
            runnable::check(&path, Path::new("/"))?;
            Ok(runnable::check_permissions(&path)?)
        };
        let checked = disk::run(&self.path, check).await.map_err(Problem::Read);
        checked.flatten().map_err(|problem| self.error(problem))
    }

    fn call_deadline(&self, call: &str) -> Duration {
        match self.deadline {
            Some(deadline) => deadline,
            None if call == "init" => INIT_DEADLINE,
            None => CALL_DEADLINE,
        }
    }

    fn log_stderr(&self, call: &str, text: &str) {
        if !may_log(&self.name) {
            return;
        }
        tracing::warn!(
            name = self.name,
            call,
            text,
            "the driver wrote to standard error"
        );
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        Error::new(&self.path, problem)
    }
}
