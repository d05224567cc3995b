//! Collects facts from the API server.

mod attachment_facts;
mod claim_facts;
mod cluster;
mod controller_facts;
pub(crate) mod debug_pod;
mod group;
mod lists;
mod node_facts;
pub(crate) mod node_objects;
mod pod_facts;
pub(crate) mod reader;
mod scan;
pub(crate) mod suspects;
pub(crate) mod target;
#[cfg(test)]
mod tests;

use std::time::Duration;

use std::collections::BTreeMap;

use nodeplug_kube::api::paths;
use nodeplug_kube::migration::Controller;

use crate::doctor::facts::objects::{DaemonSet, Event, Metadata};
use crate::doctor::facts::{InstalledPlugins, PluginSpec, ReadResult};
use node_objects::read_minor_version;
use reader::{Reader, encode};

/// How long a working controller takes to react to a change whose time no object records.
const CONTROLLER_REACTION_TIME: Duration = Duration::from_secs(1);

async fn read_installed(reader: &Reader<'_>) -> InstalledPlugins {
    let keep_plugins = |daemonset: DaemonSet| {
        let is_plugin = PluginSpec(daemonset.template()).kind().is_some();
        is_plugin.then_some(daemonset)
    };
    let (daemonsets, csidrivers, release) = tokio::join!(
        reader.list_filtered("the DaemonSets", "/apis/apps/v1/daemonsets", keep_plugins),
        reader.list("the CSIDrivers", paths::CSIDRIVERS),
        read_minor_version(reader),
    );
    InstalledPlugins {
        daemonsets,
        csidrivers,
        controller: release.clone().map(Controller::for_release),
        minor_version: release,
    }
}

/// Returns the path of the DRA API: `v1beta1` if the server is older than 1.34, and otherwise `v1`.
fn dra_api_path(installed: &InstalledPlugins) -> &'static str {
    match installed.minor_version {
        Ok(..=33) => "/apis/resource.k8s.io/v1beta1",
        _ => "/apis/resource.k8s.io/v1",
    }
}

/// Returns a selector that matches these labels, encoded for use in a URL.
fn label_selector(labels: &BTreeMap<String, String>) -> String {
    let pairs = labels.iter().map(|(key, value)| format!("{key}={value}"));
    encode(&Vec::from_iter(pairs).join(","))
}

async fn read_events(reader: &Reader<'_>, object: &Metadata) -> ReadResult<Vec<Event>> {
    // The events of an object that has no namespace, such as a PersistentVolume, are in `default`.
    let namespace = Some(object.namespace.as_str())
        .filter(|it| !it.is_empty())
        .unwrap_or("default");
    let events = paths::in_namespace(namespace, "events");
    let path = paths::with_field_selector(&events, &format!("involvedObject.uid={}", object.uid));
    reader
        .list(&format!("the events of {namespace}"), &path)
        .await
}
