//! Each request from its checks to its answer. These futures must be run to completion.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeplug_wire::names::check_driver_name;
use tokio::time::Instant;

use super::calls::target_of;
use super::error::{Error, ErrorKind};
use super::machine::{Form, Goal, Mount, Needs, Origin, Phase, Refusal, Side, Unsaved, Volume};
use super::places::{self, Content};
use super::request::{Definition, MountRequest, Source};
use super::secrets_file;
use super::shared::Shared;
use super::status::{MountStatus, Status};
use super::turn::{Name, Turn};
use crate::csi::{self, AccessMode};

/// For an owner, a user and a handle. The record has each of them.
const MAX_TEXT: usize = 1024;
/// Some clouds allow a disk's name 63 characters, and a driver may add to it.
const MAX_NAME_IN_REQUEST: usize = 32;
/// Podman gives up after 5 s. If the mount is kept, its next try finds it done.
const KEEP_UNUSED: Duration = Duration::from_secs(60);

/// Runs `work` as a task. If it could be dropped half way, a call would be in flight with no lock
/// held.
pub(super) async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let stopping = |_| Err(Error::new(ErrorKind::Uncertain, "the host is stopping"));
    tokio::spawn(work).await.unwrap_or_else(stopping)
}

pub(super) async fn add(
    shared: &Arc<Shared>,
    name: &str,
    definition: Definition,
) -> Result<Status, Error> {
    let locked = Name::lock(shared, name).await?;
    let volume = volume_of(name, definition)?;
    if let Some(file) = &volume.secrets_file {
        secrets_file::read(file).await?;
    }

    let mut turn = if locked.has_volume() {
        let mut turn = locked.into_turn()?;
        turn.begin(|known| repeat(known, volume)).await?;
        turn
    } else {
        check_driver(shared, &volume).await?;
        locked.give_to(volume).await?
    };
    turn.drive(&Goal::Create)
        .await
        .map_err(|error| goes_on(error, &turn))?;
    Ok(turn.entry.status())
}

fn volume_of(name: &str, definition: Definition) -> Result<Volume, Error> {
    check_driver_name(&definition.driver).map_err(Error::invalid)?;
    let (origin, csi) = match definition.source {
        Source::Existing(volume) => {
            check_text("handle", &volume.handle)?;
            if volume.attributes.contains_key(csi::TOKENS_KEY) {
                return Err(Error::invalid(format!(
                    "the attribute {} has tokens, which no record may keep; leave it out",
                    csi::TOKENS_KEY
                )));
            }
            (Origin::Imported, volume)
        }
        Source::New(new) => {
            // Under a plain name, another host's volume would be taken for ours, and be deleted.
            let start = &name[..name.len().min(MAX_NAME_IN_REQUEST)];
            let origin = Origin::Created {
                request_name: format!("{start}-{:012x}", fastrand::u64(..1 << 48)),
                size: new.size,
                parameters: new.parameters,
            };
            (origin, csi::Volume::new("", new.access))
        }
    };

    let mut volume = Volume::new(name.to_owned(), definition.driver, origin, csi);
    if let Some(file) = definition.secrets_file {
        volume.secrets_file = Some(checked_path("secrets file", &file)?);
    }
    Ok(volume)
}

/// Asking again for the same volume is safe, and may name another secrets file.
fn repeat(known: &mut Volume, asked: Volume) -> Result<(), Error> {
    if known.removal.is_some() {
        return Err(Error::refusal(Refusal::BeingRemoved));
    }
    if let Some(setting) = differing_setting(known, &asked) {
        return Err(Error::conflict(format!(
            "a volume of this name exists, with another {setting}; repeat the settings that it was \
             made with, or choose another name"
        )));
    }

    if asked.secrets_file.is_some() && asked.secrets_file != known.secrets_file {
        known.secrets_file = asked.secrets_file;
        known.unsaved = Unsaved::Intent;
    }
    Ok(())
}

