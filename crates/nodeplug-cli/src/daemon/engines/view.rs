//! Which volumes the engines can see, and how those volumes are described to them.

use nodeplug::volume::{self, Status};
use serde_json::{Value, json};

use super::OWNER;
use crate::control::volumes::VolumeRow;
use crate::daemon::agent::Agent;

/// A volume that is visible to the engines.
pub(super) enum VisibleVolume {
    Readable(Box<Status>),
    /// The volume record cannot be read, so the volume cannot be mounted. The volume is still
    /// listed, because if the engine were told that there is no such volume, the next container
    /// would get an empty local volume of that name.
    Unreadable {
        name: String,
        error: String,
    },
}

/// Returns whether the engines can see a volume. A volume that is retained, or whose creation has
/// failed, is hidden, because an engine would not send Create again for a volume that it can see.
fn is_visible_to_engines(volume: &Status) -> bool {
    !matches!(
        volume.state(),
        volume::State::Removing | volume::State::Failed | volume::State::Retained
    ) && !volume.is_for_pods()
}

pub(super) fn find_volume(agent: &Agent, name: &str) -> Result<VisibleVolume, String> {
    let volumes = agent.node.volumes();
    let found = match volumes.get(name) {
        Some(volume) => {
            is_visible_to_engines(&volume).then(|| VisibleVolume::Readable(Box::new(volume)))
        }
        None => {
            let error = volumes
                .unreadable_records()
                .remove(name)
                .or_else(|| volumes.listing_error());
            let name = name.to_owned();
            error.map(|error| VisibleVolume::Unreadable { name, error })
        }
    };
    // Podman matches on the text "no such volume".
    found.ok_or_else(|| format!("no such volume: {name:?}"))
}

pub(super) fn list_volumes(agent: &Agent) -> Result<Vec<VisibleVolume>, String> {
    let volumes = agent.node.volumes();
    if let Some(error) = volumes.listing_error() {
        return Err(error);
    }
    let readable = volumes.list().into_iter().filter(is_visible_to_engines);
    let unreadable = volumes.unreadable_records().into_iter();
    let found = readable
        .map(|volume| VisibleVolume::Readable(Box::new(volume)))
        .chain(unreadable.map(|(name, error)| VisibleVolume::Unreadable { name, error }));
    Ok(found.collect())
}

impl VisibleVolume {
    pub(super) fn into_json(self, agent: &Agent) -> Value {
        match self {
            Self::Readable(volume) => {
                let VolumeRow {
                    status: volume,
                    health,
                    usage,
                } = agent.usage.row(*volume);
                let warning = volume.mounts().iter().find_map(|mount| mount.warning());
                let problem = usage.as_ref().and_then(|usage| usage.problem());
                let bytes = usage.as_ref().and_then(|usage| usage.bytes());
                let mut json = json!({
                    "Name": volume.name(),
                    "Mountpoint": engines_mount_point(&volume).unwrap_or_default(),
                    "Status": {
                        "driver": volume.driver(),
                        "handle": volume.handle(),
                        "state": volume.state(),
                        "error": volume.error().or(warning).or(problem),
                        "class": volume.class(),
                        "reclaimPolicy": volume.reclaim_policy(),
                        "capacity": volume.capacity(),
                        "health": health,
                        "usedBytes": bytes.map(|bytes| bytes.used()),
                        "availableBytes": bytes.map(|bytes| bytes.available()),
                    },
                });
                // Docker cannot decode the response if this is not a time. Anybody may have edited
                // the record.
                if let Some(time) = volume
                    .created_at()
                    .filter(|time| humantime::parse_rfc3339(time).is_ok())
                {
                    json["CreatedAt"] = time.into();
                }
                json
            }
            Self::Unreadable { name, error } => json!({
                "Name": name,
                "Mountpoint": "",
                "Status": {"state": "unreadable", "error": error},
            }),
        }
    }
}

fn engines_mount_point(volume: &Status) -> Option<String> {
    let mut mounts = volume.mounts().iter();
    let mount =
        mounts.find(|mount| mount.owner() == OWNER && mount.state() == volume::State::Mounted)?;
    Some(mount.path().to_string_lossy().into_owned())
}
