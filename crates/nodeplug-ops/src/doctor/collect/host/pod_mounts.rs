//! Tests whether the mounts of the pods' volumes still respond.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use nodeplug_util::disk::{self, MountEntry, MountTable};
use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};
use tokio::time::timeout;

use super::locate::LocalNode;
use crate::doctor::facts::UnreadFact;
use crate::doctor::facts::host::{BrokenMount, MountProblem};

pub(super) const SUBJECT: &str = "the mounts of running pods";
const DEADLINE: Duration = Duration::from_secs(2);
/// The container runtime keeps each pod's logs here, in `NAMESPACE_NAME_UID`.
const POD_LOGS: &str = "/var/log/pods";

/// A mount below `pods/UID/volumes/PLUGIN/NAME` in the kubelet's root.
struct PodMount {
    pod_uid: String,
    volume: String,
    /// The path by which this process reaches the mount.
    path: PathBuf,
    is_writable: bool,
    is_file_system_read_only: bool,
}

/// The mounts by the device of their file system, and the pods' namespaces and names by UID.
type Listing = (
    BTreeMap<(u32, u32), Vec<PodMount>>,
    HashMap<String, (String, String)>,
);

pub(super) async fn collect(node: &Arc<LocalNode>) -> Result<Vec<BrokenMount>, UnreadFact> {
    let unread = |error: io::Error| UnreadFact::optional(SUBJECT, error);
    let owned = Arc::clone(node);
    let (by_device, names) = disk::spawn(move || list(&owned)).await.map_err(unread)?;
    // All mounts of one file system live and die together, so one probe is enough.
    let probes = by_device
        .values()
        .map(|mounts| probe(mounts[0].path.clone()));

    let mut broken = Vec::new();
    for (mounts, problem) in by_device.values().zip(join_all(probes).await) {
        let problem = problem.map_err(unread)?;
        for mount in mounts {
            let problem = match &problem {
                None | Some(MountProblem::Full)
                    if mount.is_writable && mount.is_file_system_read_only =>
                {
                    MountProblem::RemountedReadOnly
                }
                Some(MountProblem::Full) if !mount.is_writable => continue,
                Some(problem) => problem.clone(),
                None => continue,
            };
            let (pod_uid, volume) = (mount.pod_uid.clone(), mount.volume.clone());
            broken.push(BrokenMount {
                pod: names.get(&pod_uid).cloned(),
                pod_uid,
                volume,
                problem,
            });
        }
    }
    Ok(broken)
}

#[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
fn list(node: &LocalNode) -> Listing {
    let process = node
        .kubelet_process()
        .cloned()
        .unwrap_or_else(|| node.host_root.process_in_node_namespaces());
    let table = MountTable::read_from_process(&process).unwrap_or_default();
    let pods_dir = node.dirs.root.join("pods");
    let real_pods_dir = node.kubelet_view.real_path(&pods_dir);
    let our_pods_dir = node.kubelet_view.resolve(&pods_dir);

    let mut by_device = BTreeMap::<_, Vec<_>>::new();
    for entry in table.entries() {
        if let Some(mount) = entry
            .point
            .strip_prefix(&real_pods_dir)
            .ok()
            .and_then(|rest| parse(entry, rest, &our_pods_dir))
        {
            by_device.entry(entry.device).or_default().push(mount);
        }
    }
    let log_dirs = std::fs::read_dir(node.host_root.resolve(POD_LOGS))
        .into_iter()
        .flatten()
        .flatten();
    let names =
        log_dirs.filter_map(
            |dir| match Vec::from_iter(dir.file_name().to_str()?.split('_'))[..] {
                [namespace, name, uid] => {
                    Some((uid.to_owned(), (namespace.to_owned(), name.to_owned())))
                }
                _ => None,
            },
        );
    (by_device, names.collect())
}

fn parse(entry: &MountEntry, in_pods_dir: &Path, our_pods_dir: &Path) -> Option<PodMount> {
    const IN_MEMORY: [&str; 4] = ["secret", "projected", "downward-api", "empty-dir"];
    let parts = Vec::from_iter(in_pods_dir.to_str()?.split('/'));
    let ([pod_uid, "volumes", plugin, volume] | [pod_uid, "volumes", plugin, volume, "mount"]) =
        parts[..]
    else {
        return None;
    };
    let is_read_only = |options: &str| options.split(',').any(|option| option == "ro");
    (!IN_MEMORY.contains(&plugin.trim_start_matches("kubernetes.io~"))).then(|| PodMount {
        pod_uid: pod_uid.to_owned(),
        volume: volume.to_owned(),
        path: our_pods_dir.join(in_pods_dir),
        is_writable: !is_read_only(&entry.options),
        // Only these file systems make themselves read-only after an error.
        is_file_system_read_only: is_read_only(&entry.fs_options)
            && ["ext3", "ext4", "xfs", "btrfs"].contains(&entry.fs_type.as_str()),
    })
}

/// Returns an error if this process may not examine the mount.
#[expect(
    clippy::disallowed_methods,
    reason = "the calls run on their own thread"
)]
async fn probe(path: PathBuf) -> io::Result<Option<MountProblem>> {
    let calls = disk::spawn(move || {
        // The kernel may answer `statx` from its cache, but `statfs` always reaches a server.
        statx(CWD, &path, AtFlags::empty(), StatxFlags::TYPE)?;
        statfs(&path)
    });
    let Ok(result) = timeout(DEADLINE, calls).await else {
        return Ok(Some(MountProblem::Hangs));
    };
    match result?.map_err(io::Error::from) {
        Ok(usage) => {
            let is_full = (usage.f_blocks > 0 && usage.f_bavail == 0)
                || (usage.f_files > 0 && usage.f_ffree == 0);
            Ok(is_full.then_some(MountProblem::Full))
        }
        Err(error) => match error.kind() {
            io::ErrorKind::PermissionDenied => Err(error),
            // The pod has ended since the table was read, or its FUSE server has no `statfs`.
            io::ErrorKind::NotFound | io::ErrorKind::Unsupported => Ok(None),
            _ => Ok(Some(MountProblem::Dead(error.to_string()))),
        },
    }
}
