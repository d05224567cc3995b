//! One volume of a pod: its PersistentVolumeClaim, its PersistentVolume, its backend and its
//! attachment.

use k8s_openapi::api::core::v1 as core;
use nodeplug_kube::migration::{self, Controller, InTreePlugin, RemovedPlugin, Route};
use serde::Deserialize;
use serde_json::{Value, json};

use super::objects::{CsiNode, Node, NodeSelector, PersistentVolume, Volume, VolumeAttachment};
use super::{ClaimFacts, ControllerFacts, ReadResult};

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
    /// The other nodes that have the volume, if it is not attached to the pod's node.
    pub(crate) other_nodes: Vec<AttachmentFacts>,
    /// The driver's controller, if the volume is waiting for its attacher.
    pub(crate) controller: ControllerFacts,
}

/// A node that a volume is attached to.
pub(crate) struct AttachmentFacts {
    pub(crate) node_name: String,
    pub(crate) node: ReadResult<Option<Node>>,
    /// `None` if the volume is not a CSI volume, or if the VolumeAttachments could not be listed.
    pub(crate) attachment: Option<VolumeAttachment>,
    /// The driver's controller, if the volume is being detached.
    pub(crate) controller: ControllerFacts,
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
        self.claim.as_ref().and_then(ClaimFacts::provisioner) == Some(driver)
    }

    /// Returns `None` for a volume that needs neither a plugin nor a storage server.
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
            other_nodes: Vec::new(),
            controller: ControllerFacts::NotRead,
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
            "nfs",
            "iscsi",
            "fc",
        ]);
        types.any(|name| volume.source.contains_key(name))
    }

    pub(crate) fn persistent_volume(&self) -> Option<&PersistentVolume> {
        self.claim.as_ref()?.known_volume()
    }

    /// Returns the name that the kubelet's events use for the volume.
    pub(crate) fn name_in_events(&self) -> &str {
        self.persistent_volume()
            .map_or(&self.name, |volume| &volume.metadata.name)
    }

    /// Returns the nodes that can reach the PersistentVolume, according to its node affinity or else
    /// its zone label.
    pub(crate) fn affinity(&self) -> Option<NodeSelector> {
        let volume = self.persistent_volume()?;
        if let Some(affinity) = volume.spec.required_affinity() {
            return Some(affinity.clone());
        }
        const ZONE_KEYS: [&str; 2] = [
            "topology.kubernetes.io/zone",
            "failure-domain.beta.kubernetes.io/zone",
        ];
        let zones = ZONE_KEYS
            .iter()
            .find_map(|key| volume.metadata.labels.get(*key))?;
        let zones = Vec::from_iter(zones.split("__"));
        let terms = ZONE_KEYS.map(
            |key| json!({"matchExpressions": [{"key": key, "operator": "In", "values": zones}]}),
        );
        // The scheduler lets a node without a zone use any volume.
        let no_zone = json!({"matchExpressions": ZONE_KEYS.map(|key| json!({"key": key, "operator": "DoesNotExist"}))});
        NodeSelector::deserialize(json!({"nodeSelectorTerms": [terms[0], terms[1], no_zone]})).ok()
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
        let manifest = self.persistent_volume().map(PersistentVolume::to_manifest);
        let persistent = manifest.and_then(|it| core::PersistentVolume::deserialize(it).ok());
        let (volume, source, name) = match (&self.claim, &persistent) {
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

fn volume_name(volume: &core::PersistentVolume) -> String {
    volume.metadata.name.clone().unwrap_or_default()
}
