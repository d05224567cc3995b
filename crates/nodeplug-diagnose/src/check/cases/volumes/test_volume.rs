//! One volume on its way through a driver's calls, and back.
//!
//! Each call is made twice. What a call may do is noted before it, so that [`Trial::undo`] knows
//! what to undo whenever the trial has stopped.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug::csi::{self, Attachment, Target, Volume};
use nodeplug::volume::places::{self, Content};
use nodeplug_wire::disk;
use tokio::time::{Instant, sleep};

use super::driver::Driver;
use super::settings::Volumes;
use crate::check::observation::Observation;

const RETRY_DELAY: Duration = Duration::from_millis(500);
const RETRY_DEADLINE: Duration = Duration::from_secs(30);

/// The failure of a call, or of a step around it, in words for the report.
pub(super) type Outcome<T = ()> = Result<T, String>;

pub(crate) struct Trial {
    pub(super) settings: Volumes,
    pub(super) driver_name: String,
    pub(super) endpoint: PathBuf,
    pub(super) driver: Driver,
    /// It has the staging directory and each target, and names the volume and its one file.
    dir: PathBuf,
    name: String,

    volume: Option<Volume>,
    may_be_created: bool,
    /// The further volumes of a driver whose `CreateVolume` is not idempotent.
    duplicates: Vec<Volume>,
    needs_node_expansion: bool,
    attachment: Option<Attachment>,
    may_be_staged: bool,
    /// The target that may be published.
    target: Option<PathBuf>,
    targets_made: usize,
    pub(super) may_have_file: bool,

    /// The calls that have succeeded, and of those, the ones whose repeat has not.
    pub(super) calls: Vec<&'static str>,
    pub(super) failed_repeats: Vec<String>,
    /// What the calls that undo have left behind.
    pub(super) leftovers: Vec<Observation>,
}

impl Trial {
    /// Makes no volume yet.
    pub(super) async fn begin(
        settings: &Volumes,
        name: &str,
        endpoint: &Path,
        root: &Path,
        wait: Duration,
    ) -> Outcome<Self> {
        let own_name = format!("nodeplug-check-{:08x}", fastrand::u32(..));
        // A driver's container sees mounts only below the kubelet's own directories.
        let dir = root.join("pods").join(&own_name);
        let driver = Driver::connect(name, endpoint, wait).await?;
        Ok(Self {
            settings: settings.clone(),
            driver_name: name.to_owned(),
            endpoint: endpoint.to_owned(),
            driver,
            dir,
            name: own_name,
            volume: settings.existing_volume(),
            may_be_created: false,
            duplicates: Vec::new(),
            needs_node_expansion: true,
            attachment: None,
            may_be_staged: false,
            target: None,
            targets_made: 0,
            may_have_file: false,
            calls: Vec::new(),
            failed_repeats: Vec::new(),
            leftovers: Vec::new(),
        })
    }

    /// For when the driver has restarted.
    pub(super) async fn reconnect(&mut self, wait: Duration) -> Outcome {
        self.driver = Driver::connect(&self.driver_name, &self.endpoint, wait).await?;
        Ok(())
    }

    /// Why no call may be made at all.
    pub(super) fn reason_not_to_start(&self) -> Option<String> {
        let can = self.driver.can;
        match &self.volume {
            None if !can.creates() => {
                Some("the driver makes no volumes; name one that exists with --handle".into())
            }
            // An attachment is shared by all users on a node, and so is often the connection
            // behind a staging mount. CSI has no call that every driver answers with those users.
            Some(volume)
                if (can.attaches() || can.stages()) && !self.settings.is_assumed_unused =>
            {
                Some(format!(
                    "the check would unstage or detach the volume {}, and cannot tell whether it \
                     is in use. Stop whatever uses it, and add --assume-unused",
                    volume.handle()
                ))
            }
            _ => None,
        }
    }

    pub(super) fn has_volume(&self) -> bool {
        self.volume.is_some()
    }

