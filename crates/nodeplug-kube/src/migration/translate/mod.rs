//! In-tree volumes as CSI volumes, and back. It works on JSON, so that fields which it does not know are kept.

mod class;
mod fields;
mod plugins;
mod topology;
mod volume;

use class::Class;
use fields::Fields;
use plugins::{aws_ebs, azure_disk, azure_file, cinder, gce_pd, portworx, vsphere};
use serde_json::{Value, json};
use volume::{Csi, Volume};

use super::InTreePlugin;

type Result<T> = std::result::Result<T, TranslateError>;

const READ_WRITE_ONCE: &str = "ReadWriteOnce";
const READ_ONLY_MANY: &str = "ReadOnlyMany";
const READ_WRITE_MANY: &str = "ReadWriteMany";

/// Where Pods, workloads, CronJobs and PodTemplates keep a pod's volumes.
const POD_VOLUMES: [&str; 4] = [
    "/spec/volumes",
    "/spec/template/spec/volumes",
    "/spec/jobTemplate/spec/template/spec/volumes",
    "/template/spec/volumes",
];

/// The rules of one plugin.
trait Translator {
    fn to_csi(&self, source: &Fields<'_>, volume: &mut Volume) -> Result<Csi>;

    /// The name and the access mode of the PV that stands for an inline volume.
    fn inline(
        &self,
        driver: &str,
        _source: &Fields<'_>,
        csi: &mut Csi,
    ) -> Result<(String, &'static str)> {
        Ok((format!("{driver}-{}", csi.handle), READ_WRITE_ONCE))
    }

    /// Returns the in-tree source.
    fn to_in_tree(&self, csi: &Csi, volume: &mut Volume) -> Result<Value>;

    fn class(&self, class: &mut Class) -> Result<()>;
}

fn translator(plugin: InTreePlugin) -> &'static dyn Translator {
    match plugin {
        InTreePlugin::AwsEbs => &aws_ebs::AwsEbs,
        InTreePlugin::AzureDisk => &azure_disk::AzureDisk,
        InTreePlugin::AzureFile => &azure_file::AzureFile,
        InTreePlugin::Cinder => &cinder::Cinder,
        InTreePlugin::GcePd => &gce_pd::GcePd,
        InTreePlugin::Portworx => &portworx::Portworx,
        InTreePlugin::Vsphere => &vsphere::Vsphere,
    }
}

/// A translated object.
#[derive(Debug, Clone, PartialEq)]
pub struct Translated {
    object: Value,
    warnings: Vec<String>,
}

impl Translated {
    /// What was lost on the way. Kubernetes loses the same, silently.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The PersistentVolume or StorageClass.
    pub fn into_object(self) -> Value {
        self.object
    }
}

/// A field keeps an object from being translated.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {reason}")]
pub struct TranslateError {
    field: String,
    reason: String,
}

impl TranslateError {
    pub(super) fn new(field: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            reason: reason.into(),
        }
    }

    /// The field's path, such as `spec.csi.volumeHandle`.
    pub fn field(&self) -> &str {
        &self.field
    }
}

/// Translates a PersistentVolume, a StorageClass, or each inline volume of a Pod or a workload, which becomes a
/// PersistentVolume. The result is empty if nothing in the object is migratable.
///
/// A typed object converts with `serde_json::to_value`.
pub fn manifest_to_csi(object: &Value) -> Vec<std::result::Result<Translated, TranslateError>> {
    match object["kind"].as_str() {
        Some("PersistentVolume") => {
            Vec::from_iter(plugin_of(&object["spec"]).map(|plugin| volume_to_csi(plugin, object)))
        }
        Some("StorageClass") => {
            let plugin = InTreePlugin::find(|plugin| object["provisioner"] == plugin.name());
            Vec::from_iter(plugin.map(|plugin| class_to_csi(plugin, object)))
        }
        _ => {
            let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
            let lists = POD_VOLUMES
                .into_iter()
                .filter_map(|pointer| Some((pointer, object.pointer(pointer)?.as_array()?)));
            let volumes = lists.flat_map(|(pointer, volumes)| {
                volumes
                    .iter()
                    .enumerate()
                    .map(move |volume| (pointer, volume))
            });
            let translate = |(pointer, (index, volume)): (&str, (usize, &Value))| {
                let path = format!("{}[{index}]", pointer[1..].replace('/', "."));
                Some(inline_to_csi(plugin_of(volume)?, volume, &path, namespace))
            };
            volumes.filter_map(translate).collect()
        }
    }
}

