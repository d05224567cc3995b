//! Finds Flexvolume drivers that the kubelet cannot run.
//!
//! Code: `flex-driver-broken`.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use nodeplug::flex::{Executable, PLUGIN_TYPE};
use nodeplug::{Gap, Walk, WalkEvent};
use rustix::io::Errno;

use crate::doctor::facts::node::Node;
use crate::doctor::report::Report;

/// Short enough for the examination of a node to end within 5 s.
const INIT_DEADLINE: Duration = Duration::from_secs(3);

/// What is wrong with a driver.
#[derive(Debug, thiserror::Error)]
enum Defect {
    #[error(transparent)]
    CannotRun(#[from] nodeplug::flex::Error),
    #[error("init answered Not supported")]
    InitNotSupported,
    #[error("init writes to standard error, and the kubelet reads that as a part of the reply")]
    InitWritesToStderr,
}

/// Looks at each driver's file, and also runs its `init` if `run_init` is set.
pub(crate) async fn check(node: &Node, run_init: bool) -> Report {
    // In a debug container a driver would run against the wrong root, and prove nothing.
    let run_init = run_init && node.host.is_ours();

    let mut report = Report::default();
    let names = driver_names(node, &mut report);
    let results = join_all(names.iter().map(|name| try_driver(node, name, run_init))).await;

    for (name, result) in names.iter().zip(results) {
        match result {
            Ok(()) if run_init => {
                let dir = node.volume_plugins.join(name.replace('/', "~"));
                report.add_healthy(PLUGIN_TYPE, name, dir.display());
            }
            Ok(()) => {
                let reason = "its file looks sound; --run-flex-init on the node itself runs it";
                report.skip(format!("init of {name}"), reason);
            }
            Err(defect) => {
                let fix = format!(
                    "Mend the file, then: nodeplug flex install {name} FILE --volume-plugin-dir {}",
                    node.volume_plugins.display()
                );
                report.error("flex-driver-broken", name, defect, fix);
            }
        }
    }
    report
}

/// Each directory is a driver, and `vendor~driver` is the directory of `vendor/driver`.
fn driver_names(node: &Node, report: &mut Report) -> Vec<String> {
    let subject = node.volume_plugins.display();
    let top_level = Walk {
        max_depth: 0,
        ..Walk::default()
    };

    let mut names = Vec::new();
    let dir = node.host.resolve(&node.volume_plugins);
    top_level.run(&[dir], |event| match event {
        WalkEvent::Entry(path, file_type) if file_type.is_dir() => {
            let dir_name = path.file_name().unwrap_or_default().to_string_lossy();
            names.push(dir_name.replace('~', "/"));
        }
        // Most nodes have no such directory, but something else in its place is worth a word.
        WalkEvent::Gap(Gap::MissingRoot(path)) if path.exists() => {
            report.skip(&subject, io::Error::from(Errno::NOTDIR));
        }
        WalkEvent::Gap(Gap::Unreadable(_, error)) => report.skip(&subject, error),
        WalkEvent::Gap(Gap::TooManyEntries(_)) => report.skip(&subject, "it has too many entries"),
        _ => {}
    });
    names
}

async fn try_driver(node: &Node, name: &str, run_init: bool) -> Result<(), Defect> {
    let dir = node.host.resolve(&node.volume_plugins);
    let driver = Executable::new(dir, name)?.deadline(INIT_DEADLINE);
    driver.check(node.host.path())?;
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