    /// The file that the trial writes, as seen through a target.
    pub(super) fn file_in(&self, target: &Path) -> PathBuf {
        target.join(&self.name)
    }

    /// Takes the volume as far as its staging directory.
    pub(super) async fn set_up(&mut self) -> Outcome {
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        if self.volume.is_none() {
            self.create().await?;
        }
        let volume = self.volume()?;

        // Some drivers expand only a volume that is not in use.
        if self.may_be_created && self.driver.can.expands() {
            let size = self.larger_size(&volume);
            let expand = || client.expand(&volume, size, &secrets);
            self.needs_node_expansion = self
                .twice("ControllerExpandVolume", expand)
                .await?
                .needs_node();
        }
        if self.driver.can.attaches() {
            self.attachment = Some(Attachment::new(&self.driver.node_id, Default::default()));
            let attach = || client.attach(&volume, &secrets);
            self.attachment = Some(self.twice("ControllerPublishVolume", attach).await?);
        }
        if self.driver.can.stages() {
            make_dir(&self.staging()).await?;
            self.may_be_staged = true;
            let target = self.way_to(Path::new(""));
            self.twice("NodeStageVolume", || {
                client.stage(&volume, &target, &secrets)
            })
            .await?;
        }
        Ok(())
    }

    async fn create(&mut self) -> Outcome {
        let (client, new) = (&self.driver.client, self.settings.new_volume());
        let create = || client.create(&self.name, &new, &self.settings.secrets);

        // A driver may fail after it has created the volume, so every call that reached it counts.
        let is_repeat = std::mem::replace(&mut self.may_be_created, true);
        let result = if is_repeat {
            until_certain(&create).await
        } else {
            create().await
        };
        let volume = result.map_err(|error| {
            self.may_be_created = is_repeat || error.kind() != csi::ErrorKind::Absent;
            error.to_string()
        })?;
        self.volume = Some(volume.clone());
        self.calls.push("CreateVolume");

        match create().await {
            Ok(second) if second.handle() == volume.handle() => {}
            Ok(second) => {
                let (first, other) = (volume.handle(), second.handle());
                self.failed_repeats
                    .push(format!("CreateVolume makes {first}, and then {other}"));
                self.duplicates.push(second);
            }
            Err(error) => self.failed_repeats.push(error.to_string()),
        }
        Ok(())
    }

    /// Publishes at a new target, and says what is there. No other target may be published.
    pub(super) async fn publish(&mut self, is_read_only: bool) -> Outcome<(PathBuf, Content)> {
        self.targets_made += 1;
        let parent = self.dir.join(format!("target-{}", self.targets_made));
        make_dir(&parent).await?;
        let path = parent.join("mount");
        self.target = Some(path.clone());

        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let (volume, target) = (self.volume()?, self.way_to(&path).read_only(is_read_only));
        self.twice("NodePublishVolume", || {
            client.publish(&volume, &target, &secrets)
        })
        .await?;

        match look(&path).await? {
            Content::Missing | Content::Empty => Err(format!(
                "NodePublishVolume succeeds, and nothing is mounted at {}. A driver in a \
                 container needs bidirectional mount propagation",
                path.display()
            )),
            content => Ok((path, content)),
        }
    }

    /// Makes the other calls that the driver promises for a volume that is published at `path`.
    pub(super) async fn use_capabilities(&mut self, path: &Path) -> Outcome {
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let (volume, target) = (self.volume()?, self.way_to(path));
        if self.driver.can.has_stats() {
            self.twice("NodeGetVolumeStats", || client.stats(&volume, &target))
                .await?;
        }
        if self.may_be_created && self.needs_node_expansion && self.driver.can.expands_on_node() {
            let size = self.larger_size(&volume);
            let expand = || client.expand_on_node(&volume, &target, size, &secrets);
            self.twice("NodeExpandVolume", expand).await?;
        }
        Ok(())
    }

