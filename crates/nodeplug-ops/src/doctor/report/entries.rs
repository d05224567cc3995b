//! The entries of a report other than findings: skipped checks, and healthy or unconfirmed plugins.

use std::fmt::Display;

use serde::Serialize;

use super::finding::escape;

/// Something that could not be checked, and the reason.
#[derive(Debug, Clone, Serialize)]
pub struct Skipped {
    /// What was not checked: a path, or a description such as "the cluster".
    pub subject: String,
    /// Why the check was skipped.
    pub reason: String,
    /// The plugin that the check is about, if it concerns only one.
    #[serde(skip)]
    pub(super) plugin: Option<String>,
}

/// A plugin that passed every check that was run on it, and that the kubelet has registered.
#[derive(Debug, Clone, Serialize)]
pub struct Healthy {
    /// The plugin's type, such as `CSIPlugin`.
    #[serde(rename = "type")]
    pub plugin_type: String,
    /// The plugin's name. For a device plugin this is its resource name, or the file name of its
    /// socket if the resource is unknown.
    pub name: String,
    /// The plugin's socket, or a Flexvolume driver's directory, as the node sees it. If the plugin
    /// was seen only through the API server, this is the endpoint of a CSI driver, and empty for
    /// any other plugin.
    pub path: String,
}

impl Healthy {
    pub(super) fn new(plugin_type: &str, name: &str, path: impl Display) -> Self {
        Self {
            plugin_type: escape(plugin_type),
            name: escape(name),
            path: escape(path),
        }
    }
}

/// A plugin that passed its checks, but for which there is no evidence that the kubelet has
/// registered it.
#[derive(Debug, Clone, Serialize)]
pub struct Unconfirmed {
    /// The plugin's type, name and path.
    #[serde(flatten)]
    pub plugin: Healthy,
    /// Why the registration could not be confirmed.
    pub reason: String,
}
