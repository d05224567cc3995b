//! Lists the Flexvolume drivers, and tests whether each one can be run.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use nodeplug::flex::Executable;
use nodeplug_util::disk;
use nodeplug_util::disk::{Gap, Walk, WalkEvent};
use nodeplug_util::text::with_causes;
use rustix::io::Errno;

use super::activity::Activity;
use super::locate::{DEFAULT_VOLUME_PLUGINS, LocalNode};
use super::socket_probe;
use crate::doctor::facts::UnreadFact;
use crate::doctor::facts::host::{FlexDriver, FlexState, HostFacts, HungPath, UnwatchedFlexDriver};

/// The deadline for `init`. It is short enough for the examination of a node to end within 5 s.
const INIT_DEADLINE: Duration = Duration::from_secs(3);

/// Where distributions, and the installers of drivers, expect the kubelet's Flexvolume directory.
const WELL_KNOWN_DIRS: [&str; 5] = [
    DEFAULT_VOLUME_PLUGINS,
    "/var/lib/kubelet/volumeplugins",
    "/home/kubernetes/flexvolume",
    "/etc/kubernetes/volumeplugins",
    "/opt/libexec/kubernetes/kubelet-plugins/volume/exec",
];

/// What is wrong with a driver.
#[derive(Debug, thiserror::Error)]
enum DriverError {
    #[error(transparent)]
    CannotRun(#[from] nodeplug::flex::Error),
    #[error("{error}")]
    Hangs { path: PathBuf, error: io::Error },
    #[error("init answered Not supported")]
    InitNotSupported,
    #[error("init writes to standard error, which the kubelet reads as part of the reply")]
    InitWritesToStderr,
}

/// The Flexvolume drivers of a node.
#[derive(Default)]
pub(super) struct Drivers {
    /// The name of each driver, and the result of testing it.
    results: Vec<(String, Result<TestOutcome, DriverError>)>,
    unwatched: Vec<UnwatchedFlexDriver>,
    hung: Option<HungPath>,
    unread: Vec<UnreadFact>,
}

enum TestOutcome {
    InitNotRun,
    Initialized { dir_inode: Option<u64> },
}

/// Checks each driver's executable, and also runs its `init` if `run_init` is set.
pub(super) async fn collect(node: &LocalNode, run_init: bool) -> Drivers {
    // In a debug container, `init` would see the container's file system instead of the node's, so
    // its result would prove nothing.
    let run_init = run_init && node.host_root.is_our_root();
    try_collect(node, run_init)
        .await
        .unwrap_or_else(|hung| Drivers {
            hung: Some(hung),
            ..Drivers::default()
        })
}

async fn try_collect(node: &LocalNode, run_init: bool) -> Result<Drivers, HungPath> {
    let dir_on_node = &node.dirs.volume_plugins;
    let dir = socket_probe::resolve_path(&node.kubelet_view, dir_on_node).await?;
    let (subject, dir_to_list) = (dir_on_node.clone(), dir.clone());
    let listing = disk::run(&dir, move || list_drivers(&subject, dir_to_list));
    let (names, unread) = listing
        .await
        .map_err(|error| HungPath::new(dir_on_node, error))?;

    let results = names
        .iter()
        .map(|name| test_driver(node, &dir, name, run_init));
    let (results, unwatched) = tokio::join!(join_all(results), find_unwatched(node, &names));
    Ok(Drivers {
        unwatched,
        results: names.into_iter().zip(results).collect(),
        hung: None,
        unread,
    })
}

/// Finds the drivers that are in another distribution's directory, and not among the kubelet's `names`.
async fn find_unwatched(node: &LocalNode, names: &[String]) -> Vec<UnwatchedFlexDriver> {
    // Without the kubelet's settings, its own directory is only a guess.
    if node.settings().is_none() {
        return Vec::new();
    }
    let mut dirs = BTreeSet::from(WELL_KNOWN_DIRS.map(PathBuf::from));
    dirs.insert(node.dirs.root_on_host.join("volumeplugins"));
    let listings = dirs.into_iter().map(async |dir| {
        let resolved = node.host_root.resolve_with_deadline(&dir).await.ok()?;
        let to_list = resolved.clone();
        let (found, _) = disk::run(&resolved, move || list_drivers(Path::new(""), to_list))
            .await
            .ok()?;
        let missing = found
            .into_iter()
            .filter(|name| name.contains('/') && !names.contains(name));
        Some(Vec::from_iter(missing.map(|name| UnwatchedFlexDriver {
            name,
            dir: dir.clone(),
        })))
    });
    join_all(listings)
        .await
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}

impl Drivers {
    pub(super) fn add_to(self, facts: &mut HostFacts, activity: &Activity) {
        facts.unwatched_flex_drivers = self.unwatched;
        facts.hung.extend(self.hung);
        facts.unread.extend(self.unread);
        for (name, result) in self.results {
            let state = match result {
                Ok(TestOutcome::InitNotRun) => FlexState::NotRun,
                Ok(TestOutcome::Initialized { dir_inode }) => FlexState::Initialized {
                    is_watched: dir_inode.and_then(|inode| activity.watches(inode)),
                },
                Err(DriverError::Hangs { path, error }) => {
                    facts.hung.push(HungPath::new(&path, error));
                    continue;
                }
                Err(error) => FlexState::Broken(with_causes(&error)),
            };
            facts.flex_drivers.push(FlexDriver { name, state });
        }
    }
}

/// Lists the drivers. Each subdirectory is one driver, and the directory `vendor~driver` contains
/// the driver `vendor/driver`.
#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
fn list_drivers(dir_on_node: &Path, dir: PathBuf) -> (Vec<String>, Vec<UnreadFact>) {
    let subject = dir_on_node.display();
    let top_level = Walk {
        max_depth: 0,
        ..Walk::default()
    };

    let mut names = Vec::new();
    let mut unread = Vec::new();
    top_level.run(&[dir], |event| match event {
        WalkEvent::Entry(path, file_type) if file_type.is_dir() => {
            let dir_name = path.file_name().unwrap_or_default().to_string_lossy();
            names.push(dir_name.replace('~', "/"));
        }
        // Most nodes have no Flexvolume directory. Report a missing directory only if another kind
        // of file exists at its path.
        WalkEvent::Gap(Gap::MissingRoot(path)) if path.exists() => {
            unread.push(UnreadFact::optional(
                &subject,
                io::Error::from(Errno::NOTDIR),
            ));
        }
        WalkEvent::Gap(Gap::Unreadable(_, error)) => {
            unread.push(UnreadFact::optional(&subject, error))
        }
        WalkEvent::Gap(Gap::TooManyEntries(_)) => unread.push(UnreadFact::optional(
            &subject,
            "the directory has too many entries",
        )),
        _ => {}
    });
    (names, unread)
}

#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
async fn test_driver(
    node: &LocalNode,
    dir: &Path,
    name: &str,
    run_init: bool,
) -> Result<TestOutcome, DriverError> {
    let driver = Executable::new(dir, name)?.deadline(INIT_DEADLINE);
    let (driver_to_check, view) = (driver.clone(), node.kubelet_view.clone());
    match disk::run(driver.path(), move || driver_to_check.check(view.path())).await {
        Ok(result) => result?,
        Err(error) => {
            let path = node.dirs.volume_plugins.join(name.replace('/', "~"));
            return Err(DriverError::Hangs { path, error });
        }
    }
    if !run_init {
        return Ok(TestOutcome::InitNotRun);
    }

    let reply = driver.call("init", &[]).await?;
    if !reply.is_supported() {
        return Err(DriverError::InitNotSupported);
    }
    if reply.noise().is_some() {
        return Err(DriverError::InitWritesToStderr);
    }
    let driver_dir = disk::metadata(&dir.join(name.replace('/', "~"))).await;
    let dir_inode = driver_dir.ok().map(|metadata| metadata.ino());
    Ok(TestOutcome::Initialized { dir_inode })
}
