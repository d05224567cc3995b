//! Keeps one driver loaded. Each has a task of its own, so none waits for another.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nodeplug_wire::text::printable;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::edits::{Echoes, Edits};
use super::{Driver, Drivers, Error, Executable, PLUGIN_TYPE};
use crate::registry::Writer;
use crate::runtime::lock;
use crate::{PluginStatus, State};

/// A driver is loaded once its directory has been still for this long, or else after `LONGEST_SETTLE`.
const SETTLE: Duration = Duration::from_millis(10);
const LONGEST_SETTLE: Duration = Duration::from_secs(1);
/// `init` may run `BURST` times in a row, and from then on once in each `PACE`.
const BURST: u32 = 4;
const PACE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(250);

pub(super) struct Loader {
    dir: PathBuf,
    name: String,
    generation: u64,
    writer: Arc<Writer>,
    drivers: Drivers,
}

impl Loader {
    /// Lists the driver as pending at once, so that the first scan waits for it.
    pub(super) fn new(
        plugin_dir: &Path,
        dir_name: &OsStr,
        writer: Arc<Writer>,
        drivers: Drivers,
    ) -> Self {
        let name = dir_name.to_string_lossy().replace('~', "/");
        let loader = Self {
            dir: plugin_dir.join(dir_name),
            name,
            generation: writer.next_generation(),
            writer,
            drivers,
        };
        loader.writer.put(loader.status(State::Pending));
        loader
    }

    pub(super) async fn run(self, mut edits: watch::Receiver<Edits>) {
        self.follow(&mut edits).await;
        self.publish(None);
    }

    /// Returns when the directory is gone.
    async fn follow(&self, edits: &mut watch::Receiver<Edits>) -> Option<()> {
        let (mut paced_until, mut echoes, mut interrupted) =
            (Instant::now(), Echoes::default(), false);
        loop {
            if let Some(allowed) = paced_until.checked_sub(PACE * (BURST - 1)) {
                sleep_until(allowed).await;
            }
            settle(edits).await?;
            paced_until = paced_until.max(Instant::now()) + PACE;
            let (version, _) = edits.borrow_and_update().take();
            let mut upgrades = edits.clone();
            let result = tokio::select! {
                result = self.load() => result,
                // A hung `init` does not hold up its own fix. Every second one finishes, so that a driver which is
                // rewritten all the time still has a result.
                _ = upgrades.wait_for(|edits| edits.to_executable != version), if !interrupted => {
                    interrupted = true;
                    continue;
                }
            };
            interrupted = false;
            let passing = matches!(&result, Some(Err(error)) if error.is_passing());
            self.publish(result);
            if passing {
                sleep(RETRY).await;
            } else {
                echoes.next_change(edits, version).await?;
            }
        }
    }

    /// `None` for an empty directory, which is no driver yet, or no longer one.
    async fn load(&self) -> Option<Result<Driver, Error>> {
        let is_visible = |entry: fs::DirEntry| !entry.file_name().as_bytes().starts_with(b".");
        if fs::read_dir(&self.dir).is_ok_and(|entries| !entries.flatten().any(is_visible)) {
            return None;
        }
        Some(async { Driver::load(self.executable()?).await }.await)
    }

    fn executable(&self) -> Result<Executable, Error> {
        Executable::new(self.dir.parent().unwrap_or(&self.dir), &self.name)
    }

    fn publish(&self, result: Option<Result<Driver, Error>>) {
        let mut loaded = lock(&self.drivers.loaded);
        let was_loaded = loaded
            .get(&self.name)
            .is_some_and(|(owner, _)| *owner == self.generation);
        if was_loaded {
            loaded.remove(&self.name);
        }
        match result {
            Some(Ok(driver)) => {
                let capabilities = Some(driver.capabilities());
                let status = PluginStatus {
                    active: true,
                    capabilities,
                    ..self.status(State::Registered)
                };
                loaded.insert(self.name.clone(), (self.generation, driver));
                if was_loaded {
                    self.writer.upgrade(status)
                } else {
                    self.writer.put(status)
                }
                self.writer
                    .count(|counts| counts.registrations += u64::from(!was_loaded));
                return;
            }
            Some(Err(error)) => {
                self.writer.put(PluginStatus {
                    error: Some(printable(&error.to_string())),
                    ..self.status(State::Failed)
                });
                self.writer.count(|counts| counts.failures += 1);
            }
            None => self.writer.remove(self.generation),
        }
        self.writer
            .count(|counts| counts.deregistrations += u64::from(was_loaded));
    }

    fn status(&self, state: State) -> PluginStatus {
        PluginStatus {
            generation: self.generation,
            path: self.executable().map_or_else(
                |_| self.dir.clone(),
                |executable| executable.path().to_owned(),
            ),
            kind: Some(PLUGIN_TYPE.into()),
            name: Some(printable(&self.name)),
            endpoint: None,
            versions: Vec::new(),
            state,
            active: false,
            since: SystemTime::now(),
            error: None,
            capabilities: None,
        }
    }
}

/// `None` if the directory is gone.
async fn settle(edits: &mut watch::Receiver<Edits>) -> Option<()> {
    let latest = Instant::now() + LONGEST_SETTLE;
    while let Ok(changed) = timeout(SETTLE, edits.changed()).await {
        changed.ok()?;
        if Instant::now() >= latest {
            break;
        }
    }
    Some(())
}
