//! Prepares and unprepares a pod's ResourceClaims through their DRA drivers.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use nodeplug::dra;
use nodeplug_util::text::with_causes;
use tokio::sync::OwnedMutexGuard;

use super::cluster::ObjectName;
use super::error::{Error, ErrorKind};
use super::pending::PendingRequest;
use super::pod::Pod;
use super::prepared::{self, PreparedClaims};
use super::record::{ClaimRecord, Prepared, PreparedClaim, PreparedDevice, Record};
use super::shared::{LockKey, Shared};
use crate::objects::{self, PodResourceClaim, ResourceClaim};

/// A container can request any DeviceClass as the extended resource with this prefix and its name.
const DEVICE_CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";

/// A claim that is allocated, and reserved for the pod.
struct AllocatedClaim {
    /// The claim's name in the pod's `spec.resourceClaims`, by which containers refer to it. It
    /// is `None` for the claim that provides the pod's extended resources.
    pod_claim_name: Option<String>,
    record: ClaimRecord,
    drivers: BTreeSet<String>,
}

/// The prepared devices, keyed by the UID of their claim.
type DevicesByClaim = BTreeMap<String, Vec<PreparedDevice>>;

pub(super) async fn prepare(
    shared: &Shared,
    pod: &Pod,
    request: &PendingRequest,
) -> Result<PreparedClaims, Error> {
    shared.records.ensure_loaded(pod.uid()).await?;
    // A container must be able to restart while its driver or the API server is away.
    if let Some(claims) = prepared::recorded_claims(shared, pod.uid()) {
        return Ok(PreparedClaims::new(pod, &claims));
    }
    // The reads are cancellable, so that releasing the pod never waits for the API server.
    let claims = request
        .run_until_cancelled(read_claims(shared, pod))
        .await?;
    if claims.is_empty() {
        return Ok(PreparedClaims::default());
    }

    let mut by_driver: BTreeMap<String, BTreeSet<ClaimRecord>> = BTreeMap::new();
    for claim in &claims {
        for driver in &claim.drivers {
            let driver_claims = by_driver.entry(driver.clone()).or_default();
            driver_claims.insert(claim.record.clone());
        }
    }

    let calls = by_driver
        .iter()
        .map(|(driver, claims)| prepare_with_driver(shared, pod, request, driver, claims));
    let mut prepared = DevicesByClaim::new();
    let mut results = Vec::new();
    for result in join_all(calls).await {
        results.push(result.map(|driver_devices| {
            for (uid, devices) in driver_devices {
                prepared.entry(uid).or_default().extend(devices);
            }
        }));
    }
    Error::join(results)?;

    let claims = Vec::from_iter(claims.into_iter().map(|claim| PreparedClaim {
        devices: prepared.get(&claim.record.uid).cloned().unwrap_or_default(),
        pod_claim_name: claim.pod_claim_name,
        name: claim.record.name,
    }));
    let result = PreparedClaims::new(pod, &claims);
    let boot_id = shared.boot_id.clone();
    let store = |record: &mut Record| record.prepared = Some(Prepared { boot_id, claims });
    shared.records.edit(pod.uid(), store).await?;
    Ok(result)
}

async fn read_claims(shared: &Shared, pod: &Pod) -> Result<Vec<AllocatedClaim>, Error> {
    let pod = &pod_with_claim_names(shared, pod).await?;
    let references = &pod.spec().resource_claims;
    let mut claims = Vec::new();
    let mut results = Vec::new();
    for result in join_all(
        references
            .iter()
            .map(|claim| read_claim(shared, pod, claim)),
    )
    .await
    {
        results.push(result.map(|claim| claims.extend(claim)));
    }
    results.push(
        read_extended_resource_claim(shared, pod)
            .await
            .map(|claim| claims.extend(claim)),
    );
    Error::join(results).map(|()| claims)
}

/// Reads the claim that the scheduler creates if DRA provides an extended resource of the pod.
async fn read_extended_resource_claim(
    shared: &Shared,
    pod: &Pod,
) -> Result<Option<AllocatedClaim>, Error> {
    for container in pod.spec().all_containers() {
        for (resource, limit) in &container.resources.limits {
            if resource.starts_with(DEVICE_CLASS_PREFIX)
                && limit.count() != Some(0)
                && !pod
                    .request_mappings(&container.name)
                    .any(|it| it.resource_name == *resource)
            {
                return Err(Error::not_ready(format!(
                    "the container {} requests {resource}, but the pod's status.extendedResourceClaimStatus has no request for it; only the scheduler allocates that resource, with the feature gate DRAExtendedResource",
                    container.name
                )));
            }
        }
    }
    match &pod.status().extended_resource_claim_status {
        Some(status) => read_reserved_claim(shared, pod, &status.resource_claim_name, None, false)
            .await
            .map(Some),
        None => Ok(None),
    }
}