fn differing_setting(known: &Volume, asked: &Volume) -> Option<&'static str> {
    let (access, asked_access) = (&known.csi.access, &asked.csi.access);
    let mut settings = vec![
        ("driver", known.driver == asked.driver),
        (
            "choice of block or file system",
            access.is_block == asked_access.is_block,
        ),
        (
            "type of file system",
            access.fs_type == asked_access.fs_type,
        ),
        ("access mode", access.mode == asked_access.mode),
        ("set of mount flags", access == asked_access),
    ];
    match (&known.origin, &asked.origin) {
        (
            Origin::Created {
                size, parameters, ..
            },
            Origin::Created {
                size: asked_size,
                parameters: asked_parameters,
                ..
            },
        ) => settings.extend([
            ("size (only expand changes that)", size == asked_size),
            ("set of parameters", parameters == asked_parameters),
        ]),
        (Origin::Imported, Origin::Imported) => settings.extend([
            ("handle", known.csi.handle == asked.csi.handle),
            (
                "set of attributes",
                known.csi.attributes == asked.csi.attributes,
            ),
        ]),
        _ => return Some("origin (created or imported)"),
    }
    let (setting, _) = settings.into_iter().find(|(_, is_same)| !is_same)?;
    Some(setting)
}

/// Finds a mistyped name, or a driver that cannot do it, before anything is written.
async fn check_driver(shared: &Shared, volume: &Volume) -> Result<(), Error> {
    let client = shared.client(&volume.driver).await;
    if let Err(error) = client.driver() {
        let drivers = shared.drivers.list();
        let names = Vec::from_iter(drivers.iter().map(csi::Driver::name));
        return Err(Error::call(error).with_remark(match names[..] {
            [] => "start it, with a registrar or as a CSI endpoint of the host".into(),
            _ => format!("these are: {}", names.join(", ")),
        }));
    }

    if volume.origin != Origin::Imported
        && !client.capabilities().await.map_err(Error::call)?.creates()
    {
        return Err(lacks(
            volume,
            "creates no volumes; import one that exists, or name the socket of its controller",
        ));
    }
    Ok(())
}

/// `is_awaited` tells whether the caller is still there for the answer.
pub(super) async fn mount(
    shared: &Arc<Shared>,
    name: &str,
    request: MountRequest,
    is_awaited: impl Fn() -> bool,
) -> Result<MountStatus, Error> {
    let owner = &request.owner;
    check_text("owner", owner)?;
    if let Some(user) = &request.user {
        check_text("mount's ID", &user.id)?;
    }
    let mut turn = Turn::take(shared, name).await?;
    check_not_of_pods(turn.volume())?;
    if request.user.is_some() && turn.volume().csi.access.mode == AccessMode::ReadWriteOncePod {
        return Err(Error::conflict(
            "its access mode allows one user, and containers share their mount; mount it for an \
             owner, and give that path to the container",
        ));
    }
    turn.drive(&Goal::Create).await?;

    let result = ensure_mounted(&mut turn, &request).await;
    if result.is_ok() {
        // The mount is good without it, and the failure shows in the volume's status.
        let _ = turn.drive(&Goal::Expand).await;
    }

    // This comes last, since no engine unmounts after a mount that it has not seen succeed.
    if let Some(user) = &request.user {
        if result.is_ok() && is_awaited() {
            let count = |volume: &mut Volume| {
                volume.add_user(owner, &user.id, user.counts_each);
                Ok(())
            };
            turn.begin(count).await?;
        } else {
            turn.entry.keep_unused_until = Some(Instant::now() + KEEP_UNUSED);
            turn.show();
        }
    }
    result?;
    status_of_mount(&turn, owner)
}

pub(super) fn status_of_mount(turn: &Turn, owner: &str) -> Result<MountStatus, Error> {
    match turn.volume().mounts.get(owner) {
        Some(mount) => Ok(MountStatus::of(owner, mount)),
        None => Err(Error::refusal(Refusal::BeingUnmounted)),
    }
}

