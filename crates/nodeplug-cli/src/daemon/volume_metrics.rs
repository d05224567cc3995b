//! The metrics of volumes and snapshots.

use nodeplug::csi::{Stats, Usage};
use nodeplug::volume::{SnapshotState, State};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::agent::Agent;
use crate::control::volumes::{Health, VolumeRow};

/// Gauges that are distinguished by one label.
type Gauges = Family<[(&'static str, String); 1], Gauge>;
/// A gauge's name, its help text, and the function that returns its value for a volume.
type VolumeGauge = (&'static str, &'static str, fn(&VolumeRow) -> Option<u64>);

const VOLUME_STATES: [State; 9] = [
    State::Creating,
    State::Failed,
    State::Ready,
    State::Mounting,
    State::Mounted,
    State::Lost,
    State::Unmounting,
    State::Removing,
    State::Retained,
];
const SNAPSHOT_STATES: [SnapshotState; 4] = [
    SnapshotState::Creating,
    SnapshotState::Ready,
    SnapshotState::Failed,
    SnapshotState::Removing,
];
const VOLUME_GAUGES: [VolumeGauge; 6] = [
    (
        "volume_healthy",
        "Whether a mounted volume has passed its last checks",
        |row| {
            let known = row.health.filter(|health| *health != Health::Unknown)?;
            Some((known == Health::Healthy).into())
        },
    ),
    (
        "volume_capacity_bytes",
        "The size of a mounted volume",
        |row| Some(usage(row, Stats::bytes)?.total()),
    ),
    (
        "volume_used_bytes",
        "The space that is in use in a mounted volume",
        |row| Some(usage(row, Stats::bytes)?.used()),
    ),
    (
        "volume_available_bytes",
        "The space that is left in a mounted volume",
        |row| Some(usage(row, Stats::bytes)?.available()),
    ),
    (
        "volume_used_inodes",
        "The inodes that are in use in a mounted volume",
        |row| Some(usage(row, Stats::inodes)?.used()),
    ),
    (
        "volume_available_inodes",
        "The inodes that are left in a mounted volume",
        |row| Some(usage(row, Stats::inodes)?.available()),
    ),
];

fn usage(row: &VolumeRow, unit: fn(&Stats) -> Option<Usage>) -> Option<Usage> {
    unit(row.usage.as_ref()?)
}

pub(super) fn register(metrics: &mut Registry, agent: &Agent) {
    let (volumes, snapshots) = (
        agent.node.volumes().list(),
        agent.node.volumes().snapshots(),
    );
    let counts = count_states(&VOLUME_STATES, volumes.iter().map(|it| it.state()));
    metrics.register("volumes", "Volumes by state", counts);
    let counts = count_states(&SNAPSHOT_STATES, snapshots.iter().map(|it| it.state()));
    metrics.register("snapshots", "Snapshots by state", counts);

    // The names of pods' volumes come and go with the pods, and would each start a time series.
    let own_volumes = volumes.into_iter().filter(|volume| !volume.is_for_pods());
    let rows = Vec::from_iter(own_volumes.map(|volume| agent.usage.row(volume)));
    for (name, help, value_of) in VOLUME_GAUGES {
        let gauges = Gauges::default();
        for row in &rows {
            if let Some(value) = value_of(row) {
                let label = [("volume", row.status.name().to_owned())];
                gauges
                    .get_or_create(&label)
                    .set(value.try_into().unwrap_or(i64::MAX));
            }
        }
        metrics.register(name, help, gauges);
    }
}

/// Creates a series for each of `all_states`, so that a query can distinguish 0 from missing data.
fn count_states<S: ToString>(all_states: &[S], states: impl Iterator<Item = S>) -> Gauges {
    let counts = Gauges::default();
    for state in all_states {
        counts.get_or_create(&[("state", state.to_string())]).set(0);
    }
    for state in states {
        counts.get_or_create(&[("state", state.to_string())]).inc();
    }
    counts
}