/// Returns a copy of the pod whose status names the claims that were created from templates. The
/// caller's copy may predate those claims, in which case the pod is read again.
async fn pod_with_claim_names(shared: &Shared, pod: &Pod) -> Result<Pod, Error> {
    let references = pod.spec().resource_claims.iter();
    let templates = references.filter(|reference| reference.resource_claim_name.is_none());
    if templates.count() <= pod.status().resource_claim_statuses.len() {
        return Ok(pod.clone());
    }
    let object_name = ObjectName::Pod(pod.namespace(), pod.name());
    match shared.cluster()?.find::<objects::Pod>(object_name).await? {
        Some(newer) if newer.metadata.uid == pod.uid() => Pod::from_object(newer),
        _ => Err(Error::invalid(format!("{object_name} has been deleted"))),
    }
}

/// Reads and checks one of the pod's claims. Returns `None` if `reference` names a template, and
/// the pod's status says that no claim had to be created from that template.
async fn read_claim(
    shared: &Shared,
    pod: &Pod,
    reference: &PodResourceClaim,
) -> Result<Option<AllocatedClaim>, Error> {
    let pod_claim_name = reference.name.as_str();
    let is_from_template = reference.resource_claim_name.is_none();
    let mut resolved = reference;
    if is_from_template {
        let mut statuses = pod.status().resource_claim_statuses.iter();
        resolved = statuses
            .find(|status| status.name == pod_claim_name)
            .ok_or_else(|| {
                Error::not_ready(format!(
                    "no ResourceClaim has been created for {pod_claim_name} yet"
                ))
            })?;
    }
    let Some(name) = &resolved.resource_claim_name else {
        return Ok(None);
    };
    read_reserved_claim(shared, pod, name, Some(pod_claim_name), is_from_template)
        .await
        .map(Some)
}

async fn read_reserved_claim(
    shared: &Shared,
    pod: &Pod,
    name: &str,
    pod_claim_name: Option<&str>,
    is_from_template: bool,
) -> Result<AllocatedClaim, Error> {
    let object_name = ObjectName::ResourceClaim(pod.namespace(), name);
    let object: ResourceClaim = shared.cluster()?.require(object_name).await?;
    let mut consumers = object.status.reserved_for.iter();
    let problem = if is_from_template && !object.metadata.is_controlled_by(pod.uid()) {
        Some("was not created for this pod; delete it")
    } else if object.status.allocation.is_none() {
        Some("is not allocated yet")
    } else if !consumers.any(|consumer| consumer.uid == pod.uid()) {
        Some("is not reserved for this pod yet")
    } else {
        None
    };
    if let Some(problem) = problem {
        return Err(Error::not_ready(format!("{object_name} {problem}")));
    }

    let drivers = object.allocated_drivers().unwrap_or_default();
    Ok(AllocatedClaim {
        pod_claim_name: pod_claim_name.map(String::from),
        record: ClaimRecord {
            name: name.to_owned(),
            uid: object.metadata.uid.clone(),
        },
        drivers: drivers.into_iter().map(String::from).collect(),
    })
}

fn to_dra_claims(namespace: &str, claims: &BTreeSet<ClaimRecord>) -> Vec<dra::Claim> {
    let claims = claims.iter();
    claims
        .map(|claim| dra::Claim::new(namespace, &claim.name, &claim.uid))
        .collect()
}

fn claim_error(
    namespace: &str,
    claim: &ClaimRecord,
    driver: &str,
    error: &nodeplug::CallError,
) -> Error {
    let name = ObjectName::ResourceClaim(namespace, &claim.name);
    Error::plugin_failed(format!("{driver} returned an error for {name}: {error}"))
}

/// Locks each claim. All callers take the locks in UID order, so they cannot deadlock.
async fn lock_claims<'a>(
    shared: &Shared,
    driver: &str,
    claims: &'a BTreeSet<ClaimRecord>,
) -> BTreeMap<&'a str, OwnedMutexGuard<()>> {
    let mut guards = BTreeMap::new();
    for uid in BTreeSet::from_iter(claims.iter().map(|claim| claim.uid.as_str())) {
        let lock_key = LockKey::ResourceClaim(driver.to_owned(), uid.to_owned());
        guards.insert(uid, shared.lock(lock_key).await);
    }
    guards
}

/// Returns the `claims` that no pod record lists for `driver`. Only the records that match `filter`
/// are considered.
fn unrecorded_claims(
    shared: &Shared,
    driver: &str,
    claims: &BTreeSet<ClaimRecord>,
    filter: impl Fn(&Record) -> bool,
) -> BTreeSet<ClaimRecord> {
    let mut unrecorded = claims.clone();
    shared.records.for_each(|record| {
        if let Some(recorded) = record.claims.get(driver)
            && filter(record)
        {
            unrecorded.retain(|claim| !recorded.contains(claim));
        }
    });
    unrecorded
}

async fn remove_from_record(
    shared: &Shared,
    uid: &str,
    driver: &str,
    claims: &BTreeSet<ClaimRecord>,
) {
    let remove = |record: &mut Record| {
        if let Some(recorded) = record.claims.get_mut(driver) {
            recorded.retain(|claim| !claims.contains(claim));
        }
        record.claims.retain(|_, recorded| !recorded.is_empty());
    };
    shared.records.edit_for_teardown(uid, remove).await;
}

