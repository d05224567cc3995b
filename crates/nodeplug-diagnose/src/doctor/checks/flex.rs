use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use nodeplug::flex::{Executable, PLUGIN_TYPE};

use crate::doctor::{Node, Report};

const INIT_DEADLINE: Duration = Duration::from_secs(3);

pub(crate) async fn examine(node: &Node, run_init: bool) -> Report {
    let (dir, mut report) = (node.reach(&node.volume_plugins), Report::default());
    let entries = fs::read_dir(&dir).inspect_err(|error| {
        if error.kind() != ErrorKind::NotFound {
            report.skip(node.volume_plugins.display(), error);
        }
    });
    let dirs = entries
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let names: Vec<_> = dirs
        .map(|entry| entry.file_name().to_string_lossy().replace('~', "/"))
        .filter(|name| !name.starts_with('.'))
        .collect();
    // In a debug container a driver would run against the wrong root, and prove nothing.
    let run_init = run_init && node.host_root == Path::new("/");
    let results = futures_util::future::join_all(
        names
            .iter()
            .map(|name| try_driver(node, &dir, name, run_init)),
    )
    .await;
    for (name, result) in names.iter().zip(results) {
        match result {
            Ok(()) if run_init => report.healthy(
                PLUGIN_TYPE,
                name,
                node.volume_plugins.join(name.replace('/', "~")).display(),
            ),
            Ok(()) => report.skip(
                format!("init of {name}"),
                "its file looks sound; --run-flex-init on the node itself runs it",
            ),
            Err(reason) => {
                let fix = format!(
                    "Mend the file, then: nodeplug flex install {name} FILE --volume-plugin-dir {}",
                    node.volume_plugins.display()
                );
                report.error("flex-driver-broken", name, reason, fix);
            }
        }
    }
    report
}

async fn try_driver(node: &Node, dir: &Path, name: &str, run_init: bool) -> anyhow::Result<()> {
    let driver = Executable::new(dir, name)?.deadline(INIT_DEADLINE);
    driver.check(&node.host_root)?;
    if run_init {
        let reply = driver.call("init", &[]).await?;
        anyhow::ensure!(reply.is_supported(), "init answered Not supported");
        anyhow::ensure!(
            reply.noise().is_none(),
            "init writes to standard error, and the kubelet reads that as a part of the reply"
        );
    }
    Ok(())
}
