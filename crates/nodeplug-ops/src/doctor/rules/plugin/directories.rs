//! Checks a plugin's paths: whether its sockets are where the kubelet looks for them.
//!
//! Distributions link directories with symlinks, which are not visible through the API server. So a
//! mismatch between two paths is reported only for a plugin that is not registered.
//!
//! Codes: `unwatched-directory`, `endpoint-unreachable`, `wrong-endpoint`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::driver_pod::DriverPod;
use super::{Outcome, broken, kubectl};
use crate::doctor::facts::kubelet::DEFAULT_ROOT;
use crate::doctor::facts::node::{KUBELET_DEVICE_PLUGINS, REGISTRY};
use crate::doctor::facts::objects::DaemonSet;
use crate::doctor::facts::remote::{
    Location, Log, PluginSpec, REGISTRATION_PATH, RegistrationState, Workload,
};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

const LINK: &str = "paths";

/// The advice of a fix, and its command if it has one.
pub(super) struct Fix {
    advice: String,
    command: Option<String>,
}

impl Fix {
    /// Builds a finding with this fix. `finding` is called with the advice.
    pub(super) fn apply(self, finding: impl FnOnce(&str) -> Finding) -> Finding {
        match self.command {
            Some(command) => finding(&self.advice).with_command(command),
            None => finding(&self.advice),
        }
    }
}

/// The kubelet's root, where there is evidence of it.
struct KnownRoot {
    path: PathBuf,
    /// The evidence, which completes the sentence "The kubelet's root is PATH, because …".
    source: String,
}

fn known_root(driver: &DriverPod<'_, '_>) -> Option<KnownRoot> {
    let context = driver.context;
    if let Some(path) = context.node.root.clone() {
        let source = "doctor found it there on the node".to_owned();
        return Some(KnownRoot { path, source });
    }
    context.workloads.iter().find_map(|other| {
        let name = other
            .csi_driver
            .as_deref()
            .filter(|name| *name != driver.plugin)?;
        let is_registered =
            other.log().and_then(Log::registration_state) == Some(RegistrationState::Registered);
        if !is_registered || context.node.listed_driver(name).is_none() {
            return None;
        }
        Some(KnownRoot {
            path: root_of(other.spec)?,
            source: format!("{name} is registered there"),
        })
    })
}

/// Returns the directory that a plugin assumes to be the kubelet's root.
fn root_of(spec: PluginSpec<'_>) -> Option<PathBuf> {
    Some(spec.registry()?.on_node()?.parent()?.to_owned())
}

/// Returns the fix for a `missing` host path, if the cause is that the chart has the wrong kubelet
/// root.
pub(super) fn other_root_for(driver: &DriverPod<'_, '_>, missing: &str) -> Option<Fix> {
    let root = root_of(driver.workload.spec)?;
    let is_kubelets_own = [REGISTRY, "pods", "plugins", ""]
        .iter()
        .any(|name| root.join(name) == Path::new(missing));
    if !is_kubelets_own {
        return None;
    }
    Some(move_root(driver, &root))
}

fn move_root(driver: &DriverPod<'_, '_>, wrong: &Path) -> Fix {
    // The command changes the DaemonSet on every node, so a guess must not break the nodes on which
    // the path is right.
    let daemonset = driver.workload.daemonset;
    let may_work_elsewhere = daemonset.is_some_and(DaemonSet::may_work_on_other_nodes);
    let (right, advice) = match known_root(driver) {
        Some(KnownRoot { path, source }) => {
            let advice = format!(
                "The kubelet's root is {}, because {source}.",
                path.display()
            );
            (path, advice)
        }
        None if wrong != Path::new(DEFAULT_ROOT) && !may_work_elsewhere => {
            let advice = format!(
                "The kubelet's root is {DEFAULT_ROOT} by default, and --image can confirm that."
            );
            (DEFAULT_ROOT.into(), advice)
        }
        None => {
            let advice = "Run doctor again with --image to find the kubelet's root. Set that path \
                          as the chart's kubelet directory.";
            return Fix {
                advice: advice.into(),
                command: None,
            };
        }
    };
    Fix {
        advice: format!(
            "{advice} Set that path as the chart's kubelet directory, or update the DaemonSet on \
             all its nodes:"
        ),
        command: Some(
            replace_root(driver.workload, wrong, &right)
                .unwrap_or_else(|| kubectl::edit(driver.workload)),
        ),
    }
}

