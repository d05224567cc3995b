//! `nodeplug volume unmount --all`: unmounts volumes for every owner, as before an uninstall.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use nodeplug::volume::{State, Status};
use nodeplug_util::disk::{self, MountTable};
use nodeplug_util::text::with_causes;
use serde::Serialize;

use super::render;
use crate::commands::host_client::HostClient;
use crate::control::routes;
use crate::control::volumes::{Unmount, Unmounted, Volumes};
use crate::root::Root;
use crate::terminal::output::{self, ERROR, Output, paint};

/// How many volumes are unmounted at once.
const CONCURRENCY: usize = 16;

pub(super) struct Request {
    /// `None` stands for every volume.
    pub(super) name: Option<String>,
    pub(super) force: bool,
    pub(super) wait: Duration,
}

#[derive(Default, Serialize)]
struct Outcome {
    unmounted: Vec<Unmounted>,
    errors: Vec<String>,
}

/// Continues after a failure, so that one busy volume does not keep the others mounted.
pub(super) async fn run(
    root: &Root,
    volumes: Volumes,
    request: Request,
    output: Output,
) -> anyhow::Result<ExitCode> {
    let mut volumes = Vec::from_iter(volumes.volumes.into_iter().map(|row| row.status));
    if let Some(name) = &request.name {
        volumes.retain(|volume| volume.name() == name);
        ensure!(
            !volumes.is_empty(),
            "cannot unmount {name}: there is no such volume"
        );
    }

    let mut outcome = Outcome::default();
    let unmounts = stream::iter(&volumes).map(|volume| unmount_volume(root, volume, &request));
    for result in unmounts.buffered(CONCURRENCY).concat().await {
        match result {
            Ok(unmounted) => outcome.unmounted.push(unmounted),
            Err(error) => outcome.errors.push(with_causes(error.as_ref())),
        }
    }
    if request.name.is_none() && outcome.errors.is_empty() {
        outcome
            .errors
            .extend(find_mounts_in(root).await?.iter().map(|point| {
            format!(
                "{point:?} is still mounted, but is in no volume's record. Unmount it with umount \
                 before you delete the root directory, or its data is deleted too"
            )
        }));
    }

    output.print(&outcome, |outcome| match &outcome.unmounted[..] {
        [] if outcome.errors.is_empty() => "nothing was mounted\n".into(),
        unmounted => unmounted.iter().map(render::unmounted).collect(),
    })?;
    for error in &outcome.errors {
        output::print_to_stderr(&format!("{} {error}", paint(ERROR.bold(), "error:")));
    }
    Ok(ExitCode::from(u8::from(!outcome.errors.is_empty())))
}

async fn unmount_volume(
    root: &Root,
    volume: &Status,
    request: &Request,
) -> Vec<anyhow::Result<Unmounted>> {
    if volume.is_for_pods() {
        let name = volume.name();
        return vec![Err(anyhow::anyhow!(
            "{name} belongs to a pod; stop the pod, and run `nodeplug volume unmount-pod`"
        ))];
    }
    let mut owners = Vec::from_iter(volume.mounts().iter().map(|mount| mount.owner()));
    // Only the unstage or the detach is left, and a request for any owner finishes it.
    if owners.is_empty() && volume.state() == State::Unmounting {
        owners.push("all owners");
    }

    let mut results = Vec::new();
    for owner in owners {
        let unmount = async {
            let (owner, force) = (owner.to_owned(), request.force);
            let host = HostClient::connect(root.clone(), request.wait).await?;
            host.post_volume_request(routes::UNMOUNT, volume.name(), Unmount { owner, force })
                .await
        };
        results.push(unmount.await);
    }
    results
}

/// Returns the mount points below the root directory. `rm -rf` would descend into each of them.
#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
async fn find_mounts_in(root: &Root) -> anyhow::Result<Vec<PathBuf>> {
    let dir = root.path().to_owned();
    let search = disk::run(root.path(), move || {
        let dir = dir.canonicalize()?;
        let table = MountTable::read_own()?;
        let points = table.entries().iter().map(|mount| mount.point.clone());
        Ok(points
            .filter(|point| point.starts_with(&dir) && *point != dir)
            .collect())
    });
    search
        .await
        .flatten()
        .context("cannot check for remaining mounts")
}
