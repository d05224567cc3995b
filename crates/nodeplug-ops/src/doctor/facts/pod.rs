//! Reads one pod through the API server, with the objects that it references.

use futures_util::future::join_all;

use super::installed::Installed;
use super::node::NodeFacts;
use super::read_events;
use super::volume::VolumeFacts;
use crate::doctor::facts::objects::{DeviceClass, Event, Pod, ResourceClaim};
use crate::doctor::facts::reader::{Read, Reader, encode};

pub(crate) struct PodFacts {
    pub(crate) pod: Pod,
    pub(crate) events: Read<Vec<Event>>,
    /// Only the volumes that may need a plugin.
    pub(crate) volumes: Vec<VolumeFacts>,
    pub(crate) claims: Vec<DraClaim>,
}

pub(crate) struct DraClaim {
    /// The claim's name in the pod spec.
    pub(crate) reference: String,
    /// The name of the ResourceClaim. `None` until it has been created from its template.
    pub(crate) name: Option<String>,
    pub(crate) claim: Read<Option<ResourceClaim>>,
    /// These are read only for a claim that is not allocated.
    pub(crate) classes: Read<Vec<DeviceClass>>,
}

impl PodFacts {
    /// Reads the facts that do not depend on the pod's node. [`place_on`](Self::place_on) reads the
    /// rest.
    pub(crate) async fn read(reader: &Reader<'_>, installed: &Installed, pod: Pod) -> Self {
        let volumes = pod
            .spec
            .volumes
            .iter()
            .map(|volume| VolumeFacts::read(reader, &pod, volume));
        let claims = pod.spec.resource_claims.iter().map(|claim| {
            let mut statuses = pod.status.resource_claim_statuses.iter();
            let from_template = statuses.find(|status| status.name == claim.name);
            let name = claim
                .resource_claim_name
                .as_ref()
                .or_else(|| from_template?.resource_claim_name.as_ref());
            DraClaim::read(reader, installed, &pod, claim.name.clone(), name.cloned())
        });

        let (events, volumes, claims) = tokio::join!(
            read_events(reader, &pod.metadata),
            join_all(volumes),
            join_all(claims)
        );
        Self {
            volumes: volumes.into_iter().flatten().collect(),
            pod,
            events,
            claims,
        }
    }

    pub(crate) async fn place_on(
        &mut self,
        reader: &Reader<'_>,
        installed: &Installed,
        node: &NodeFacts,
    ) {
        let controller = installed.controller();
        for volume in &mut self.volumes {
            volume.route(
                &self.pod.metadata.namespace,
                &controller,
                node.known_csinode(),
            );
        }
        if self.pod.is_being_prepared() {
            let volumes = self.volumes.iter_mut();
            join_all(volumes.map(|volume| volume.read_attachment(reader, &node.name))).await;
        }
    }

    pub(crate) fn may_need_plugin(pod: &Pod) -> bool {
        let spec = &pod.spec;
        spec.volumes.iter().any(VolumeFacts::may_need_plugin)
            || !spec.devices().is_empty()
            || !spec.resource_claims.is_empty()
    }

    /// Returns the CSI drivers that the pod is known to need.
    pub(crate) fn csi_drivers(&self) -> impl Iterator<Item = &str> {
        self.volumes
            .iter()
            .filter_map(|volume| Some(volume.csi()?.driver.as_str()))
    }
}

impl DraClaim {
    async fn read(
        reader: &Reader<'_>,
        installed: &Installed,
        pod: &Pod,
        reference: String,
        name: Option<String>,
    ) -> Self {
        let api = installed.dra_api();
        let mut claim: Read<Option<ResourceClaim>> = Ok(None);
        if let Some(name) = &name {
            let path = format!(
                "{api}/namespaces/{}/resourceclaims/{}",
                encode(&pod.metadata.namespace),
                encode(name)
            );
            claim = reader
                .get(&format!("the ResourceClaim {name}"), &path)
                .await;
        }

        let mut classes = Ok(Vec::new());
        if matches!(&claim, Ok(Some(claim)) if claim.allocated_drivers().is_none()) {
            classes = reader
                .list("the DeviceClasses", &format!("{api}/deviceclasses"))
                .await;
        }
        Self {
            reference,
            name,
            claim,
            classes,
        }
    }
}