/// Returns a command that replaces the root throughout the DaemonSet, because a chart uses it in
/// many paths. Returns `None` if a plain text replacement is not safe.
fn replace_root(workload: &Workload<'_>, wrong: &Path, right: &Path) -> Option<String> {
    let (wrong, right) = (wrong.to_str()?, right.to_str()?);
    let is_plain = |path: &str| {
        path.len() > 1
            && path
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c))
    };
    // The directory of device plugins does not move with the root.
    let has_device_plugins = workload
        .spec
        .0
        .volumes
        .iter()
        .flat_map(|volume| &volume.host_path)
        .any(|dir| dir.path.starts_with(KUBELET_DEVICE_PLUGINS));
    if !is_plain(wrong) || !is_plain(right) || has_device_plugins {
        return None;
    }

    let get = kubectl::on("get", "daemonset", &workload.daemonset?.metadata);
    let script = quote(format!(r#"s#(["=]){wrong}(["/])#\1{right}\2#g"#));
    Some(format!(
        "{get} -o json | sed -E {script} | kubectl replace -f -"
    ))
}

/// Finds a registration socket in a directory that the kubelet does not watch.
pub(super) fn check_registry(driver: &DriverPod<'_, '_>, is_registered: bool) -> Outcome {
    let registration_state = driver.workload.log().and_then(Log::registration_state);
    let was_never_called =
        registration_state == Some(RegistrationState::Waiting) && !driver.has_just_started();
    let was_called = driver.workload.log().is_some_and(Log::was_ever_called);
    // A CSINode entry is not proof on its own, because it survives a move of the kubelet's root.
    if was_called || (is_registered && !was_never_called) {
        return Ok(());
    }

    let (volume, dir) = match driver.workload.spec.registry() {
        Some(Location::OnNode { volume, path }) => (volume, path),
        Some(Location::InPod(dir)) => {
            let message = format!(
                "the plugin's pod {} has no hostPath mounted at {}, so its registration socket is \
                 only visible inside the pod",
                driver.name(),
                dir.display()
            );
            let finding = driver.error(
                "unwatched-directory",
                message,
                "Mount the kubelet's plugins_registry there:",
            );
            return broken(LINK, finding.with_command(kubectl::edit(driver.workload)));
        }
        None => return Ok(()),
    };
    let root = dir.parent().unwrap_or(&dir);
    let known = known_root(driver).map(|known| known.path);
    let waits = format!(
        "the plugin's pod {} puts its registration socket in {}",
        driver.name(),
        dir.display()
    );

    if !dir.ends_with(REGISTRY) {
        let registry = known.unwrap_or_else(|| root.to_owned()).join(REGISTRY);
        let message = format!("{waits}, but the kubelet watches only its {REGISTRY}");
        let patch = json!({"volumes": [{"name": volume, "hostPath": {"path": registry.to_string_lossy()}}]});
        let finding = driver.error(
            "unwatched-directory",
            message,
            "Change the hostPath to that directory:",
        );
        return broken(
            LINK,
            finding.with_command(kubectl::patch(driver.workload, patch)),
        );
    }

    let message = match known {
        Some(known) if known == root => return Ok(()),
        Some(_) => format!("{waits}, but the kubelet has a different root directory"),
        // The old registrar deleted the socket before the kubelet could call it, so the path is not
        // the cause.
        None if driver.has_overlapped() && root == Path::new(DEFAULT_ROOT) => return Ok(()),
        None if was_never_called => format!(
            "{waits}, but the kubelet has never called it. The kubelet probably does not watch \
             that directory"
        ),
        None if registration_state.is_none()
            && root != Path::new(DEFAULT_ROOT)
            && !driver.has_just_started() =>
        {
            format!(
                "{waits}, and is not registered. The kubelet probably does not watch that \
                 directory"
            )
        }
        None => return Ok(()),
    };
    let fix = move_root(driver, root);
    broken(
        LINK,
        fix.apply(|advice| driver.error("unwatched-directory", message, advice)),
    )
}

/// Finds a device plugin that looks for `kubelet.sock` in the wrong place.
pub(super) fn check_device_plugins(driver: &DriverPod<'_, '_>) -> Outcome {
    let Some(Location::OnNode { volume, path }) = driver.workload.spec.device_plugins() else {
        return Ok(());
    };
    if path == Path::new(KUBELET_DEVICE_PLUGINS) {
        return Ok(());
    }

    let message = format!(
        "the plugin's pod {} looks for kubelet.sock in {}, but the kubelet listens in \
         {KUBELET_DEVICE_PLUGINS}, regardless of its root directory",
        driver.name(),
        path.display()
    );
    let mut volumes = driver
        .pod
        .spec
        .volumes
        .iter()
        .filter(|one| one.name == volume)
        .flat_map(|one| &one.host_path);
    let command = if volumes.any(|dir| path == Path::new(&dir.path)) {
        kubectl::patch(
            driver.workload,
            json!({"volumes": [{"name": volume, "hostPath": {"path": KUBELET_DEVICE_PLUGINS}}]}),
        )
    } else {
        kubectl::edit(driver.workload)
    };
    broken(
        LINK,
        driver
            .error(
                "unwatched-directory",
                message,
                "Change the hostPath to that directory:",
            )
            .with_command(command),
    )
}

/// Finds a registration path that is not the socket of the registrar's own driver.
pub(super) fn check_endpoint(driver: &DriverPod<'_, '_>, is_registered: bool) -> Outcome {
    let spec = driver.workload.spec;
    let (Some(declared), Some(actual)) = (spec.registration_path(), spec.endpoint()) else {
        return Ok(());
    };
    let flag = format!("the registrar's --{REGISTRATION_PATH} is {declared}");
    let is_own = actual.on_node() == Some(Path::new(&declared));

    let finding = match (
        other_driver_at(driver, Path::new(&declared), is_own),
        actual.on_node(),
    ) {
        (Some(other), _) if is_own => {
            let message = format!(
                "the driver shares the socket {declared} with {other}, so whichever started last \
                 receives the volume requests of both"
            );
            driver
                .error(
                    "wrong-endpoint",
                    message,
                    "Give each driver its own socket directory:",
                )
                .with_command(kubectl::edit(driver.workload))
        }
        (Some(other), socket) => {
            let message = format!(
                "{flag}, which is the socket of {other}. The kubelet sends volume requests to \
                 that driver"
            );
            set_registration_path(driver, socket)
                .apply(|advice| driver.error("wrong-endpoint", message, advice))
        }
        (None, _) if is_own || is_registered => return Ok(()),
        (None, socket) => {
            let message = match socket {
                Some(socket) => format!(
                    "{flag}, but the driver's socket on the node is {}",
                    socket.display()
                ),
                None => format!("{flag}, but the driver's socket is not in a hostPath volume"),
            };
            set_registration_path(driver, socket)
                .apply(|advice| driver.error("endpoint-unreachable", message, advice))
        }
    };
    broken(LINK, finding)
}

fn other_driver_at<'s>(driver: &DriverPod<'s, '_>, socket: &Path, is_own: bool) -> Option<&'s str> {
    let context = driver.context;
    for other in context.workloads.iter().filter(|other| other.pod.is_some()) {
        if let Some(name) = other.csi_driver.as_deref()
            && name != driver.plugin
            && other
                .spec
                .endpoint()
                .is_some_and(|endpoint| endpoint.on_node() == Some(socket))
        {
            return Some(name);
        }
    }

    // A driver that runs outside a pod can only be recognized by the name of its socket's
    // directory.
    let mut names = context.csi_drivers().into_iter();
    names.find(|name| !is_own && *name != driver.plugin && socket.iter().any(|part| part == *name))
}

fn set_registration_path(driver: &DriverPod<'_, '_>, socket: Option<&Path>) -> Fix {
    let patch = socket.and_then(|socket| {
        // Take the indices from the template, because a webhook may have added containers or
        // arguments to the pod.
        let template = driver.workload.daemonset?.template();
        let registrar = PluginSpec(template).registrar()?;
        let container = template
            .containers
            .iter()
            .position(|one| one.name == registrar.name)?;
        let index = registrar
            .args
            .iter()
            .rposition(|arg| arg.trim_start_matches('-').starts_with(REGISTRATION_PATH))?;

        let (index, value) = match registrar.args[index].split_once('=') {
            Some((flag, _)) => (index, format!("{flag}={}", socket.display())),
            None => (index + 1, socket.display().to_string()),
        };
        let path = format!("/spec/template/spec/containers/{container}/args/{index}");
        Some(json!([{"op": "replace", "path": path, "value": value}]))
    });

    Fix {
        advice: "Set the flag to the host path of the driver's own socket:".into(),
        command: Some(match patch {
            Some(patch) => kubectl::patch(driver.workload, patch),
            None => kubectl::edit(driver.workload),
        }),
    }
}