    /// The target counts as published for as long as it is mounted, whatever the driver says.
    pub(super) async fn unpublish(&mut self) -> Outcome {
        let Some(path) = self.target.clone() else {
            return Ok(());
        };
        let client = self.driver.client.clone();
        let (volume, target) = (self.volume()?, self.way_to(&path));
        let result = self
            .twice("NodeUnpublishVolume", || client.unpublish(&volume, &target))
            .await;

        let content = look(&path).await?;
        if !content.is_mounted() {
            self.target = None;
        }
        result?;
        self.note_leftover("NodeUnpublishVolume", &path, content)
    }

    /// Undoes all that may have been done, and gives the first failure. A driver may refuse to undo
    /// what it has failed to do, so only a mount that is still there stops it.
    pub(crate) async fn undo(&mut self) -> Outcome {
        if self.may_be_created && self.volume.is_none() {
            // Only a repeat reveals the handle.
            self.create().await?;
        }

        let mut result = self.delete_duplicates().await;
        result = result.and(self.remove_file().await);
        result = result.and(self.unpublish().await);
        if self.target.is_none() {
            result = result.and(self.unstage().await);
        }
        if self.target.is_none() && !self.may_be_staged {
            result = result.and(self.detach().await);
            result = result.and(self.delete().await);
            remove_empty_dirs(&self.dir);
        }
        result
    }

    async fn unstage(&mut self) -> Outcome {
        if !self.may_be_staged {
            return Ok(());
        }
        let (client, staging) = (self.driver.client.clone(), self.staging());
        let (volume, target) = (self.volume()?, self.way_to(Path::new("")));
        let result = self
            .twice("NodeUnstageVolume", || client.unstage(&volume, &target))
            .await;

        let content = look(&staging).await?;
        self.may_be_staged = content.is_mounted();
        result?;
        match content {
            // The directory is the caller's.
            Content::Empty => Ok(()),
            content => self.note_leftover("NodeUnstageVolume", &staging, content),
        }
    }

    async fn detach(&mut self) -> Outcome {
        // The driver may report another node ID after its restart.
        let Some(node_id) = self.attachment.as_ref().map(|one| one.node_id().to_owned()) else {
            return Ok(());
        };
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let volume = self.volume()?;
        self.twice("ControllerUnpublishVolume", || {
            client.detach(&volume, &node_id, &secrets)
        })
        .await?;
        self.attachment = None;
        Ok(())
    }

    async fn delete(&mut self) -> Outcome {
        if !self.may_be_created {
            return Ok(());
        }
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let volume = self.volume()?;
        self.twice("DeleteVolume", || client.delete(&volume, &secrets))
            .await?;
        self.may_be_created = false;
        self.may_have_file = false;
        self.attachment = None;
        Ok(())
    }

    async fn delete_duplicates(&mut self) -> Outcome {
        while let Some(volume) = self.duplicates.last() {
            let delete = || self.driver.client.delete(volume, &self.settings.secrets);
            until_certain(delete)
                .await
                .map_err(|error| error.to_string())?;
            self.duplicates.pop();
        }
        Ok(())
    }

    /// A volume that is the user's keeps nothing of ours.
    async fn remove_file(&mut self) -> Outcome {
        if !self.may_have_file || self.may_be_created {
            return Ok(());
        }
        self.unpublish().await?;
        let (target, _) = self.publish(false).await?;
        let file = self.file_in(&target);
        let owned = file.clone();
        let removed = disk::run(&target, move || fs::remove_file(owned)).await;
        // It is not there if the write has failed, as it does on a volume that is read-only.
        if let Err(error) = removed.flatten()
            && look(&file).await? != Content::Missing
        {
            return Err(format!("cannot remove {}: {error}", file.display()));
        }
        self.may_have_file = false;
        Ok(())
    }

