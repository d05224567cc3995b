use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::edits::Edits;
use super::loader::Loader;
use super::{Driver, PLUGIN_TYPE};
use crate::discovery::{self, Change, Config, Target};
use crate::registry::Writer;
use crate::runtime::lock;
use crate::{Host, Registry};

/// Finds the drivers in a directory, and loads each again when it changes.
#[derive(Debug)]
pub struct Prober {
    dir: PathBuf,
    writer: Arc<Writer>,
    drivers: Drivers,
}

impl Prober {
    /// A prober on its own. The directory is made when it runs.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self::with_registry(Registry::new(), dir.into())
    }

    /// A prober whose drivers are listed in a host's registry, which is not synced until both have run.
    pub fn beside(host: &Host, dir: impl Into<PathBuf>) -> Self {
        Self::with_registry(host.registry(), dir.into())
    }

    fn with_registry(registry: Registry, dir: PathBuf) -> Self {
        let drivers = Drivers {
            loaded: Arc::default(),
            registry: registry.clone(),
        };
        Self {
            dir: std::path::absolute(&dir).unwrap_or(dir),
            writer: Arc::new(Writer::new(registry)),
            drivers,
        }
    }

    /// Reports drivers as they are added, upgraded and removed, and why one failed.
    pub fn registry(&self) -> Registry {
        self.drivers.registry.clone()
    }

    /// The drivers that are loaded.
    pub fn drivers(&self) -> Drivers {
        self.drivers.clone()
    }

    /// Probes until `shutdown` completes. That, or dropping the future, kills any `init` that is running.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let mut reports = discovery::watch(Config::new(self.dir.clone(), Target::Files))
            .take_until(Box::pin(shutdown));
        let mut edits = HashMap::new();
        let mut loaders = JoinSet::new();
        while let Some(report) = reports.next().await {
            for change in report.changes {
                self.route(change, &mut edits, &mut loaders);
            }
            if let Some(scan) = report.scan {
                self.writer.scanned(scan);
            }
            while loaders.try_join_next().is_some() {}
        }
    }

    /// Passes a change to the loader of the driver directory that it is in.
    fn route(
        &self,
        change: Change,
        edits: &mut HashMap<OsString, watch::Sender<Edits>>,
        loaders: &mut JoinSet<()>,
    ) {
        let (Change::Found(path, _) | Change::Lost(path)) = &change;
        let Some(name) = path
            .strip_prefix(&self.dir)
            .ok()
            .and_then(|below| below.iter().next())
        else {
            return;
        };
        let dir = self.dir.join(name);
        if !dir
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir())
        {
            return drop(edits.remove(name));
        }
        let sender = edits.entry(name.to_owned()).or_insert_with(|| {
            let (sender, receiver) = watch::channel(Edits::default());
            loaders.spawn(
                Loader::new(&self.dir, name, self.writer.clone(), self.drivers.clone())
                    .run(receiver),
            );
            sender
        });
        let is_executable = path.parent() == Some(&dir)
            && path.file_name() == name.to_string_lossy().rsplit('~').next().map(AsRef::as_ref);
        sender.send_modify(|edits| {
            if is_executable || *path == dir {
                edits.to_executable += 1
            } else {
                edits.add_other(path.clone())
            }
        });
    }
}

/// The drivers that a [`Prober`] has loaded. Clones are cheap, and dropping a future has no effect.
#[derive(Debug, Clone)]
pub struct Drivers {
    /// Each with the generation of its loader, since a directory can go and come back at once.
    pub(super) loaded: Arc<Mutex<BTreeMap<String, (u64, Driver)>>>,
    registry: Registry,
}

impl Drivers {
    /// The driver of this name. It waits for the first scan rather than say too early that there is none.
    ///
    /// Look a driver up for each operation: one that is kept has the capabilities of its own `init`.
    pub async fn get(&self, name: &str) -> Option<Driver> {
        self.registry.active(PLUGIN_TYPE, name).await?;
        lock(&self.loaded)
            .get(name)
            .map(|(_, driver)| driver.clone())
    }

    /// Every driver, ordered by name, once the first scan is done.
    pub async fn list(&self) -> Vec<Driver> {
        self.registry.synced().await;
        lock(&self.loaded)
            .values()
            .map(|(_, driver)| driver.clone())
            .collect()
    }
}
