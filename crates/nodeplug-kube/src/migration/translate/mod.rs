//! Translates in-tree volumes to CSI volumes and back.
//!
//! The rules are those of Kubernetes' csi-translation-lib, which the comments here call *upstream*.
//! Upstream's quirks are preserved, because a volume whose handle differs from the one that
//! Kubernetes computes would count as a different volume. Translation works on JSON, so that
//! unknown fields are preserved.
//!
//! This file finds the parts of an object that need translation. The rules for each plugin are in
//! [`plugins`].

mod class;
mod csi;
mod error;
mod fields;
mod plugins;
mod suspicious_values;
mod topology;
mod translated;
mod volume;

use serde_json::{Value, json};

use class::Class;
use csi::CsiSource;
use error::Result;
pub use error::TranslateError;
use fields::{Fields, MAX_STRING_LEN, TOO_LONG_REASON};
use plugins::translator;
pub use translated::Translated;
use volume::Volume;

use super::plugin::InTreePlugin;

/// The JSON pointers to the pod volumes in Pods, workloads, CronJobs and PodTemplates.
pub const POD_VOLUME_POINTERS: [&str; 4] = [
    "/spec/volumes",
    "/spec/template/spec/volumes",
    "/spec/jobTemplate/spec/template/spec/volumes",
    "/template/spec/volumes",
];

/// Translates a PersistentVolume, a StorageClass, or the inline volumes of a Pod or a workload to
/// CSI. Each inline volume becomes a PersistentVolume. The result is empty if nothing in the object
/// is migratable.
///
/// Convert a typed object with `serde_json::to_value` first. See [`Translated`] for an example.
///
/// # Errors
///
/// An item of the result is an error if a field is missing, has the wrong type, or has a value that
/// the driver does not support, or if a volume has two sources. A pod's other volumes are still
/// translated.
pub fn manifest_to_csi(object: &Value) -> Vec<std::result::Result<Translated, TranslateError>> {
    match object["kind"].as_str() {
        Some("PersistentVolume") => match find_migratable_plugin(&object["spec"]) {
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

/// Translates a CSI PersistentVolume back to in-tree.
///
/// Returns `None` for any other object, and for a volume whose driver does not replace an in-tree
/// plugin.
///
/// # Errors
///
/// Returns an error if a field is missing or has the wrong type, or if the handle is not in the
/// driver's format. It is also an error if the plugin needs a region and the zones in the node
/// affinity do not determine exactly one region.
pub fn manifest_to_in_tree(
    object: &Value,
) -> Option<std::result::Result<Translated, TranslateError>> {
    if object["kind"] != "PersistentVolume" {
        return None;
    }
    let plugin = InTreePlugin::find(|plugin| object["spec"]["csi"]["driver"] == plugin.driver())?;
    Some(volume_to_in_tree(plugin, object))
}

/// Fills in the `UNSPECIFIED` parts of a translated volume handle, using the node ID that the
/// driver reports. Only GCE PD handles have those parts. Any other handle is returned unchanged.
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
/// For GCE PD, returns an error if the handle is malformed, or if the node ID is needed and is
/// malformed.
pub fn repair_volume_handle(
    plugin: InTreePlugin,
    handle: &str,
    node_id: &str,
) -> std::result::Result<String, TranslateError> {
    translator(plugin).repair_handle(handle, node_id)
}

/// Returns the migratable plugin whose volume source is set in `sources`, which is a PV's spec or a
/// pod's volume.
pub(crate) fn find_migratable_plugin(sources: &Value) -> Option<InTreePlugin> {
    InTreePlugin::find(|plugin| !sources[plugin.volume_field()].is_null())
}

/// Translates a PersistentVolume that has the source of `plugin`.
pub(crate) fn volume_to_csi(plugin: InTreePlugin, object: &Value) -> Result<Translated> {
    let mut volume = Volume::read(object)?;
    let source = read_sole_source(plugin, &object["spec"], "spec")?;
    let csi = translator(plugin).to_csi(&source, &mut volume)?;
    volume.warn_if_some(suspicious_values::check_handle(plugin, &csi.handle));
    Ok(volume.replace_source(plugin.volume_field(), "csi", csi.into_json(plugin.driver())))
}

/// Translates an inline volume of a pod in `namespace` into a PersistentVolume. `path` is the
/// volume's field path, for use in errors.
pub(crate) fn inline_to_csi(
    plugin: InTreePlugin,
    inline: &Value,
    path: &str,
    namespace: &str,
) -> Result<Translated> {
    let source = read_sole_source(plugin, inline, path)?;
    let name = Fields::new(inline, path)?.string_or_empty("name")?;
    let namespace = match namespace {
        "" => "default",
        _ if namespace.len() > MAX_STRING_LEN => {
            return Err(TranslateError::new("metadata.namespace", TOO_LONG_REASON));
        }
        namespace => namespace,
    };
    // Translate the source as if it belonged to a PV that has the volume's name and a claim in the
    // pod's namespace.
    let mut volume = Volume::read(&json!({
        "metadata": {"name": name},
        "spec": {"claimRef": {"namespace": namespace}},
    }))?;
    let translator = translator(plugin);
    let csi = translator.to_csi(&source, &mut volume)?;
    volume.warn_if_some(suspicious_values::check_handle(plugin, &csi.handle));
    let inline_pv = translator.inline_volume_pv(plugin.driver(), &source, csi)?;

    // As in upstream, the PV has no capacity and no node affinity.
    let object = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": inline_pv.name},
        "spec": {
            "csi": inline_pv.csi.into_json(plugin.driver()),
            "accessModes": [inline_pv.access_mode],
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
    for pointer in POD_VOLUME_POINTERS {
        let Some(Value::Array(volumes)) = object.pointer(pointer) else {
            continue;
        };
        let list_path = pointer.trim_start_matches('/').replace('/', ".");
        for (index, volume) in volumes.iter().enumerate() {
            if let Some(plugin) = find_migratable_plugin(volume) {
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

/// Returns the source of `plugin` in `sources`, or an error if a CSI source or another migratable
/// source is also set.
fn read_sole_source<'a>(
    plugin: InTreePlugin,
    sources: &'a Value,
    path: &str,
) -> Result<Fields<'a>> {
    let field = plugin.volume_field();
    let in_tree_fields = InTreePlugin::ALL.iter().map(|other| other.volume_field());
    for other in in_tree_fields.chain(["csi"]) {
        if other != field && !sources[other].is_null() {
            let reason = format!("a volume can have only one source, but {field} is also set");
            return Err(TranslateError::new(format!("{path}.{other}"), reason));
        }
    }
    Fields::new(&sources[field], &format!("{path}.{field}"))
}
