//! Decides when to run one driver's `init`. Each driver has a task, so none waits for another.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::driver::Driver;
use super::drivers::Drivers;
use super::edits::{DirectoryRemoved, Receiver};
use super::error::Error;
use super::executable::Executable;
use super::own_writes::OwnWrites;
use super::reporter::Reporter;
use crate::registry::Writer;

/// A driver is loaded once its directory has been unchanged for this long, so that an install of
/// several files costs one `init`.
const QUIET_PERIOD: Duration = Duration::from_millis(10);
/// A directory that never stops changing is loaded after this long all the same.
const LONGEST_WAIT_FOR_QUIET: Duration = Duration::from_secs(1);
/// `init` may run this many times in a row, and from then on once in each [`INIT_INTERVAL`].
const INIT_BURST: u32 = 4;
const INIT_INTERVAL: Duration = Duration::from_millis(500);
/// The delay after a failure that can pass with no change on disk, and so with no event.
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Keeps the driver of one directory loaded, until that directory is removed.
pub(super) struct Loader {
    plugin_dir: PathBuf,
    driver_dir: PathBuf,
    name: String,
    reporter: Reporter,
}

impl Loader {
    /// Lists the driver as pending at once, so that the first scan waits for it.
    pub(super) fn new(
        plugin_dir: &Path,
        dir_name: &OsStr,
        writer: Arc<Writer>,
        drivers: Drivers,
    ) -> Self {
        let driver_dir = plugin_dir.join(dir_name);
        let name = dir_name.to_string_lossy().replace('~', "/");
        let shown_path = match Executable::new(plugin_dir, &name) {
            Ok(executable) => executable.path().to_owned(),
            // Loading will report the invalid name.
            Err(_) => driver_dir.clone(),
        };
        let reporter = Reporter::new(name.clone(), shown_path, writer, drivers);
        reporter.pending();
        Self {
            plugin_dir: plugin_dir.to_owned(),
            driver_dir,
            name,
            reporter,
        }
    }

    pub(super) async fn run(self, mut edits: Receiver) {
        let Err(DirectoryRemoved) = self.keep_loaded(&mut edits).await;
        self.reporter.removed();
    }

    async fn keep_loaded(&self, edits: &mut Receiver) -> Result<Infallible, DirectoryRemoved> {
        let mut rate_limit = RateLimit::new();
        let mut own_writes = OwnWrites::default();
        let mut may_interrupt = true;
        loop {
            rate_limit.wait().await;
            wait_for_quiet(edits).await?;
            rate_limit.count_run();

            let version = edits.take().executable_version;
            let result = tokio::select! {
                result = self.load() => result,
                // A hung `init` must not hold up its own fix. But every second one may finish, so
                // that a driver which is rewritten all the time still gets a result.
                () = edits.executable_replaced(version), if may_interrupt => {
                    may_interrupt = false;
                    continue;
                }
            };
            may_interrupt = true;

            match result {
                Ok(Some(driver)) => self.reporter.loaded(driver),
                Ok(None) => self.reporter.removed(),
                Err(error) => {
                    self.reporter.failed(&error);
                    if error.is_transient() {
                        sleep(RETRY_DELAY).await;
                        continue;
                    }
                }
            }
            own_writes.next_real_change(edits, version).await?;
        }
    }

    /// Gives `None` for an empty directory, whose driver has yet to be installed or is removed.
    async fn load(&self) -> Result<Option<Driver>, Error> {
        if is_empty(&self.driver_dir) {
            return Ok(None);
        }
        let executable = Executable::new(&self.plugin_dir, &self.name)?;
        Ok(Some(Driver::load(executable).await?))
    }
}

/// Whether a directory can be listed, and holds only dot files such as an installer writes first.
fn is_empty(dir: &Path) -> bool {
    let Ok(entries) = fs::read_dir(dir) else {
        return false;
    };
    let mut names = entries.flatten().map(|entry| entry.file_name());
    names.all(|name| name.as_bytes().starts_with(b"."))
}

async fn wait_for_quiet(edits: &mut Receiver) -> Result<(), DirectoryRemoved> {
    let deadline = Instant::now() + LONGEST_WAIT_FOR_QUIET;
    while let Ok(change) = timeout(QUIET_PERIOD, edits.changed()).await {
        change?;
        if Instant::now() >= deadline {
            break;
        }
    }
    Ok(())
}

/// A token bucket of [`INIT_BURST`] runs, which gains one in each [`INIT_INTERVAL`].
struct RateLimit {
    /// When the bucket is full again.
    full_at: Instant,
}

impl RateLimit {
    fn new() -> Self {
        Self {
            full_at: Instant::now(),
        }
    }

    /// Waits until the bucket holds a token.
    async fn wait(&self) {
        let refill_of_the_rest = INIT_INTERVAL * (INIT_BURST - 1);
        if let Some(allowed_at) = self.full_at.checked_sub(refill_of_the_rest) {
            sleep_until(allowed_at).await;
        }
    }

    fn count_run(&mut self) {
        self.full_at = self.full_at.max(Instant::now()) + INIT_INTERVAL;
    }
}
