//! Measures the usage and the condition of pods' CSI volumes.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use nodeplug::{csi, volume};

use crate::pods::error::Error;
use crate::pods::metrics::Measurement;
use crate::pods::record::Plugin;
use crate::pods::shared::Shared;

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
        match shared.parts.volumes.stats(&reference.volume).await {
            Err(error) if error.is_unsupported() => None,
            result => Some((name, result.map_err(Error::from_volume))),
        }
    });
    join_all(calls).await.into_iter().flatten().collect()
}

/// Stores a volume's measurement for the metrics, and reports an abnormal condition on its pods.
pub(super) async fn measure(shared: &Shared, volume: &str) {
    let manager = &shared.parts.volumes;
    let is_lost = || {
        manager
            .get(volume)
            .is_some_and(|it| it.state() == volume::State::Lost)
    };
    let problem = |text: &str| {
        Some(Measurement {
            stats: None,
            problem: Some(text.to_owned()),
        })
    };
    let measurement = match manager.stats(volume).await {
        Ok(stats) => Some(Measurement {
            problem: stats.problem().map(String::from),
            stats: Some(stats),
        }),
        _ if is_lost() => {
            problem("its mount is missing, or has lost its storage; mount the pod's volumes again")
        }
        // The manager has found the mount missing or dead before it called the driver.
        Err(error) if error.kind() == volume::ErrorKind::Conflict => problem(error.reason()),
        Err(_) => None,
    };

    let previous = shared.monitored.with(volume, |it| {
        std::mem::replace(&mut it.measurement, measurement.clone())
    });
    let had_problem = previous.flatten().is_some_and(|it| it.problem.is_some());
    let Some(measurement) = measurement else {
        return;
    };
    for user in shared.monitored.ready_users(volume) {
        let message = |text: &str| format!("Volume {}: {text}", user.volume_name);
        match &measurement.problem {
            Some(problem) => {
                shared
                    .events
                    .warning(&user.pod, "VolumeConditionAbnormal", message(problem))
            }
            None if had_problem => shared.events.normal(
                &user.pod,
                "VolumeConditionNormal",
                message("its condition is normal again"),
            ),
            None => {}
        }
    }
}
