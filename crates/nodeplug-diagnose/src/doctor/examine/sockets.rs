//! Finds the sockets on a node, in the right places and in the wrong ones.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_wire::proto::device::KUBELET_SOCKET;
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::doctor::checks::registration::{self, Plugin};
use crate::doctor::facts::node::{REGISTRY, USUAL_ROOTS};
use crate::doctor::{CALL_DEADLINE, DEADLINE, Node, Report};
use crate::handshake::{self, FaultKind};

const MAX_DEPTH: usize = 8;
const MAX_ENTRIES: usize = 100_000;

#[derive(Debug, Clone, Copy)]
enum Place {
    Registry,
    DevicePlugins,
    Unwatched,
    UnwatchedDevicePlugins,
}

enum Found {
    Watched(Box<Report>, Option<Plugin>),
    Unwatched(PathBuf, String),
    Nothing,
}

pub(crate) async fn examine(node: &Arc<Node>) -> (Report, Vec<Plugin>) {
    let deadline = Instant::now() + DEADLINE + CALL_DEADLINE / 4;
    let listing = tokio::task::spawn_blocking({
        let node = node.clone();
        move || list(&node)
    });
    let (mut report, sockets) = timeout_at(deadline, listing)
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_else(|| {
            let mut report = Report {
                locked_out: true,
                ..Report::default()
            };
            report.skip("the sockets", "listing them took too long");
            (report, Vec::new())
        });
    let mut probes = JoinSet::from_iter(
        sockets
            .into_iter()
            .map(|(place, socket)| probe(node.clone(), place, socket)),
    );
    let (mut plugins, mut strays) = (Vec::new(), Vec::new());
    while let Ok(Some(found)) = timeout_at(deadline, probes.join_next()).await {
        match found.unwrap_or(Found::Nothing) {
            Found::Watched(findings, plugin) => {
                report.merge(*findings);
                plugins.extend(plugin);
            }
            Found::Unwatched(socket, name) => strays.push((socket, name)),
            Found::Nothing => {}
        }
    }
    if !probes.is_empty() {
        report.skip(
            format!("{} sockets", probes.len()),
            "there was no time left for them",
        );
        report.locked_out = true;
    }
    let registry = node.root.join(REGISTRY);
    // A plugin may well serve the same API on its endpoint too.
    for (socket, name) in strays
        .iter()
        .filter(|(_, name)| plugins.iter().all(|plugin| plugin.info.name != *name))
    {
        let message = format!(
            "{name} waits here, but the kubelet watches only {}",
            registry.display()
        );
        let fix = format!(
            "Mount {} as the plugin's registration directory, by the hostPath or the kubelet directory setting of its chart.",
            registry.display()
        );
        report.error("unwatched-directory", socket.display(), message, fix);
    }
    report_duplicates(&plugins, &mut report);
    (report, plugins)
}

async fn probe(node: Arc<Node>, place: Place, socket: PathBuf) -> Found {
    let mut report = Report::default();
    let plugin = match place {
        Place::Registry => registration::examine(&node, socket, &mut report).await,
        Place::DevicePlugins => {
            registration::examine_device_socket(&node, socket, &mut report).await
        }
        Place::Unwatched => {
            match handshake::get_info(&node.reach(&socket), None, CALL_DEADLINE).await {
                Ok(info) => return Found::Unwatched(socket, info.name),
                Err(fault) if fault.kind == FaultKind::CannotLook => {
                    report.skip(socket.display(), fault)
                }
                Err(_) => {}
            }
            None
        }
        Place::UnwatchedDevicePlugins => {
            if handshake::ask_endpoint(DEVICE_PLUGIN, &node.reach(&socket), None, CALL_DEADLINE)
                .await
                .is_ok()
            {
                let dir = node.device_plugins.display();
                let message = format!(
                    "a device plugin waits here, but the kubelet listens in {dir} whatever its root"
                );
                report.error(
                    "unwatched-directory",
                    socket.display(),
                    message,
                    format!("Mount {dir} into the plugin."),
                );
            }
            None
        }
    };
    Found::Watched(report.into(), plugin)
}