async fn ensure_mounted(turn: &mut Turn, request: &MountRequest) -> Result<(), Error> {
    let owner = &request.owner;
    let wanted = mount_of(turn, request)?;
    let is_wanted =
        |mount: &Mount| mount.target == wanted.target && mount.is_read_only == wanted.is_read_only;

    match turn.volume().mounts.get(owner) {
        None => check_vacant(turn.volume(), &wanted.target).await?,
        // A driver that has the target in its own records would not mount it again.
        Some(mount)
            if mount.phase == Phase::Unpublishing
                && !(is_wanted(mount) && places::is_still_mounted(&mount.target).await?) =>
        {
            turn.drive(&Goal::Unmount(owner.clone())).await?;
            check_vacant(turn.volume(), &wanted.target).await?;
        }
        Some(mount) if is_wanted(mount) => {
            if mount.phase == Phase::Published && places::is_still_mounted(&mount.target).await? {
                return turn.save().await;
            }
            // Files that the driver has written are not gone, and the owner may be reading them.
            if mount.form != Form::Files {
                clear_lost(turn, owner).await?;
            }
        }
        Some(mount) => {
            let mode = if mount.is_read_only {
                "read-only"
            } else {
                "writable"
            };
            return Err(Error::conflict(format!(
                "{owner:?} has it at {}, {mode}; unmount that first, or use another owner",
                mount.target.display()
            )));
        }
    }

    let needs = needs_of(turn).await?;
    turn.check_staging().await?;
    let begin = |volume: &mut Volume| {
        volume
            .begin_mount(owner, wanted, needs)
            .map_err(Error::refusal)
    };
    turn.begin(begin).await?;

    if let Err(error) = turn.drive(&Goal::Mount(owner.clone())).await {
        // If the machine has given the mount up, this undoes it. If that fails, it is retried.
        let _ = turn.drive(&Goal::Unmount(owner.clone())).await;
        return Err(goes_on(error, turn));
    }
    Ok(())
}

pub(super) async fn clear_lost(turn: &mut Turn, owner: &str) -> Result<(), Error> {
    turn.entry.volume.on_mount_gone(owner);
    match turn.drive(&Goal::Clear(owner.to_owned())).await {
        // Some drivers refuse to unpublish what is not mounted. The publish may still mend it.
        Err(error) if error.kind() == ErrorKind::Refused => Ok(()),
        result => result,
    }
}

fn mount_of(turn: &Turn, request: &MountRequest) -> Result<Mount, Error> {
    let volume = turn.volume();
    let target = match (&request.target, volume.mounts.get(&request.owner)) {
        (Some(path), _) => checked_path("target", path)?,
        (None, Some(mount)) if mount.phase != Phase::Unpublishing => mount.target.clone(),
        (None, _) => turn.shared().layout.target(&volume.name, &request.owner),
    };

    if let Some(dir) = turn.shared().layout.reserved_dir_around(&target) {
        let dir = dir.display();
        return Err(Error::invalid(format!(
            "{dir} is the host's own directory; choose a target outside it"
        )));
    }

    let is_read_only = request.is_read_only || volume.csi.access.mode == AccessMode::ReadOnlyMany;
    let mut mount = Mount::new(target, is_read_only);
    if request.user.is_some() {
        mount.users = Some(BTreeMap::new());
    }
    Ok(mount)
}

async fn check_vacant(volume: &Volume, target: &Path) -> Result<(), Error> {
    let reason = match places::look(target).await? {
        Content::Empty if volume.csi.access.is_block => {
            "exists, and a block volume needs a new path"
        }
        Content::Missing | Content::Empty => return Ok(()),
        Content::Files => "is not empty, and the driver might delete what is in it",
        Content::MountPoint => "is a mount point already",
        Content::Symlink => "is a symlink",
    };
    let target = target.display();
    Err(Error::conflict(format!(
        "{target} {reason}; choose another target"
    )))
}

async fn needs_of(turn: &Turn) -> Result<Needs, Error> {
    let volume = turn.volume();
    let client = turn.shared().client(&volume.driver).await;
    let capabilities = client.capabilities().await.map_err(Error::call)?;

    let mut needs = Needs::default();
    if capabilities.attaches() {
        needs.node_id = Some(client.driver().map_err(Error::call)?.node_id().to_owned());
    }
    if capabilities.stages() {
        let layout = &turn.shared().layout;
        needs.staging = Some(layout.staging(&volume.driver, &volume.csi.handle));
    }
    Ok(needs)
}

/// With a `user`, the mount goes only if that was its last.
pub(super) async fn unmount(
    shared: &Arc<Shared>,
    name: &str,
    owner: &str,
    user: Option<&str>,
) -> Result<(), Error> {
    let mut turn = Turn::take(shared, name).await?;
    let begin = |volume: &mut Volume| {
        match user {
            Some(user) => volume.remove_user(owner, user),
            None => volume.begin_unmount(owner),
        }
        Ok(())
    };
    turn.begin(begin).await?;
    match turn.drive(&Goal::Unmount(owner.to_owned())).await {
        // The user is counted out, and the retries do the rest.
        Err(_) if user.is_some() => Ok(()),
        result => result.map_err(|error| goes_on(error, &turn)),
    }
}

