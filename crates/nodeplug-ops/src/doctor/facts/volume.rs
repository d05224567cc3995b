//! One volume of a pod: its PersistentVolumeClaim, its PersistentVolume, its backend and its
//! attachment.

use k8s_openapi::api::core::v1::{self as core, PersistentVolume};
use nodeplug_kube::migration::{self, Controller, InTreePlugin, RemovedPlugin, Route};
use serde::Deserialize;
use serde_json::{Value, json};

use super::ReadResult;
use super::objects::{Claim, CsiNode, Event, NodeSelector, StorageClass, Volume, VolumeAttachment};

pub(crate) struct VolumeFacts {
    /// The volume's name in the pod spec.
    pub(crate) name: String,
    /// `None` for an inline volume.
    pub(crate) claim: Option<ClaimFacts>,
    /// The volume as the pod spec defines it.
    pub(crate) inline: core::Volume,
    /// `None` until `resolve_backend` has run. It stays `None` if the volume has a
    /// PersistentVolumeClaim but no known PersistentVolume, for example because the claim is
    /// unbound.
    pub(crate) backend: Option<ReadResult<Backend>>,
    pub(crate) attachment: ReadResult<Option<VolumeAttachment>>,
}

pub(crate) struct ClaimFacts {
    pub(crate) name: String,
    pub(crate) claim: ReadResult<Option<Claim>>,
    pub(crate) volume: ReadResult<Option<PersistentVolume>>,
    /// The PersistentVolumeClaim's events. Like the StorageClasses in `classes`, they are read only
    /// if the claim is not bound.
    pub(crate) events: ReadResult<Vec<Event>>,
    pub(crate) classes: ReadResult<Vec<StorageClass>>,
}

/// The driver or plugin that mounts a volume on one node.
pub(crate) enum Backend {
    Csi(CsiVolume),
    Flex {
        driver: String,
    },
    /// The volume is migrated to CSI, but has a field that cannot be translated.
    Untranslatable {
        plugin: InTreePlugin,
        reason: String,
    },
    /// Nothing can mount the volume, because this Kubernetes version has removed its plugin.
    Removed(RemovedPlugin),
    /// The kubelet mounts the volume itself, with the in-tree plugin of this name.
    InTree(String),
}

pub(crate) struct CsiVolume {
    pub(crate) driver: String,
    /// `None` for an inline CSI volume, which is never attached.
    pub(crate) handle: Option<String>,
    /// The name that events use for the volume.
    pub(crate) name: String,
    pub(crate) migrated_from: Option<InTreePlugin>,
}

impl VolumeFacts {
    /// Whether the volume's PersistentVolumeClaim is unbound, and `driver` is the provisioner of
    /// its StorageClass, either directly or through CSI migration. A bound claim never matches,
    /// because the StorageClasses are not read for it.
    pub(crate) fn will_be_provisioned_by(&self, driver: &str) -> bool {
        let Some(ClaimFacts {
            claim: Ok(Some(claim)),
            classes: Ok(classes),
            ..
        }) = &self.claim
        else {
            return false;
        };
        let name = &claim.spec.storage_class_name;
        let Some(class) = classes.iter().find(|class| class.metadata.name == *name) else {
            return false;
        };
        let is_migrated_to_driver =
            |plugin: &InTreePlugin| plugin.name() == class.provisioner && plugin.driver() == driver;
        class.provisioner == driver || InTreePlugin::ALL.iter().any(is_migrated_to_driver)
    }

    /// Returns `None` for a volume that never needs a plugin.
    pub(crate) fn new(volume: &Volume) -> Option<Self> {
        if !Self::may_need_plugin(volume) {
            return None;
        }
        let mut object = Value::Object(volume.source.clone());
        object["name"] = volume.name.clone().into();
        Some(Self {
            name: volume.name.clone(),
            claim: None,
            inline: core::Volume::deserialize(object).ok()?,
            backend: None,
            attachment: Ok(None),
        })
    }

    pub(super) fn may_need_plugin(volume: &Volume) -> bool {
        let migratable = InTreePlugin::ALL.iter().map(|plugin| plugin.volume_field());
        let removed = RemovedPlugin::ALL
            .iter()
            .map(|plugin| plugin.volume_field());
        let mut types = migratable.chain(removed).chain([
            "persistentVolumeClaim",
            "ephemeral",
            "csi",
            "flexVolume",
        ]);
        types.any(|name| volume.source.contains_key(name))
    }

    fn persistent_volume(&self) -> Option<&PersistentVolume> {
        self.claim.as_ref()?.volume.as_ref().ok()?.as_ref()
    }

    /// Returns the node affinity of the PersistentVolume.
    pub(crate) fn affinity(&self) -> Option<NodeSelector> {
        let required = &self
            .persistent_volume()?
            .spec
            .as_ref()?
            .node_affinity
            .as_ref()?
            .required;
        NodeSelector::deserialize(json!(required)).ok()
    }

    pub(crate) fn csi(&self) -> Option<&CsiVolume> {
        match &self.backend {
            Some(Ok(Backend::Csi(volume))) => Some(volume),
            _ => None,
        }
    }

    /// Determines the volume's backend on the node that has this CSINode, and stores it in
    /// `backend`.
    pub(crate) fn resolve_backend(
        &mut self,
        namespace: &str,
        controller: &ReadResult<Controller>,
        csinode: Option<&CsiNode>,
    ) {
        let (volume, source, name) = match (&self.claim, self.persistent_volume()) {
            (None, _) => (
                migration::Volume::Inline(&self.inline, namespace),
                json!(self.inline),
                self.name.clone(),
            ),
            (Some(_), Some(volume)) => (
                migration::Volume::Persistent(volume),
                json!(volume.spec),
                volume_name(volume),
            ),
            (Some(_), None) => return,
        };

        let backend = if let Some(driver) = source["csi"]["driver"].as_str() {
            Ok(Backend::Csi(CsiVolume {
                driver: driver.to_owned(),
                handle: source["csi"]["volumeHandle"].as_str().map(String::from),
                name,
                migrated_from: None,
            }))
        } else if let Some(driver) = source["flexVolume"]["driver"].as_str() {
            Ok(Backend::Flex {
                driver: driver.to_owned(),
            })
        } else {
            controller
                .clone()
                .map(|controller| backend_from_route(controller.route(volume, csinode)))
        };
        self.backend = Some(backend);
    }
}

fn backend_from_route(route: Route) -> Backend {
    match route {
        Route::Csi(plugin, volume) | Route::DriverMissing(plugin, volume) => {
            Backend::Csi(CsiVolume {
                driver: plugin.driver().to_owned(),
                name: volume_name(&volume),
                handle: volume.spec.and_then(|spec| Some(spec.csi?.volume_handle)),
                migrated_from: Some(plugin),
            })
        }
        Route::Untranslatable(plugin, error) => Backend::Untranslatable {
            plugin,
            reason: error.to_string(),
        },
        Route::Removed(plugin) => Backend::Removed(plugin),
        Route::InTree(plugin) | Route::NotKnownYet(plugin) => Backend::InTree(plugin.to_string()),
        _ => Backend::InTree("an in-tree plugin".into()),
    }
}

fn volume_name(volume: &PersistentVolume) -> String {
    volume.metadata.name.clone().unwrap_or_default()
}
