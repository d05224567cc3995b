//! Determines the kubelet's root directory, and builds the fix for a Helm chart that sets the wrong
//! root.

use std::path::{Path, PathBuf};

use super::driver_pod::DriverPod;
use crate::doctor::facts::host::{DEFAULT_ROOT, KUBELET_DEVICE_PLUGINS, REGISTRY};
use crate::doctor::facts::objects::DaemonSet;
use crate::doctor::facts::{Log, NodeContext, PluginSpec, RegistrationState, Workload};
use crate::doctor::report::Fix;
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

/// The kubelet's root directory, and the evidence for it.
pub(super) struct KnownRoot {
    pub(super) path: PathBuf,
    /// The evidence, which completes the sentence "The kubelet's root is PATH, because …".
    source: String,
}

/// Returns the kubelet's root, if the node itself or a plugin other than `plugin` shows it.
pub(super) fn known_root(context: &NodeContext<'_>, plugin: &str) -> Option<KnownRoot> {
    if let Some(host) = &context.node.host {
        let path = host.dirs.root_on_host.clone();
        let source = "doctor found it there on the node".to_owned();
        return Some(KnownRoot { path, source });
    }
    context.workloads.iter().find_map(|other| {
        let name = other.csi_driver.as_deref().filter(|name| *name != plugin)?;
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

/// Returns the fix for a plugin that assumes the `wrong` kubelet root.
pub(super) fn move_root(driver: &DriverPod<'_, '_>, wrong: &Path) -> Fix {
    // The command changes the DaemonSet on every node, so a guess must not break the nodes on which
    // the path is right.
    let daemonset = driver.workload.daemonset;
    let may_work_elsewhere = daemonset.is_some_and(DaemonSet::may_work_on_other_nodes);
    let (right, advice) = match known_root(driver.context, driver.plugin) {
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
            return advice.into();
        }
    };
    let advice = format!(
        "{advice} Set that path as the chart's kubelet directory, or update the DaemonSet on all \
         its nodes:"
    );
    let command = replace_root(driver.workload, wrong, &right);
    Fix::with_command(
        advice,
        command.unwrap_or_else(|| kubectl::edit(driver.workload)),
    )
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
