//! In-tree volumes as CSI volumes, and back.
//!
//! The rules are those of Kubernetes' csi-translation-lib, which the comments here call
//! *upstream*. Its oddities are kept, since a volume that gets another handle than Kubernetes
//! gives it counts as another volume. Translation works on JSON, so that it keeps the fields that
//! it does not know.
//!
//! This file finds what there is to translate in an object, and [`plugins`] has the rules.

mod class;
mod csi;
mod doubts;
mod error;
mod fields;
mod plugins;
mod topology;
mod translated;
mod volume;

use serde_json::{Value, json};

use class::Class;
use csi::CsiSource;
use error::Result;
pub use error::TranslateError;
use fields::{Fields, MAX_SHORT_TEXT, TOO_LONG};
use plugins::translator;
pub use translated::Translated;
use volume::Volume;

use super::plugin::InTreePlugin;

/// Where Pods, workloads, CronJobs and PodTemplates keep a pod's volumes.
pub const POD_VOLUMES: [&str; 4] = [
    "/spec/volumes",
    "/spec/template/spec/volumes",
    "/spec/jobTemplate/spec/template/spec/volumes",
    "/template/spec/volumes",
];

/// Translates a PersistentVolume, a StorageClass, or each inline volume of a Pod or a workload,
/// which becomes a PersistentVolume. The result is empty if nothing in the object is migratable.
///
/// A typed object converts with `serde_json::to_value`. [`Translated`] has an example.
///
/// # Errors
///
/// An item is an error if a field is missing, is of the wrong type, or has a value that the driver
/// cannot take, or if a volume has two sources. A pod's other volumes are still translated.
pub fn manifest_to_csi(object: &Value) -> Vec<std::result::Result<Translated, TranslateError>> {
    match object["kind"].as_str() {
        Some("PersistentVolume") => match plugin_of(&object["spec"]) {
            Some(plugin) => vec![volume_to_csi(plugin, object)],
            None => Vec::new(),
        },
        Some("StorageClass") => {
            match InTreePlugin::find(|plugin| object["provisioner"] == plugin.name()) {
                Some(plugin) => vec![class_to_csi(plugin, object)],
                None => Vec::new(),
            }
        }
        _ => pod_volumes_to_csi(object),
    }
}

/// Translates a PersistentVolume back to in-tree.
///
/// The result is `None` for any other object, and for a driver that replaces no plugin.
///
/// # Errors
///
/// Fails if a field is missing or of the wrong type, if the handle is not of the driver's form, or
/// if the node affinity's zones give no single region where the plugin needs one.
pub fn manifest_to_in_tree(
    object: &Value,
) -> Option<std::result::Result<Translated, TranslateError>> {
    if object["kind"] != "PersistentVolume" {
        return None;
    }
    let plugin = InTreePlugin::find(|plugin| object["spec"]["csi"]["driver"] == plugin.driver())?;
    Some(volume_to_in_tree(plugin, object))
}

/// Fills in what a translated handle leaves unspecified, from the ID that the driver gives the
/// node. Only GCE PD has such handles; any other is returned as it is.
///
/// ```
/// use nodeplug_kube::migration::{InTreePlugin, TranslateError, repair_volume_handle};
///
/// let handle = "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/data";
/// let node_id = "projects/shop/zones/us-east1-b/instances/node-1";
/// let repaired = repair_volume_handle(InTreePlugin::GcePd, handle, node_id)?;
/// assert_eq!(repaired, "projects/shop/zones/us-east1-b/disks/data");
/// # Ok::<(), TranslateError>(())
/// ```
///
/// # Errors
///
/// Fails for GCE PD if the handle is malformed, or if the node's ID is needed and is malformed.
pub fn repair_volume_handle(
    plugin: InTreePlugin,
    handle: &str,
    node_id: &str,
) -> std::result::Result<String, TranslateError> {
    translator(plugin).repair_handle(handle, node_id)
}

/// The plugin whose source is set in a PV's spec, or in a pod's volume.
pub(crate) fn plugin_of(sources: &Value) -> Option<InTreePlugin> {
    InTreePlugin::find(|plugin| !sources[plugin.volume_field()].is_null())
}

