//! A pod's ResourceClaims, which DRA drivers prepare.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use nodeplug::dra;
use serde_json::Value;

use super::cluster::Object;
use super::error::Error;
use super::json::{items, text};
use super::pod::Pod;
use super::record::{ClaimRecord, Record};
use super::shared::{Shared, Subject};

/// The devices of a pod's ResourceClaims. See [`Pods`](super::Pods) for an example.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PreparedClaims {
    by_container: BTreeMap<String, Vec<dra::Device>>,
}

impl PreparedClaims {
    /// The devices that a container asks for. Give the runtime their CDI IDs.
    pub fn of(&self, container: &str) -> &[dra::Device] {
        self.by_container.get(container).map_or(&[], Vec::as_slice)
    }
}

/// A claim that is allocated, and reserved for the pod.
struct Claim {
    /// What the pod's containers call it.
    alias: String,
    record: ClaimRecord,
    drivers: BTreeSet<String>,
}

/// The devices of each claim, by its UID.
type Prepared = BTreeMap<String, Vec<dra::Device>>;

pub(super) async fn prepare(shared: &Shared, pod: &Pod) -> Result<PreparedClaims, Error> {
    let pod = &with_claim_names(shared, pod).await?;
    let references = items(&pod.spec()["resourceClaims"]);
    let mut claims = Vec::new();
    let mut failures = Vec::new();
    for result in join_all(references.iter().map(|one| read(shared, pod, one))).await {
        failures.push(result.map(|claim| claims.extend(claim)));
    }
    Error::join(failures)?;
    if claims.is_empty() {
        return Ok(PreparedClaims::default());
    }

    let mut by_driver: BTreeMap<String, BTreeSet<ClaimRecord>> = BTreeMap::new();
    for claim in &claims {
        for driver in &claim.drivers {
            let of_driver = by_driver.entry(driver.clone()).or_default();
            of_driver.insert(claim.record.clone());
        }
    }
    shared.records.check(pod.uid()).await?;
    let note = |record: &mut Record| {
        for (driver, claims) in by_driver.clone() {
            record.claims.entry(driver).or_default().extend(claims);
        }
    };
    shared.records.add(pod, note).await?;

    let calls = by_driver
        .iter()
        .map(|(driver, claims)| prepare_on(shared, driver, pod.namespace(), claims));
    let mut prepared = Prepared::new();
    let mut failures = Vec::new();
    for result in join_all(calls).await {
        failures.push(result.map(|of_driver| {
            for (uid, devices) in of_driver {
                prepared.entry(uid).or_default().extend(devices);
            }
        }));
    }
    Error::join(failures)?;
    Ok(share_out(pod, &claims, &prepared))
}

/// The pod's status names the claims that are made from templates. The caller's copy may be from
/// before that.
async fn with_claim_names(shared: &Shared, pod: &Pod) -> Result<Pod, Error> {
    let references = items(&pod.spec()["resourceClaims"]).iter();
    let templates = references.filter(|reference| reference["resourceClaimName"].is_null());
    if templates.count() <= items(&pod.status()["resourceClaimStatuses"]).len() {
        return Ok(pod.clone());
    }
    let name = Object::Pod(pod.namespace(), pod.name());
    match shared.cluster()?.find(name).await? {
        Some(newer) if newer["metadata"]["uid"] == pod.uid() => Pod::new(&newer),
        _ => Err(Error::permanent(format!("{name} has been deleted"))),
    }
}

/// `None` for a template from which no claim was needed.
async fn read(shared: &Shared, pod: &Pod, reference: &Value) -> Result<Option<Claim>, Error> {
    let alias = text(&reference["name"]);
    let is_from_template = reference["resourceClaimName"].is_null();
    let mut source = reference;
    if is_from_template {
        let mut statuses = items(&pod.status()["resourceClaimStatuses"]).iter();
        source = statuses
            .find(|status| status["name"] == alias)
            .ok_or_else(|| {
                Error::retryable(format!("no ResourceClaim has been made for {alias} yet"))
            })?;
    }
    let Some(name) = source["resourceClaimName"].as_str() else {
        return Ok(None);
    };

    let object_name = Object::ResourceClaim(pod.namespace(), name);
    let object = shared.cluster()?.require(object_name).await?;
    let status = &object["status"];
    let is_reserved = |consumer: &Value| consumer["uid"] == pod.uid();
    let problem = if is_from_template && !pod.controls(&object) {
        Some("was not made for this pod; delete it")
    } else if status["allocation"].is_null() {
        Some("is not allocated yet")
    } else if !items(&status["reservedFor"]).iter().any(is_reserved) {
        Some("is not reserved for this pod yet")
    } else {
        None
    };
    if let Some(problem) = problem {
        return Err(Error::retryable(format!("{object_name} {problem}")));
    }

    let devices = items(&status["allocation"]["devices"]["results"]).iter();
    Ok(Some(Claim {
        alias: alias.to_owned(),
        record: ClaimRecord {
            name: name.to_owned(),
            uid: text(&object["metadata"]["uid"]).to_owned(),
        },
        drivers: devices.map(|one| text(&one["driver"]).to_owned()).collect(),
    }))
}

