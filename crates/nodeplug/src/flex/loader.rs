//! Decides when to run a driver's `init`. Each driver has its own task, so no driver waits for
//! another.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeplug_util::disk;
use nodeplug_util::token_bucket::TokenBucket;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::changes::{DirectoryRemoved, Receiver};
use super::driver::Driver;
use super::drivers::Drivers;
use super::error::Error;
use super::executable::Executable;
use super::reporter::Reporter;
use super::rerun_limiter::RerunLimiter;
use crate::registry::Writer;

/// A driver is loaded once its directory has been unchanged for this long, so that installing
/// several files causes only one `init`.
const QUIET_PERIOD: Duration = Duration::from_millis(10);
/// If a directory never stops changing, its driver is loaded after this long anyway.
const MAX_WAIT_FOR_QUIET: Duration = Duration::from_secs(1);
/// The rate limit for `init`: a burst of 4 runs, and then one run every 500 ms.
const INIT_BUDGET: TokenBucket = TokenBucket::new(4, Duration::from_millis(500));
/// The retry delay after a transient failure, which can clear up without any file system event.
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How often to recheck a driver that was refused because one of its paths is world-writable.
const PERMISSION_POLL_PERIOD: Duration = Duration::from_secs(1);

/// Keeps the driver of one directory loaded, until that directory is removed.
pub(super) struct Loader {
    plugin_dir: PathBuf,
    driver_dir: PathBuf,
    name: String,
    reporter: Reporter,
}

impl Loader {
    /// Creates the loader, and immediately lists the driver as pending, so that the first scan
    /// waits for it.
    pub(super) fn new(
        plugin_dir: &Path,
        dir_name: &OsStr,
        writer: Arc<Writer>,
        drivers: Drivers,
    ) -> Self {
        let driver_dir = plugin_dir.join(dir_name);
        let name = dir_name.to_string_lossy().replace('~', "/");
        let reported_path = match Executable::new(plugin_dir, &name) {
            Ok(executable) => executable.path().to_owned(),
            // Loading will report the invalid name.
            Err(_) => driver_dir.clone(),
        };
        let reporter = Reporter::new(name.clone(), reported_path, writer, drivers);
        reporter.report_pending();
        Self {
            plugin_dir: plugin_dir.to_owned(),
            driver_dir,
            name,
            reporter,
        }
    }

    pub(super) async fn run(self, mut changes: Receiver) {
        let Err(DirectoryRemoved) = self.keep_loaded(&mut changes).await;
        self.reporter.report_removed();
    }

    async fn keep_loaded(&self, changes: &mut Receiver) -> Result<Infallible, DirectoryRemoved> {
        let mut budget = INIT_BUDGET;
        let mut rerun_limiter = RerunLimiter::default();
        let mut may_interrupt = true;
        loop {
            sleep_until(budget.available_at(Instant::now().into_std()).into()).await;
            wait_for_quiet(changes).await?;
            budget.spend(1, Instant::now().into_std());

            let version = changes.take().executable_version;
            // A new executable interrupts `init`, so that a hung `init` does not delay the upgrade
            // that fixes it. The `init` after an interrupted one is allowed to finish, so that a
            // driver that is rewritten constantly still gets a result.
            let interruptible_version = if may_interrupt { Some(version) } else { None };
            let result = tokio::select! {
                // Check for removal first. Once the directory has been removed, the driver's name
                // may belong to another loader.
                biased;
                replaced = changes.wait_for_new_executable(interruptible_version) => {
                    replaced?;
                    may_interrupt = false;
                    continue;
                }
                result = self.load() => result,
            };
            may_interrupt = true;

            match result {
                Ok(Some(driver)) => self.reporter.report_loaded(driver),
                Ok(None) => self.reporter.report_removed(),
                Err(error) => {
                    self.reporter.report_failed(&error);
                    if error.is_transient() {
                        sleep(RETRY_DELAY).await;
                        continue;
                    }
                    if error.is_world_writable() {
                        tokio::select! {
                            change = changes.changed() => change?,
                            () = self.wait_until_not_world_writable() => {}
                        }
                        continue;
                    }
                }
            }
            rerun_limiter
                .wait_until_rerun_needed(changes, version)
                .await?;
        }
    }

    /// Waits until the driver's paths are no longer world-writable. This polls, because a `chmod`
    /// of a parent directory sends this loader no event.
    async fn wait_until_not_world_writable(&self) {
        let Ok(executable) = Executable::new(&self.plugin_dir, &self.name) else {
            return;
        };
        while let Err(error) = executable.check_before_call().await
            && error.is_world_writable()
        {
            sleep(PERMISSION_POLL_PERIOD).await;
        }
    }

    /// Runs `init`. Returns `None` if the directory is empty, which means that the driver is not
    /// installed yet or has been removed.
    async fn load(&self) -> Result<Option<Driver>, Error> {
        let dir = self.driver_dir.clone();
        // A hang while reading the directory is ignored here. `Driver::load` below accesses the
        // same directory, and reports the error.
        if let Ok(true) = disk::run(&self.driver_dir, move || has_only_dot_files(&dir)).await {
            return Ok(None);
        }
        let executable = Executable::new(&self.plugin_dir, &self.name)?;
        Ok(Some(Driver::load(executable).await?))
    }
}

/// Whether a directory can be listed and contains only dot files, such as an installer's temporary
/// files.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn has_only_dot_files(dir: &Path) -> bool {
    let Ok(entries) = fs::read_dir(dir) else {
        return false;
    };
    let mut names = entries.flatten().map(|entry| entry.file_name());
    names.all(|name| name.as_bytes().starts_with(b"."))
}

async fn wait_for_quiet(changes: &mut Receiver) -> Result<(), DirectoryRemoved> {
    let deadline = Instant::now() + MAX_WAIT_FOR_QUIET;
    while let Ok(change) = timeout(QUIET_PERIOD, changes.changed()).await {
        change?;
        if Instant::now() >= deadline {
            break;
        }
    }
    Ok(())
}
