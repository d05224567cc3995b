//! Mounts and unmounts a volume for a container.
//!
//! All containers share one mount of a volume, and the volume manager counts the mount's users. It
//! has to count them differently for the two engines:
//!
//! | | Docker | Podman |
//! | --- | --- | --- |
//! | Mount ID | One for each container | Always the same |
//! | When it repeats a mount request | For `docker cp` | After a timeout |
//! | Unmounts once more after a repeat | Yes | No |
//! | How often the manager counts an ID | Once for each mount request | Only once |

use std::sync::Once;
use std::time::Duration;

use nodeplug::volume::{self, ErrorKind, MountRequest, MountStatus, User};
use tokio::time::timeout;

use super::OWNER;
use super::view::{VisibleVolume, find_volume};
use crate::daemon::agent::Agent;
use crate::daemon::caller::Caller;
use crate::daemon::retry::retry_while;

/// The mount ID that Podman always sends: the SHA-256 of "placeholder\n".
const PODMAN_MOUNT_ID: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

/// How long an unmount may take before the engine gets its response. Podman waits 5 s by default,
/// and after a timeout it would keep counting the container as a user of the volume.
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(2);
/// How long the last attempt at a mount may continue after `--engine-mount-wait`.
const LAST_ATTEMPT_DEADLINE: Duration = Duration::from_secs(5);

/// Mounts a volume for the container with the mount ID `id`, and returns the path.
pub(super) async fn mount(
    agent: &Agent,
    caller: Caller,
    name: &str,
    id: &str,
) -> Result<String, String> {
    let describe = |_: &_| format!("mounted {name} for a container, with the mount ID {id:.12}");
    caller
        .log(
            format!("mount {name}"),
            mount_and_check(agent, name, id),
            describe,
        )
        .await
}

async fn mount_and_check(agent: &Agent, name: &str, id: &str) -> Result<String, String> {
    if matches!(find_volume(agent, name)?, VisibleVolume::Readable(volume) if volume.is_block()) {
        return Err(format!(
            "{name} is a block volume; pass the path from `nodeplug volume mount` to --device"
        ));
    }

    let deadline = agent
        .engine_mount_wait
        .saturating_add(LAST_ATTEMPT_DEADLINE);
    let Ok(result) = timeout(deadline, mount_with_retries(agent, name, id)).await else {
        let volume = agent.node.volumes().get(name);
        let call = volume
            .as_ref()
            .and_then(|it| it.call())
            .unwrap_or("an earlier request");
        return Err(format!(
            "cannot mount {name}: {call} has not finished within {deadline:?}; read the driver's \
             log, and then start the container again"
        ));
    };
    let mount = result.map_err(|error| error.to_string())?;
    // Treat a mount that has a warning as failed. An engine cannot show the warning, and its
    // container would write to the node's own disk instead of the volume.
    if let Some(warning) = mount.warning() {
        let _ = agent.node.volumes().unmount_for_user(name, OWNER, id).await;
        return Err(warning.to_owned());
    }
    Ok(mount.path().to_string_lossy().into_owned())
}

/// Docker tries to start each container only once, even with a restart policy. At boot the driver or
/// its storage may be late, so a failure here would leave the container down.
async fn mount_with_retries(
    agent: &Agent,
    name: &str,
    id: &str,
) -> Result<MountStatus, volume::Error> {
    let user = if id == PODMAN_MOUNT_ID {
        User::uncounted(id)
    } else {
        User::counted(id)
    };
    let request = MountRequest::new(OWNER).for_user(user);
    let first_failure = Once::new();
    let should_retry = |result: &Result<MountStatus, volume::Error>| match result {
        Err(error) if error.may_be_temporary() => {
            let wait = agent.engine_mount_wait;
            first_failure.call_once(|| tracing::warn!("{error}; retrying for up to {wait:?}"));
            true
        }
        _ => false,
    };
    let attempt = || agent.node.volumes().mount(name, request.clone());
    retry_while(agent.engine_mount_wait, attempt, should_retry).await
}

/// Never fails, and returns before the engine times out. After an error, Docker would consider the
/// volume still in use, and Podman would keep counting its container.
pub(super) async fn unmount(agent: Agent, caller: Caller, name: String, id: String) {
    // The task may outlive this request, and exits when the driver's calls finish.
    let task = tokio::spawn(async move {
        let volumes = agent.node.volumes();
        let work = async {
            match volumes.unmount_for_user(&name, OWNER, &id).await {
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error.to_string()),
                _ => match volumes.get(&name) {
                    Some(volume) if volume.state() == volume::State::Unmounting => Err(format!(
                        "cannot unmount {name} yet: {}; the host keeps trying",
                        volume.error().unwrap_or("the driver has not finished")
                    )),
                    _ => Ok(()),
                },
            }
        };
        let describe =
            |(): &()| format!("unmounted {name} for a container, with the mount ID {id:.12}");
        let _ = caller.log(format!("unmount {name}"), work, describe).await;
    });
    let _ = timeout(UNMOUNT_DEADLINE, task).await;
}