    /// What somebody has to undo by hand, if anything.
    pub(crate) fn remains(&self) -> Option<String> {
        let Some(handle) = self.volume.as_ref().map(Volume::handle) else {
            let name = &self.name;
            return self.may_be_created.then(|| {
                format!("CreateVolume did not succeed, but may have left a volume named {name}")
            });
        };
        let mut remains = Vec::new();
        remains.extend(
            self.target
                .iter()
                .map(|path| format!("published at {}", path.display())),
        );
        if self.may_be_staged {
            remains.push(format!("staged at {}", self.staging().display()));
        }
        if self.attachment.is_some() {
            remains.push("attached".into());
        }
        if self.may_be_created {
            remains.push("not deleted".into());
        } else if self.may_have_file && self.settings.existing_volume().is_some() {
            remains.push(format!("left with the file {}", self.name));
        }
        for duplicate in &self.duplicates {
            remains.push(format!("duplicated as {}", duplicate.handle()));
        }
        (!remains.is_empty())
            .then(|| format!("the volume {handle} may be {}", remains.join(", and ")))
    }

    async fn twice<T, F>(&mut self, method: &'static str, call: impl Fn() -> F) -> Outcome<T>
    where
        F: Future<Output = Result<T, csi::Error>>,
    {
        let answer = until_certain(&call)
            .await
            .map_err(|error| error.to_string())?;
        if !self.calls.contains(&method) {
            self.calls.push(method);
        }
        if let Err(error) = until_certain(&call).await {
            self.failed_repeats.push(error.to_string());
        }
        Ok(answer)
    }

    fn note_leftover(&mut self, method: &str, path: &Path, content: Content) -> Outcome {
        let path = path.display();
        match content {
            Content::Missing => {}
            Content::Empty => {
                let seen = format!("{method} leaves the directory {path}, which CSI has it remove");
                self.leftovers.push(Observation::warn(seen));
            }
            Content::Files => {
                self.leftovers.push(Observation::fail(format!(
                    "{method} leaves files in {path}"
                )));
            }
            Content::MountPoint | Content::Symlink => {
                return Err(format!("{method} succeeds, and leaves {path} mounted"));
            }
        }
        Ok(())
    }

    fn larger_size(&self, volume: &Volume) -> u64 {
        let size = self.settings.bytes().max(volume.capacity().unwrap_or(0));
        size.saturating_mul(2)
    }

    fn volume(&self) -> Outcome<Volume> {
        self.volume
            .clone()
            .ok_or_else(|| "there is no volume".into())
    }

    fn staging(&self) -> PathBuf {
        self.dir.join("globalmount")
    }

    fn way_to(&self, path: &Path) -> Target {
        let mut target = Target::at(path);
        if let Some(attachment) = &self.attachment {
            target = target.attached(attachment.clone());
        }
        if self.driver.can.stages() {
            return target.staged_at(self.staging());
        }
        target
    }
}

/// Repeats a call that may still be under way in the driver, as Kubernetes does.
async fn until_certain<T, F>(call: impl Fn() -> F) -> Result<T, csi::Error>
where
    F: Future<Output = Result<T, csi::Error>>,
{
    let started = Instant::now();
    let mut result = call().await;
    while result
        .as_ref()
        .is_err_and(|error| error.kind() == csi::ErrorKind::Uncertain)
        && started.elapsed() < RETRY_DEADLINE
    {
        sleep(RETRY_DELAY).await;
        match call().await {
            // The earlier error tells of the call in which the driver has died.
            Err(error) if error.kind() == csi::ErrorKind::Absent => break,
            next => result = next,
        }
    }
    result
}

async fn look(path: &Path) -> Outcome<Content> {
    places::look(path).await.map_err(|error| error.to_string())
}

async fn make_dir(dir: &Path) -> Outcome {
    places::make_dir(dir)
        .await
        .map_err(|error| error.to_string())
}

/// What a driver has left stays for its author to see.
fn remove_empty_dirs(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let _ = fs::remove_dir(entry.path());
    }
    let _ = fs::remove_dir(dir);
}
