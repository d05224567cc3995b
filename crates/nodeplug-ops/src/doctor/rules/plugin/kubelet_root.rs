//! Determines the kubelet's root directory, and builds the fix for a Helm chart that sets the wrong
//! root.

use std::path::{Path, PathBuf};

use super::driver_pod::DriverPod;
use crate::doctor::facts::host::{DEFAULT_ROOT, KUBELET_DEVICE_PLUGINS, REGISTRY_DIR};
use crate::doctor::facts::objects::DaemonSet;
use crate::doctor::facts::{Log, NodeContext, PluginSpec, RegistrationState, Workload};
use crate::doctor::report::Fix;
use crate::doctor::rules::kubectl;
use crate::doctor::shell::quote;

/// The kubelet's root directory, and the evidence for it.
pub(super) struct KnownRoot {
    pub(super) path: PathBuf,
    /// The evidence, which completes the sentence "The kubelet's root is PATH, because …".
    evidence: String,
}

/// Returns the kubelet's root. It is taken from the facts of the node itself, or else from the pod
/// spec of a registered CSI driver other than `plugin`.
pub(super) fn known_root(context: &NodeContext<'_>, plugin: &str) -> Option<KnownRoot> {
    if let Some(host) = &context.node.host {
        let path = host.dirs.root_on_host.clone();
        let source = "doctor found it there on the node".to_owned();
        return Some(KnownRoot {
            path,
            evidence: source,
        });
    }
    context.workloads.iter().find_map(|other| {
        let name = other.csi_driver.as_deref().filter(|name| *name != plugin)?;
        let is_registered =
            other.log().and_then(Log::registration_state) == Some(RegistrationState::Registered);
        if !is_registered || context.node.listed_driver(name).is_none() {
            return None;
        }
        Some(KnownRoot {
            path: assumed_root(other.spec)?,
            evidence: format!("{name} is registered there"),
        })
    })
}

/// Returns the directory that a plugin assumes to be the kubelet's root.
fn assumed_root(spec: PluginSpec<'_>) -> Option<PathBuf> {
    Some(spec.registry()?.on_node()?.parent()?.to_owned())
}

/// Returns the fix for a hostPath that does not exist, if the cause is that the chart has the wrong
/// kubelet root.
pub(super) fn fix_for_wrong_root(driver: &DriverPod<'_, '_>, missing_path: &str) -> Option<Fix> {
    let root = assumed_root(driver.workload.spec)?;
    let is_kubelet_directory = [REGISTRY_DIR, "pods", "plugins", ""]
        .iter()
        .any(|name| root.join(name) == Path::new(missing_path));
    if !is_kubelet_directory {
        return None;
    }
    Some(fix_by_changing_root(driver, &root))
}

/// Returns the fix for a plugin that assumes that the kubelet's root is `wrong_root`.
pub(super) fn fix_by_changing_root(driver: &DriverPod<'_, '_>, wrong_root: &Path) -> Fix {
    // The suggested command changes the DaemonSet on every node. So do not guess a root if the
    // current path may be right on other nodes.
    let daemonset = driver.workload.daemonset;
    let may_work_elsewhere = daemonset.is_some_and(DaemonSet::may_work_on_other_nodes);
    let (correct_root, advice) = match known_root(driver.context, driver.plugin) {
        Some(KnownRoot {
            path,
            evidence: source,
        }) => {
            let advice = format!(
                "The kubelet's root is {}, because {source}.",
                path.display()
            );
            (path, advice)
        }
        None if wrong_root != Path::new(DEFAULT_ROOT) && !may_work_elsewhere => {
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
    let command = replace_root_command(driver.workload, wrong_root, &correct_root);
    Fix::with_command(
        advice,
        command.unwrap_or_else(|| kubectl::edit(driver.workload)),
    )
}

/// Returns a command that replaces the root throughout the DaemonSet, because a chart uses it in
/// many paths. Returns `None` if a plain text replacement is not safe.
fn replace_root_command(
    workload: &Workload<'_>,
    wrong_root: &Path,
    correct_root: &Path,
) -> Option<String> {
    let (wrong_root, correct_root) = (wrong_root.to_str()?, correct_root.to_str()?);
    let is_safe_for_sed = |path: &str| {
        path.len() > 1
            && path
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "/-_.".contains(c))
    };
    // The kubelet's device plugin directory is at a fixed path, whatever its root is. A text
    // replacement could wrongly change that path too.
    let has_device_plugins = workload
        .spec
        .0
        .volumes
        .iter()
        .flat_map(|volume| &volume.host_path)
        .any(|dir| dir.path.starts_with(KUBELET_DEVICE_PLUGINS));
    if !is_safe_for_sed(wrong_root) || !is_safe_for_sed(correct_root) || has_device_plugins {
        return None;
    }

    let get = kubectl::command("get", "daemonset", &workload.daemonset?.metadata);
    let script = quote(format!(
        r#"s#(["=]){wrong_root}(["/])#\1{correct_root}\2#g"#
    ));
    Some(format!(
        "{get} -o json | sed -E {script} | kubectl replace -f -"
    ))
}
