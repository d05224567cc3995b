//! Finds Flexvolume drivers that the kubelet cannot run.
//!
//! Code: `flex-driver-broken`.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use nodeplug::flex::{Executable, PLUGIN_TYPE};
use nodeplug_util::disk;
use nodeplug_util::disk::{Gap, Walk, WalkEvent};
use nodeplug_util::text::with_causes;
use rustix::io::Errno;

use super::hung;
use crate::doctor::facts::node::Node;
use crate::doctor::facts::plugin::{Plugin, SocketFile};
use crate::doctor::report::{Finding, Report};
use crate::doctor::shell::quote;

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

/// Checks each driver's executable, and also runs its `init` if `run_init` is set. Returns the
/// drivers whose `init` succeeded.
pub(crate) async fn check(node: &Node, run_init: bool, report: &mut Report) -> Vec<Plugin> {
    // In a debug container a driver would run against the wrong root, and prove nothing.
    let run_init = run_init && node.host.is_ours();

    let Some(dir) = hung::reach(&node.view, &node.volume_plugins, report).await else {
        return Vec::new();
    };
    let (subject, listed) = (node.volume_plugins.clone(), dir.clone());
    let listing = disk::run(&dir, move || {
        let mut gaps = Report::empty();
        (driver_names(&subject, listed, &mut gaps), gaps)
    });
    let names = match listing.await {
        Ok((names, gaps)) => {
            report.merge(gaps);
            names
        }
        Err(error) => {
            hung::report_hang(&node.volume_plugins, &error, report);
            return Vec::new();
        }
    };
    let results = join_all(
        names
            .iter()
            .map(|name| try_driver(node, &dir, name, run_init)),
    )
    .await;

    let mut working = Vec::new();
    for (name, result) in names.iter().zip(results) {
        match result {
            Ok(()) if run_init => {
                let dir_name = name.replace('/', "~");
                working.push(Plugin {
                    socket: node.volume_plugins.join(&dir_name),
                    plugin_type: PLUGIN_TYPE.into(),
                    name: name.clone(),
                    endpoint: SocketFile::at(&dir.join(dir_name)).await,
                    node_info: None,
                    passed_handshake: true,
                });
            }
            Ok(()) => {
                let reason = "the executable looks valid; to run init, pass --run-flex-init on \
                              the node itself";
                report.skip(format!("init of {name}"), reason);
            }
            Err(Defect::Hangs { path, error }) => hung::report_hang(&path, &error, report),
            Err(defect) => {
                let command = format!(
                    "nodeplug flex install {} FILE --volume-plugin-dir {}",
                    quote(name),
                    quote(node.volume_plugins.display())
                );
                let message = with_causes(&defect);
                let finding = Finding::error(
                    "flex-driver-broken",
                    name,
                    message,
                    "Fix the driver's executable, then run this with its path as FILE:",
                );
                report.add(finding.with_command(command).with_plugin(name));
            }
        }
    }
    working
}

/// Lists the drivers. Each subdirectory is one driver, and `vendor~driver` contains
/// `vendor/driver`.
#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
fn driver_names(on_node: &Path, dir: PathBuf, report: &mut Report) -> Vec<String> {
    let subject = on_node.display();
    let top_level = Walk {
        max_depth: 0,
        ..Walk::default()
    };

    let mut names = Vec::new();
    top_level.run(&[dir], |event| match event {
        WalkEvent::Entry(path, file_type) if file_type.is_dir() => {
            let dir_name = path.file_name().unwrap_or_default().to_string_lossy();
            names.push(dir_name.replace('~', "/"));
        }
        // Most nodes have no such directory, so report this only if another kind of file is there.
        WalkEvent::Gap(Gap::MissingRoot(path)) if path.exists() => {
            report.skip(&subject, io::Error::from(Errno::NOTDIR));
        }
        WalkEvent::Gap(Gap::Unreadable(_, error)) => report.skip(&subject, error),
        WalkEvent::Gap(Gap::TooManyEntries(_)) => {
            report.skip(&subject, "the directory has too many entries")
        }
        _ => {}
    });
    names
}

#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
async fn try_driver(node: &Node, dir: &Path, name: &str, run_init: bool) -> Result<(), Defect> {
    let driver = Executable::new(dir, name)?.deadline(INIT_DEADLINE);
    let (checked, view) = (driver.clone(), node.view.clone());
    match disk::run(driver.path(), move || checked.check(view.path())).await {
        Ok(result) => result?,
        Err(error) => {
            let path = node.volume_plugins.join(name.replace('/', "~"));
            return Err(Defect::Hangs { path, error });
        }
    }
    if !run_init {
        return Ok(());
    }

    let reply = driver.call("init", &[]).await?;
    if !reply.is_supported() {
        return Err(Defect::InitNotSupported);
    }
    if reply.noise().is_some() {
        return Err(Defect::InitWritesToStderr);
    }
    Ok(())
}
