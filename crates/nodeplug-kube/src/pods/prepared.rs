//! The devices of a pod's prepared ResourceClaims, and which container gets which.

use std::collections::BTreeMap;

use nodeplug::dra;

use super::pod::Pod;
use super::record::{PreparedClaim, PreparedDevice};
use super::shared::Shared;
use crate::objects::Container;

/// The devices of a pod's ResourceClaims. See [`Pods`](super::Pods) for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PreparedClaims {
    by_container: BTreeMap<String, Vec<dra::Device>>,
}

impl PreparedClaims {
    pub(super) fn new(pod: &Pod, claims: &[PreparedClaim]) -> Self {
        let mut by_container = BTreeMap::new();
        for container in pod.spec().all_containers() {
            let mut devices = Vec::new();
            for device in uses_of(pod, container, claims)
                .flat_map(ClaimUse::devices)
                .map(PreparedDevice::to_device)
            {
                if !devices.contains(&device) {
                    devices.push(device);
                }
            }
            by_container.insert(container.name.clone(), devices);
        }
        Self { by_container }
    }

    /// Returns the devices that a container requested, through a claim or as an extended resource.
    /// Pass their CDI IDs to the container runtime.
    pub fn of(&self, container: &str) -> &[dra::Device] {
        self.by_container.get(container).map_or(&[], Vec::as_slice)
    }
}

/// A container's use of a whole claim, or of one request in it.
#[derive(Clone, Copy)]
pub(super) struct ClaimUse<'a> {
    pub(super) claim: &'a PreparedClaim,
    /// Empty for the whole claim.
    pub(super) request: &'a str,
}

impl<'a> ClaimUse<'a> {
    pub(super) fn devices(self) -> impl Iterator<Item = &'a PreparedDevice> {
        // A subrequest is named `REQUEST/SUBREQUEST`.
        let is_match = move |name: &String| name.split('/').next() == Some(self.request);
        self.claim.devices.iter().filter(move |device| {
            self.request.is_empty()
                || device.request_names.is_empty()
                || device.request_names.iter().any(is_match)
        })
    }
}

pub(super) fn uses_of<'a>(
    pod: &'a Pod,
    container: &'a Container,
    claims: &'a [PreparedClaim],
) -> impl Iterator<Item = ClaimUse<'a>> {
    let named = container
        .resources
        .claims
        .iter()
        .map(|it| (Some(&it.name), &it.request));
    let extended = pod
        .request_mappings(&container.name)
        .map(|it| (None, &it.request_name));
    named.chain(extended).filter_map(|(name, request)| {
        let claim = claims
            .iter()
            .find(|claim| claim.pod_claim_name.as_ref() == name)?;
        Some(ClaimUse { claim, request })
    })
}

/// Returns the pod's claims, if they have been prepared since the node has booted.
pub(super) fn recorded_claims(shared: &Shared, uid: &str) -> Option<Vec<PreparedClaim>> {
    let prepared = shared.records.get(uid)?.prepared?;
    // The ID is empty if it cannot be read.
    (prepared.boot_id == shared.boot_id && !shared.boot_id.is_empty()).then_some(prepared.claims)
}

impl PreparedDevice {
    pub(super) fn new(driver: &str, device: &dra::Device) -> Self {
        Self {
            driver: driver.to_owned(),
            pool: device.pool_name().to_owned(),
            name: device.device_name().to_owned(),
            share_id: device.share_id().map(String::from),
            request_names: device.request_names().to_vec(),
            cdi_device_ids: device.cdi_device_ids().to_vec(),
        }
    }

    fn to_device(&self) -> dra::Device {
        let device = self.clone();
        dra::Device::new(
            device.request_names,
            device.pool,
            device.name,
            device.cdi_device_ids,
            device.share_id,
        )
    }
}