/// Translates a PersistentVolume that has the source of `plugin`.
pub(crate) fn volume_to_csi(plugin: InTreePlugin, object: &Value) -> Result<Translated> {
    let mut volume = Volume::read(object)?;
    let source = only_source(plugin, &object["spec"], "spec")?;
    let csi = translator(plugin).to_csi(&source, &mut volume)?;
    volume.warn_if(doubts::of_handle(plugin, &csi.handle));
    Ok(volume.replace_source(plugin.volume_field(), "csi", csi.into_json(plugin.driver())))
}

/// Translates one volume of a pod in `namespace` into a PersistentVolume. Errors call it `path`.
pub(crate) fn inline_to_csi(
    plugin: InTreePlugin,
    inline: &Value,
    path: &str,
    namespace: &str,
) -> Result<Translated> {
    let source = only_source(plugin, inline, path)?;
    let name = Fields::new(inline, path)?.text("name")?;
    let namespace = match namespace {
        "" => "default",
        _ if namespace.len() > MAX_SHORT_TEXT => {
            return Err(TranslateError::new("metadata.namespace", TOO_LONG));
        }
        namespace => namespace,
    };
    // The source follows the rules for a PV that has the volume's name and is claimed from the
    // pod's namespace.
    let mut volume = Volume::read(&json!({
        "metadata": {"name": name},
        "spec": {"claimRef": {"namespace": namespace}},
    }))?;
    let translator = translator(plugin);
    let csi = translator.to_csi(&source, &mut volume)?;
    volume.warn_if(doubts::of_handle(plugin, &csi.handle));
    let inline = translator.inline_volume(plugin.driver(), &source, csi)?;

    // As upstream's, the PV has no capacity and no node affinity.
    let object = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": inline.name},
        "spec": {
            "csi": inline.csi.into_json(plugin.driver()),
            "accessModes": [inline.access_mode],
            "volumeMode": "Filesystem",
        },
    });
    Ok(Translated {
        object,
        warnings: volume.into_warnings(),
        inline_name: Some(name),
    })
}

fn pod_volumes_to_csi(object: &Value) -> Vec<Result<Translated>> {
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
    let mut results = Vec::new();
    for pointer in POD_VOLUMES {
        let Some(Value::Array(volumes)) = object.pointer(pointer) else {
            continue;
        };
        let list_path = pointer.trim_start_matches('/').replace('/', ".");
        for (index, volume) in volumes.iter().enumerate() {
            if let Some(plugin) = plugin_of(volume) {
                let path = format!("{list_path}[{index}]");
                results.push(inline_to_csi(plugin, volume, &path, namespace));
            }
        }
    }
    results
}

fn class_to_csi(plugin: InTreePlugin, object: &Value) -> Result<Translated> {
    let mut class = Class::read(object)?;
    translator(plugin).class_to_csi(&mut class)?;
    Ok(class.finish(plugin.driver()))
}

fn volume_to_in_tree(plugin: InTreePlugin, object: &Value) -> Result<Translated> {
    let csi = CsiSource::read(&Fields::new(&object["spec"]["csi"], "spec.csi")?)?;
    let mut volume = Volume::read(object)?;
    let source = translator(plugin).to_in_tree(&csi, &mut volume)?;
    Ok(volume.replace_source("csi", plugin.volume_field(), source))
}

/// The source of `plugin` in `sources`, provided that no CSI or other migratable source is set.
fn only_source<'a>(plugin: InTreePlugin, sources: &'a Value, path: &str) -> Result<Fields<'a>> {
    let field = plugin.volume_field();
    let in_tree_fields = InTreePlugin::ALL.iter().map(|other| other.volume_field());
    for other in in_tree_fields.chain(["csi"]) {
        if other != field && !sources[other].is_null() {
            let reason = format!("a volume has one source, and {field} is set too");
            return Err(TranslateError::new(format!("{path}.{other}"), reason));
        }
    }
    Fields::new(&sources[field], &format!("{path}.{field}"))
}
