//! The commands `volume mount-pod` and `volume unmount-pod`.

use std::process::ExitCode;

use nodeplug_util::text::printable;

use crate::commands::host_client::HostClient;
use crate::control::pods::{Unmounted, Volumes};
use crate::control::routes;
use crate::flags::NamespacedName;
use crate::terminal::output::{self, DIMMED, ERROR, Output, SUCCESS, paint, paragraph, table};

pub(super) async fn mount(
    host: HostClient,
    pod: NamespacedName,
    output: Output,
) -> anyhow::Result<ExitCode> {
    let volumes: Volumes = host.post_pod_request(routes::MOUNT_POD, pod, None).await?;
    for volume in &volumes.mounted {
        for warning in &volume.warnings {
            output::warn(&format!("{}: {warning}", printable(&volume.name)));
        }
    }
    output.print(&volumes, render_volumes)?;

    if volumes.failed.is_empty() {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

fn render_volumes(volumes: &Volumes) -> String {
    let row = |name: &str, state: String, driver: &str, path: &str| {
        [printable(name), state, printable(driver), printable(path)]
    };
    let mut rows = Vec::new();
    for volume in &volumes.mounted {
        let path = volume.path.to_string_lossy();
        rows.push(row(
            &volume.name,
            paint(SUCCESS, "mounted"),
            &volume.driver,
            &path,
        ));
    }
    for volume in &volumes.failed {
        rows.push(row(&volume.name, paint(ERROR, "failed"), "-", "-"));
    }
    for name in &volumes.others {
        rows.push(row(
            name,
            paint(DIMMED, "skipped"),
            "-",
            "no plugin serves it",
        ));
    }
    if rows.is_empty() {
        return "The pod has no volumes.\n".into();
    }

    let mut text = table(["VOLUME", "STATE", "DRIVER", "PATH"], rows);
    for volume in &volumes.failed {
        let advice = if volume.retry {
            "Retrying may help."
        } else {
            "Retrying will not help until that is fixed."
        };
        let label = paint(ERROR, &format!("{}: ", printable(&volume.name)));
        text += "\n";
        let error = printable(&volume.error);
        text += &paragraph(
            &label,
            &format!("{}. {advice}", error.trim_end_matches('.')),
        );
    }
    text
}

pub(super) async fn unmount(
    host: HostClient,
    pod: NamespacedName,
    uid: Option<String>,
    output: Output,
) -> anyhow::Result<()> {
    let response: Unmounted = host.post_pod_request(routes::UNMOUNT_POD, pod, uid).await?;
    output.print(&response, |response| {
        let pod = printable(&response.pod);
        if response.uids.is_empty() {
            format!("{pod} had no volumes on this node\n")
        } else {
            format!("unmounted the volumes of {pod}\n")
        }
    })
}
