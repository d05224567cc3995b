//! Collects facts from the API server.

pub(crate) mod cluster;
pub(crate) mod debug_pod;
mod node_facts;
pub(crate) mod node_objects;
mod pod_facts;
mod reader;
pub(crate) mod target;

use std::collections::BTreeMap;

use nodeplug_kube::migration::Controller;

use crate::doctor::facts::objects::{DaemonSet, Event, Metadata};
use crate::doctor::facts::{Installed, PluginSpec, Read};
use node_objects::read_release;
use reader::{Reader, encode};

async fn read_installed(reader: &Reader<'_>) -> Installed {
    let keep_plugins = |daemonsets: &mut Vec<DaemonSet>| {
        daemonsets.retain(|daemonset| PluginSpec(daemonset.template()).kind().is_some());
        true
    };
    let (daemonsets, csidrivers, release) = tokio::join!(
        reader.list_while("the DaemonSets", "/apis/apps/v1/daemonsets", keep_plugins),
        reader.list("the CSIDrivers", "/apis/storage.k8s.io/v1/csidrivers"),
        read_release(reader),
    );
    Installed {
        daemonsets,
        csidrivers,
        controller: release.clone().map(Controller::of_release),
        release,
    }
}

/// Returns the path of the DRA API, in the newest version that the server can serve.
fn dra_api(installed: &Installed) -> &'static str {
    match installed.release {
        Ok(..=33) => "/apis/resource.k8s.io/v1beta1",
        _ => "/apis/resource.k8s.io/v1",
    }
}

/// Returns a selector that matches these labels, encoded for use in a URL.
fn label_selector(labels: &BTreeMap<String, String>) -> String {
    let pairs = labels.iter().map(|(key, value)| format!("{key}={value}"));
    encode(&Vec::from_iter(pairs).join(","))
}

async fn read_events(reader: &Reader<'_>, object: &Metadata) -> Read<Vec<Event>> {
    let namespace = encode(&object.namespace);
    let selector = encode(&format!("involvedObject.uid={}", object.uid));
    let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector={selector}");
    reader
        .list(&format!("the events of {}", object.namespace), &path)
        .await
}