pub(super) async fn expand(shared: &Arc<Shared>, name: &str, size: u64) -> Result<Status, Error> {
    let mut turn = Turn::take(shared, name).await?;
    check_not_of_pods(turn.volume())?;
    let client = shared.client(&turn.volume().driver).await;
    let capabilities = client.capabilities().await.map_err(Error::call)?;
    let side = if capabilities.expands() {
        Side::Controller
    } else if capabilities.expands_on_node() {
        Side::Node
    } else {
        return Err(lacks(turn.volume(), "does not expand volumes"));
    };

    turn.begin(|volume| volume.begin_expand(size, side).map_err(Error::refusal))
        .await?;
    turn.drive(&Goal::Expand)
        .await
        .map_err(|error| goes_on(error, &turn))?;
    Ok(turn.entry.status())
}

pub(super) async fn stats(shared: &Arc<Shared>, name: &str) -> Result<csi::Stats, Error> {
    let turn = Turn::take(shared, name).await?;
    let volume = turn.volume();
    let Some(owner) = volume.any_published() else {
        return Err(Error::conflict(
            "a driver measures only what is mounted; mount it first",
        ));
    };
    let client = shared.client(&volume.driver).await;
    if !client
        .node_capabilities()
        .await
        .map_err(Error::call)?
        .has_stats
    {
        return Err(lacks(volume, "does not measure volumes; try df"));
    }

    let target = target_of(volume, Some(owner));
    if let Some(mount) = volume.mounts.get(owner)
        && has_vanished(mount).await
    {
        return Err(Error::conflict(format!(
            "its mount for {owner:?} is lost; mount it again"
        )));
    }
    client
        .stats(&volume.csi, &target)
        .await
        .map_err(Error::call)
}

/// Whether somebody has unmounted a target under its owner.
pub(super) async fn has_vanished(mount: &Mount) -> bool {
    let was_in_place = mount.phase == Phase::Published && mount.form == Form::MountPoint;
    was_in_place
        && places::look(&mount.target)
            .await
            .is_ok_and(|found| !found.is_mounted())
}

pub(super) async fn remove(shared: &Arc<Shared>, name: &str) -> Result<(), Error> {
    let mut turn = Turn::take(shared, name).await?;
    let drop_unused = |volume: &mut Volume| {
        volume.drop_unused_mounts();
        Ok(())
    };
    turn.begin(drop_unused).await?;
    for goal in turn.volume().unfinished() {
        if matches!(goal, Goal::Unmount(_) | Goal::Release) {
            turn.drive(&goal).await?;
        }
    }

    turn.begin(|volume| volume.begin_remove().map_err(Error::refusal))
        .await?;
    match turn.drive(&Goal::Remove).await {
        // The driver's refusal has shown that it never made the volume.
        Err(_) if turn.volume().is_gone() => turn.save().await,
        result => result.map_err(|error| goes_on(error, &turn)),
    }
}

/// Says that the host has not given up, where that is so.
fn goes_on(error: Error, turn: &Turn) -> Error {
    if error.is_unimplemented || turn.volume().unfinished().is_empty() {
        return error;
    }
    error.with_remark("the host keeps trying, and asking again is safe")
}

fn check_not_of_pods(volume: &Volume) -> Result<(), Error> {
    if volume.origin == Origin::Pod {
        return Err(Error::conflict(
            "it is a pod's, and only the cluster has its settings; do that through Kubernetes",
        ));
    }
    Ok(())
}

fn lacks(volume: &Volume, what: &str) -> Error {
    Error::new(ErrorKind::Refused, format!("{} {what}", volume.driver))
}

pub(super) fn check_text(what: &str, text: &str) -> Result<(), Error> {
    if text.is_empty() || text.len() > MAX_TEXT {
        return Err(Error::invalid(format!(
            "the {what} must have 1 to {MAX_TEXT} bytes"
        )));
    }
    Ok(())
}

/// Gives the path in one spelling, so that two can be compared.
pub(super) fn checked_path(what: &str, path: &Path) -> Result<PathBuf, Error> {
    let goes_up = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute() || goes_up || path.to_str().is_none() || path.file_name().is_none() {
        return Err(Error::invalid(format!(
            "the {what} {path:?} must be an absolute path in UTF-8, with no .. in it"
        )));
    }
    Ok(path.components().collect())
}