fn for_call(namespace: &str, claims: &BTreeSet<ClaimRecord>) -> Vec<dra::Claim> {
    let claims = claims.iter();
    claims
        .map(|claim| dra::Claim::new(namespace, &claim.name, &claim.uid))
        .collect()
}

fn failed(namespace: &str, claim: &ClaimRecord, driver: &str, error: &dra::ClaimError) -> Error {
    let name = Object::ResourceClaim(namespace, &claim.name);
    Error::retryable(format!("{driver} has failed {name}: {error}"))
}

async fn prepare_on(
    shared: &Shared,
    driver: &str,
    namespace: &str,
    claims: &BTreeSet<ClaimRecord>,
) -> Result<Prepared, Error> {
    shared.look_for(dra::PLUGIN_TYPE, driver).await?;
    // An unprepare that began before this pod's record had the claim has to end first.
    drop(shared.lock(Subject::DraDriver(driver.to_owned())).await);
    let request = for_call(namespace, claims);
    let results = shared.parts.dra.prepare(driver, &request).await;

    let mut prepared = Prepared::new();
    let mut failures = Vec::new();
    for (claim, result) in claims.iter().zip(results.map_err(Error::retryable)?) {
        match result {
            Ok(devices) => drop(prepared.insert(claim.uid.clone(), devices)),
            Err(error) => failures.push(Err(failed(namespace, claim, driver, &error))),
        }
    }
    Error::join(failures).map(|()| prepared)
}

/// A container names a claim, or one request of it.
fn share_out(pod: &Pod, claims: &[Claim], prepared: &Prepared) -> PreparedClaims {
    let mut by_container = BTreeMap::new();
    for container in pod.containers() {
        let mut devices = Vec::new();
        for wanted in items(&container["resources"]["claims"]) {
            let Some(claim) = claims.iter().find(|claim| wanted["name"] == claim.alias) else {
                continue;
            };
            for device in prepared.get(&claim.record.uid).into_iter().flatten() {
                if serves(device, text(&wanted["request"])) && !devices.contains(device) {
                    devices.push(device.clone());
                }
            }
        }
        by_container.insert(text(&container["name"]).to_owned(), devices);
    }
    PreparedClaims { by_container }
}

fn serves(device: &dra::Device, request: &str) -> bool {
    let names = device.request_names();
    // A subrequest is named `REQUEST/SUBREQUEST`.
    let is_it = |name: &String| name.split('/').next() == Some(request);
    request.is_empty() || names.is_empty() || names.iter().any(is_it)
}

pub(super) async fn unprepare(shared: &Shared, uid: &str) -> Result<(), Error> {
    shared.records.check(uid).await?;
    let Some(record) = shared.records.get(uid) else {
        return Ok(());
    };
    let drivers = record.claims.keys();
    Error::join(join_all(drivers.map(|driver| unprepare_on(shared, &record, driver))).await)
}

async fn unprepare_on(shared: &Shared, pod: &Record, driver: &str) -> Result<(), Error> {
    // Of two pods that end at once, the second has to see that the first has let go.
    let _turn = shared.lock(Subject::DraDriver(driver.to_owned())).await;
    shared.records.check_all().await?;
    let mut last_used = pod.claims.get(driver).cloned().unwrap_or_default();
    shared.records.for_each(|other| {
        if let Some(claims) = other.claims.get(driver)
            && other.uid != pod.uid
        {
            last_used.retain(|claim| !claims.contains(claim));
        }
    });

    let mut left = BTreeSet::new();
    let mut failures = Vec::new();
    if !last_used.is_empty() {
        shared.look_for(dra::PLUGIN_TYPE, driver).await?;
        let request = for_call(&pod.namespace, &last_used);
        let results = shared.parts.dra.unprepare(driver, &request).await;
        for (claim, result) in last_used.iter().zip(results.map_err(Error::retryable)?) {
            if let Err(error) = result {
                left.insert(claim.clone());
                failures.push(Err(failed(&pod.namespace, claim, driver, &error)));
            }
        }
    }

    let keep_left = |record: &mut Record| {
        record.claims.insert(driver.to_owned(), left);
        record.claims.retain(|_, claims| !claims.is_empty());
    };
    failures.push(shared.records.edit(&pod.uid, keep_left).await);
    Error::join(failures)
}
