//! Lists the Flexvolume drivers, and tests whether each one can be run.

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
use super::calls;
use super::locate::LocalNode;
use crate::doctor::facts::Unread;
use crate::doctor::facts::host::{FlexDriver, FlexState, HostFacts, Hung};

/// Short enough for the examination of a node to end within 5 s.
const INIT_DEADLINE: Duration = Duration::from_secs(3);

/// What is wrong with a driver.
#[derive(Debug, thiserror::Error)]
enum Defect {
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
    tested: Vec<(String, Result<Tested, Defect>)>,
    hung: Option<Hung>,
    unread: Vec<Unread>,
}

enum Tested {
    NotRun,
    Initialized { dir_inode: Option<u64> },
}

/// Checks each driver's executable, and also runs its `init` if `run_init` is set.
pub(super) async fn collect(node: &LocalNode, run_init: bool) -> Drivers {
    // In a debug container, `init` would see the container's file system instead of the node's, so
    // its result would prove nothing.
    let run_init = run_init && node.host.is_ours();
    try_collect(node, run_init)
        .await
        .unwrap_or_else(|hung| Drivers {
            hung: Some(hung),
            ..Drivers::default()
        })
}

async fn try_collect(node: &LocalNode, run_init: bool) -> Result<Drivers, Hung> {
    let on_node = &node.dirs.volume_plugins;
    let dir = calls::reach(&node.view, on_node).await?;
    let (subject, listed) = (on_node.clone(), dir.clone());
    let listing = disk::run(&dir, move || driver_names(&subject, listed));
    let (names, unread) = listing.await.map_err(|error| Hung::new(on_node, error))?;

    let results = names
        .iter()
        .map(|name| try_driver(node, &dir, name, run_init));
    let results = join_all(results).await;
    Ok(Drivers {
        tested: names.into_iter().zip(results).collect(),
        hung: None,
        unread,
    })
}

impl Drivers {
    pub(super) fn add_to(self, facts: &mut HostFacts, activity: &Activity) {
        facts.hung.extend(self.hung);
        facts.unread.extend(self.unread);
        for (name, result) in self.tested {
            let state = match result {
                Ok(Tested::NotRun) => FlexState::NotRun,
                Ok(Tested::Initialized { dir_inode }) => FlexState::Initialized {
                    is_watched: dir_inode.and_then(|inode| activity.watches(inode)),
                },
                Err(Defect::Hangs { path, error }) => {
                    facts.hung.push(Hung::new(&path, error));
                    continue;
                }
                Err(defect) => FlexState::Broken(with_causes(&defect)),
            };
            facts.flex_drivers.push(FlexDriver { name, state });
        }
    }
}

/// Lists the drivers. Each subdirectory is one driver, and the directory `vendor~driver` contains
/// the driver `vendor/driver`.
#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
fn driver_names(on_node: &Path, dir: PathBuf) -> (Vec<String>, Vec<Unread>) {
    let subject = on_node.display();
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
        // Most nodes have no such directory, so report this only if another kind of file is there.
        WalkEvent::Gap(Gap::MissingRoot(path)) if path.exists() => {
            unread.push(Unread::optional(&subject, io::Error::from(Errno::NOTDIR)));
        }
        WalkEvent::Gap(Gap::Unreadable(_, error)) => unread.push(Unread::optional(&subject, error)),
        WalkEvent::Gap(Gap::TooManyEntries(_)) => unread.push(Unread::optional(
            &subject,
            "the directory has too many entries",
        )),
        _ => {}
    });
    (names, unread)
}

#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
async fn try_driver(
    node: &LocalNode,
    dir: &Path,
    name: &str,
    run_init: bool,
) -> Result<Tested, Defect> {
    let driver = Executable::new(dir, name)?.deadline(INIT_DEADLINE);
    let (checked, view) = (driver.clone(), node.view.clone());
    match disk::run(driver.path(), move || checked.check(view.path())).await {
        Ok(result) => result?,
        Err(error) => {
            let path = node.dirs.volume_plugins.join(name.replace('/', "~"));
            return Err(Defect::Hangs { path, error });
        }
    }
    if !run_init {
        return Ok(Tested::NotRun);
    }

    let reply = driver.call("init", &[]).await?;
    if !reply.is_supported() {
        return Err(Defect::InitNotSupported);
    }
    if reply.noise().is_some() {
        return Err(Defect::InitWritesToStderr);
    }
    let driver_dir = disk::metadata(&dir.join(name.replace('/', "~"))).await;
    let dir_inode = driver_dir.ok().map(|metadata| metadata.ino());
    Ok(Tested::Initialized { dir_inode })
}