async fn find_driver(shared: &Shared, name: &str) -> Result<dra::Driver, Error> {
    shared.wait_for_discovery(dra::PLUGIN_TYPE, name).await?;
    shared.parts.dra.get(name).ok_or_else(|| {
        Error::plugin_absent(format!(
            "the DRA driver {name} is not registered on this node, or is unreachable; start it"
        ))
    })
}

fn call_error(driver: &str, error: &nodeplug::CallError) -> Error {
    let kind = match error.kind() {
        nodeplug::ErrorKind::Absent => ErrorKind::PluginAbsent,
        _ => ErrorKind::PluginFailed,
    };
    Error::new(kind, with_causes(error)).context(driver)
}

/// Prepares the pod's claims that belong to one driver.
///
/// A claim stays in the pod's record only if the driver may have prepared it. Otherwise a pod whose
/// driver was never reached could not be released until that driver appeared.
async fn prepare_with_driver(
    shared: &Shared,
    pod: &Pod,
    request: &PendingRequest,
    driver: &str,
    claims: &BTreeSet<ClaimRecord>,
) -> Result<DevicesByClaim, Error> {
    // If one of these claims is being unprepared for another pod, wait for that call to finish.
    let locking = async {
        let guards = lock_claims(shared, driver, claims).await;
        Ok((guards, find_driver(shared, driver).await?))
    };
    let (mut guards, client) = request.run_until_cancelled(locking).await?;

    let new_claims = unrecorded_claims(shared, driver, claims, |_| true);
    let add_claims = |record: &mut Record| {
        let recorded = record.claims.entry(driver.to_owned()).or_default();
        recorded.extend(claims.iter().cloned());
    };
    shared.records.upsert(pod, add_claims).await?;

    // During the driver call, keep the locks only for `new_claims`, which no pod record listed
    // before. If the call does not reach the driver, those claims are removed from this pod's
    // record again. Until that is known, another pod must not take their entries to mean that they
    // may have been prepared.
    guards.retain(|uid, _| new_claims.iter().any(|claim| claim.uid == *uid));
    let namespace = pod.namespace();
    let results = match client.prepare(&to_dra_claims(namespace, claims)).await {
        Ok(results) => results,
        Err(error) => {
            if matches!(
                error.kind(),
                nodeplug::ErrorKind::Absent | nodeplug::ErrorKind::Local
            ) {
                remove_from_record(shared, pod.uid(), driver, &new_claims).await;
            }
            return Err(call_error(driver, &error));
        }
    };

    let mut prepared = DevicesByClaim::new();
    let mut failures = Vec::new();
    for (claim, result) in claims.iter().zip(results) {
        match result {
            Ok(devices) => {
                let devices = devices
                    .iter()
                    .map(|device| PreparedDevice::new(driver, device));
                prepared.insert(claim.uid.clone(), devices.collect());
            }
            Err(error) => failures.push(Err(claim_error(namespace, claim, driver, &error))),
        }
    }
    Error::join(failures).map(|()| prepared)
}

pub(super) async fn unprepare(shared: &Shared, uid: &str) -> Result<(), Error> {
    shared.records.ensure_loaded(uid).await?;
    let Some(record) = shared.records.get(uid) else {
        return Ok(());
    };
    shared
        .records
        .edit_for_teardown(uid, |record| record.prepared = None)
        .await;
    let drivers = record.claims.iter();
    let calls =
        drivers.map(|(driver, claims)| unprepare_with_driver(shared, &record, driver, claims));
    Error::join(join_all(calls).await)
}

async fn unprepare_with_driver(
    shared: &Shared,
    pod_record: &Record,
    driver: &str,
    claims: &BTreeSet<ClaimRecord>,
) -> Result<(), Error> {
    // Hold the claims' locks until the pod's record is updated. Otherwise two pods that terminate
    // concurrently each see the other's entry, and neither unprepares the claim that they share.
    let _guards = lock_claims(shared, driver, claims).await;
    shared.records.ensure_all_loaded().await?;
    let unshared_claims =
        unrecorded_claims(shared, driver, claims, |other| other.uid != pod_record.uid);

    let mut released = claims.clone();
    let mut failures = Vec::new();
    if !unshared_claims.is_empty() {
        let client = find_driver(shared, driver).await?;
        let results = client
            .unprepare(&to_dra_claims(&pod_record.namespace, &unshared_claims))
            .await;
        let results = results.map_err(|error| call_error(driver, &error))?;
        for (claim, result) in unshared_claims.iter().zip(results) {
            if let Err(error) = result {
                released.remove(claim);
                failures.push(Err(claim_error(
                    &pod_record.namespace,
                    claim,
                    driver,
                    &error,
                )));
            }
        }
    }
    remove_from_record(shared, &pod_record.uid, driver, &released).await;
    Error::join(failures)
}
