//! Measures the usage and the condition of pods' CSI volumes.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use nodeplug::{csi, volume};

use super::paths;
use crate::pods::error::Error;
use crate::pods::metrics::Measurement;
use crate::pods::record::Plugin;
use crate::pods::shared::Shared;

const LOST_MOUNT: &str =
    "its mount is missing, or has lost its storage; mount the pod's volumes again";

/// Measures each of a pod's volumes whose driver reports usage.
pub(in crate::pods) async fn measure_pod(
    shared: &Shared,
    uid: &str,
) -> BTreeMap<String, Result<csi::Stats, Error>> {
    let volumes = shared.records.get(uid).map(|record| record.volumes);
    let calls = volumes.into_iter().flatten().map(async |(name, entry)| {
        let Plugin::Csi(reference) = entry.plugin else {
            return None;
        };
        let owner = paths::mount_owner(uid, &reference.name);
        match shared
            .parts
            .volumes
            .stats_of(&reference.volume, &owner)
            .await
        {
            Err(error) if error.is_unsupported() => None,
            result => Some((name, result.map_err(Error::from_volume))),
        }
    });
    join_all(calls).await.into_iter().flatten().collect()
}

/// Stores a volume's measurement for the metrics, and reports an abnormal condition on its pods. A
/// mount that is missing or dead concerns only its own pod.
pub(super) async fn measure(shared: &Shared, volume: &str) {
    let (manager, users) = (&shared.parts.volumes, shared.monitored.ready_users(volume));
    let mut problems: BTreeMap<String, String> = BTreeMap::new();
    for user in &users {
        if let Err(error) = manager.check_mount(volume, &user.owner).await
            && error.kind() == volume::ErrorKind::Conflict
        {
            problems.insert(user.owner.clone(), LOST_MOUNT.to_owned());
        }
    }
    let result = match users
        .iter()
        .find(|user| !problems.contains_key(&user.owner))
    {
        Some(user) => Some(manager.stats_of(volume, &user.owner).await),
        None => None,
    };
    // A call that has failed does not show that a problem is over.
    let has_failed = matches!(&result, Some(Err(error)) if !error.is_unsupported());
    let stats = result.and_then(Result::ok);
    if let Some(problem) = stats.as_ref().and_then(csi::Stats::problem) {
        problems.extend(
            users
                .iter()
                .map(|user| (user.owner.clone(), problem.to_owned())),
        );
    }

    let is_abnormal = !problems.is_empty();
    let measurement =
        (stats.is_some() || is_abnormal).then_some(Measurement { stats, is_abnormal });
    let previous = shared.monitored.with(volume, |it| {
        it.measurement = measurement;
        (is_abnormal || !has_failed)
            .then(|| std::mem::replace(&mut it.abnormal_owners, problems.keys().cloned().collect()))
    });
    let were_abnormal = previous.flatten().unwrap_or_default();
    // An unmount that has begun in the meantime is no problem.
    for user in shared.monitored.ready_users(volume) {
        let message = |text: &str| format!("Volume {}: {text}", user.volume_name);
        if let Some(problem) = problems.get(&user.owner) {
            shared
                .events
                .warning(&user.pod, "VolumeConditionAbnormal", message(problem));
        } else if were_abnormal.contains(&user.owner) {
            shared.events.normal(
                &user.pod,
                "VolumeConditionNormal",
                message("its condition is normal again"),
            );
        }
    }
}
