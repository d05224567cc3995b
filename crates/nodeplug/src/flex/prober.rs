//! Watches the plugin directory, and runs a loader for each subdirectory. A loader is the task that
//! runs the `init` of one driver.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use tokio::task::JoinSet;

use super::changes;
use super::drivers::Drivers;
use super::loader::Loader;
use crate::discovery::{self, Change, Config, Scan, WantedKind};
use crate::host::Host;
use crate::registry::{Registry, Writer};

/// Finds the Flexvolume drivers in a directory, and reloads each one when it changes.
///
/// ```no_run
/// use nodeplug::flex::Prober;
///
/// # async fn example() {
/// let prober = Prober::new("/usr/libexec/kubernetes/kubelet-plugins/volume/exec");
/// let drivers = prober.drivers();
/// tokio::spawn(prober.run(std::future::pending()));
///
/// for driver in drivers.list().await {
///     println!("{} attaches: {}", driver.name(), driver.capabilities().attach());
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct Prober {
    dir: PathBuf,
    writer: Arc<Writer>,
    drivers: Drivers,
}

/// The loaders of a running prober. Dropping this stops them without reporting their drivers as
/// removed.
#[derive(Default)]
struct Loaders {
    /// A loader reports its driver as removed when its channel closes. This field is declared first
    /// so that it is dropped first, which aborts the loaders before their channels close.
    tasks: JoinSet<()>,
    by_dir_name: HashMap<OsString, changes::Sender>,
}

impl Prober {
    /// Creates a standalone prober. [`run`](Self::run) creates the directory if it is missing.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self::with_writer(Writer::with_new_registry(), dir.into())
    }

    /// Creates a prober that lists its drivers in a host's registry. That registry is not synced
    /// until both the host and the prober have run.
    pub fn with_host(host: &Host, dir: impl Into<PathBuf>) -> Self {
        Self::with_writer(Writer::new(host.registry()), dir.into())
    }

    fn with_writer(writer: Writer, dir: PathBuf) -> Self {
        Self {
            dir: std::path::absolute(&dir).unwrap_or(dir),
            drivers: Drivers::new(writer.registry().clone()),
            writer: Arc::new(writer),
        }
    }

    /// Returns the registry, which reports drivers as they are added, upgraded and removed. It also
    /// lists the error of each driver that failed to load.
    pub fn registry(&self) -> Registry {
        self.drivers.registry().clone()
    }

    /// Returns the table of loaded drivers.
    pub fn drivers(&self) -> Drivers {
        self.drivers.clone()
    }

    /// Watches the directory until `shutdown` completes. Shutting down, or dropping the future,
    /// kills any `init` that is running.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let config = Config::new(self.dir.clone(), WantedKind::Files);
        let mut reports = pin!(discovery::watch(config).take_until(shutdown));
        let mut loaders = Loaders::default();
        while let Some(report) = reports.next().await {
            for change in report.changes {
                self.handle_change(change, &mut loaders);
            }
            if let Some(scan) = report.scan {
                // Clear `is_stalled`, so that a hung plugin directory is only a warning. It must
                // not prevent a host that shares the registry from becoming synced.
                self.writer.record_scan(Scan {
                    is_stalled: false,
                    ..scan
                });
            }
            // A finished task uses memory until it is joined.
            while loaders.tasks.try_join_next().is_some() {}
        }
    }

    /// Passes a change to the loader of its directory, and starts or stops that loader if needed.
    fn handle_change(&self, change: Change, loaders: &mut Loaders) {
        let (path, is_dir) = match change {
            Change::Found(path, stamp) => (path, stamp.is_dir),
            Change::Lost(path) => (path, false),
        };
        let Ok(relative) = path.strip_prefix(&self.dir) else {
            return;
        };
        let Some(dir_name) = relative.iter().next() else {
            return;
        };
        let driver_dir = self.dir.join(dir_name);
        if path == driver_dir && !is_dir {
            loaders.by_dir_name.remove(dir_name);
        } else if path == driver_dir && !loaders.by_dir_name.contains_key(dir_name) {
            let sender = self.start_loader(dir_name, &mut loaders.tasks);
            loaders.by_dir_name.insert(dir_name.to_owned(), sender);
        }

        let Some(sender) = loaders.by_dir_name.get(dir_name) else {
            return;
        };
        // If the directory has been replaced, so has the executable in it.
        if path == driver_dir || path == driver_dir.join(executable_name(dir_name)) {
            sender.notify_executable_changed();
        } else {
            sender.notify_other_file_changed(path);
        }
    }

    fn start_loader(&self, dir_name: &OsStr, tasks: &mut JoinSet<()>) -> changes::Sender {
        let (sender, receiver) = changes::channel();
        let loader = Loader::new(
            &self.dir,
            dir_name,
            self.writer.clone(),
            self.drivers.clone(),
        );
        tasks.spawn(loader.run(receiver));
        sender
    }
}

/// The executable in `vendor~driver` is named `driver`.
fn executable_name(dir_name: &OsStr) -> String {
    let dir_name = dir_name.to_string_lossy();
    match dir_name.rsplit_once('~') {
        Some((_, driver)) => driver.to_owned(),
        None => dir_name.into_owned(),
    }
}