/// Translates a PersistentVolume back. `None` for any other object, and for a driver that replaces no plugin.
pub fn manifest_to_in_tree(
    object: &Value,
) -> Option<std::result::Result<Translated, TranslateError>> {
    let plugin = InTreePlugin::find(|plugin| object["spec"]["csi"]["driver"] == plugin.driver())?;
    let translate = || {
        let csi = Csi::read(&Fields::new(&object["spec"]["csi"], "spec.csi")?)?;
        let mut volume = Volume::read(object)?;
        let source = translator(plugin).to_in_tree(&csi, &mut volume)?;
        Ok(volume.finish("csi", plugin.volume_field(), source))
    };
    (object["kind"] == "PersistentVolume").then(translate)
}

/// Fills in what a translated handle leaves unspecified, from the ID that the driver gives the node. Only GCE PD has
/// such handles; any other is returned as it is.
pub fn repair_volume_handle(
    plugin: InTreePlugin,
    handle: &str,
    node_id: &str,
) -> std::result::Result<String, TranslateError> {
    if plugin == InTreePlugin::GcePd {
        gce_pd::repair_handle(handle, node_id)
    } else {
        Ok(handle.into())
    }
}

/// The plugin whose source is set in a PV's spec, or in a pod's volume.
pub(super) fn plugin_of(sources: &Value) -> Option<InTreePlugin> {
    InTreePlugin::find(|plugin| !sources[plugin.volume_field()].is_null())
}

fn source<'a>(plugin: InTreePlugin, sources: &'a Value, path: &str) -> Result<Fields<'a>> {
    let is_rival = |other: &&str| *other != plugin.volume_field() && !sources[other].is_null();
    if let Some(other) = InTreePlugin::ALL
        .iter()
        .map(|plugin| plugin.volume_field())
        .chain(["csi"])
        .find(is_rival)
    {
        return Err(TranslateError::new(
            format!("{path}.{other}"),
            format!(
                "a volume has one source, and {} is set too",
                plugin.volume_field()
            ),
        ));
    }
    Fields::new(
        &sources[plugin.volume_field()],
        &format!("{path}.{}", plugin.volume_field()),
    )
}

pub(super) fn volume_to_csi(plugin: InTreePlugin, object: &Value) -> Result<Translated> {
    let mut volume = Volume::read(object)?;
    let csi = translator(plugin).to_csi(&source(plugin, &object["spec"], "spec")?, &mut volume)?;
    Ok(volume.finish(plugin.volume_field(), "csi", csi.write(plugin.driver())))
}

/// An inline volume follows the rules for a PV that has the volume's name and is claimed from the pod's namespace.
pub(super) fn inline_to_csi(
    plugin: InTreePlugin,
    inline: &Value,
    path: &str,
    namespace: &str,
) -> Result<Translated> {
    let source = source(plugin, inline, path)?;
    let claim = json!({"namespace": if namespace.is_empty() { "default" } else { namespace }});
    let mut volume = Volume::read(
        &json!({"metadata": {"name": Fields::new(inline, path)?.text("name")?}, "spec": {"claimRef": claim}}),
    )?;
    let mut csi = translator(plugin).to_csi(&source, &mut volume)?;
    let (name, mode) = translator(plugin).inline(plugin.driver(), &source, &mut csi)?;
    let spec = json!({"csi": csi.write(plugin.driver()), "accessModes": [mode], "volumeMode": "Filesystem"});
    let object = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec});
    Ok(Translated {
        object,
        warnings: volume.warnings,
    })
}

fn class_to_csi(plugin: InTreePlugin, object: &Value) -> Result<Translated> {
    let mut class = Class::read(object)?;
    translator(plugin).class(&mut class)?;
    Ok(class.finish(plugin.driver()))
}

fn access_mode(source: &Fields<'_>) -> Result<&'static str> {
    Ok(if source.flag("readOnly")? {
        READ_ONLY_MANY
    } else {
        READ_WRITE_ONCE
    })
}