fn report_duplicates(plugins: &[Plugin], report: &mut Report) {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for plugin in plugins {
        by_name
            .entry((&plugin.info.r#type, &plugin.info.name))
            .or_default()
            .push(plugin.socket.display().to_string());
    }
    for ((_, name), mut sockets) in by_name.into_iter().filter(|(_, sockets)| sockets.len() > 1) {
        sockets.sort();
        let message = format!(
            "{} all claim this name. Unless it is a DRA driver, the kubelet may drop it when any of them leaves",
            sockets.join(", ")
        );
        report.warning(
            "duplicate-name",
            name,
            message,
            "Unless an update is under way, stop all but one, then restart that one.",
        );
    }
}

fn list(node: &Node) -> (Report, Vec<(Place, PathBuf)>) {
    let (registry, mounts) = (node.root.join(REGISTRY), mount_points());
    let mut report = Report::default();
    let real = node.reach(&registry);
    for inside in mounts
        .iter()
        .filter_map(|mount| mount.strip_prefix(&real).ok())
        .filter(|inside| *inside != "")
    {
        let message = "the kubelet watches every directory in this mount, which can use up the node's inotify watches";
        report.skip(registry.join(inside).display(), "a mount is never entered");
        report.warning(
            "mount-in-registry",
            registry.join(inside).display(),
            message,
            "Have whatever mounts it use another place, and unmount it.",
        );
    }

    let roots = USUAL_ROOTS
        .iter()
        .map(Path::new)
        .chain([node.root.as_path()]);
    let unwatched = roots.flat_map(|root| {
        [
            (Place::Unwatched, REGISTRY),
            (Place::Unwatched, "plugins"),
            (Place::UnwatchedDevicePlugins, "device-plugins"),
        ]
        .map(|(place, dir)| (place, root.join(dir)))
    });
    let mut seen = HashSet::new();
    let mut sockets = Vec::new();
    for (place, dir) in [
        (Place::Registry, registry),
        (Place::DevicePlugins, node.device_plugins.clone()),
    ]
    .into_iter()
    .chain(unwatched)
    {
        // Distributions join their roots by symlinks and bind mounts.
        if nodeplug_wire::FileId::at(&node.reach(&dir)).is_ok_and(|id| seen.insert(id)) {
            sockets.extend(
                walk(node, dir, &mounts, &mut report)
                    .into_iter()
                    .map(|socket| (place, socket)),
            );
        }
    }
    sockets.retain(|(place, socket)| {
        !matches!(place, Place::DevicePlugins) || !socket.ends_with(KUBELET_SOCKET)
    });
    (report, sockets)
}

fn walk(node: &Node, top: PathBuf, mounts: &HashSet<PathBuf>, report: &mut Report) -> Vec<PathBuf> {
    let (mut sockets, mut budget) = (Vec::new(), MAX_ENTRIES);
    let volumes = top.ends_with("plugins").then(|| top.join("kubernetes.io"));
    let mut queue = VecDeque::from([(top, 0)]);
    while let Some((dir, depth)) = queue.pop_front() {
        let entries = match fs::read_dir(node.reach(&dir)) {
            Ok(entries) if depth <= MAX_DEPTH => entries,
            result => {
                report.skip(
                    dir.display(),
                    result.map_or_else(|error| error.to_string(), |_| "it lies too deep".into()),
                );
                continue;
            }
        };
        for entry in entries
            .flatten()
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        {
            let (path, Ok(kind)) = (dir.join(entry.file_name()), entry.file_type()) else {
                continue;
            };
            if kind.is_socket()
                || kind.is_symlink()
                    && node
                        .reach(&path)
                        .metadata()
                        .is_ok_and(|target| target.file_type().is_socket())
            {
                sockets.push(path);
            } else if kind.is_dir()
                && !mounts.contains(&entry.path())
                && Some(&path) != volumes.as_ref()
            {
                queue.push_back((path, depth + 1));
            }
            budget -= 1;
            if budget == 0 {
                report.skip(
                    dir.display(),
                    format!("the walk stopped at {MAX_ENTRIES} entries"),
                );
                return sockets;
            }
        }
    }
    sockets
}

fn mount_points() -> HashSet<PathBuf> {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let unescape = |point: &str| {
        point
            .replace("\\040", " ")
            .replace("\\011", "\t")
            .replace("\\012", "\n")
            .replace("\\134", "\\")
    };
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| Some(unescape(line.split(' ').nth(4)?).into()))
        .collect()
}
