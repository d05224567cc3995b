//! Takes one volume through a CSI driver's setup calls, and then through its teardown calls.
//!
//! Each call is made twice, to test that it is idempotent. Before each call, a field such as
//! `may_be_staged` records that the call may have taken effect. [`TestVolume::tear_down`] therefore
//! knows what to clean up, no matter where the test stops.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeplug::csi::{self, Attachment, Target, Volume};
use nodeplug_util::disk;
use nodeplug_util::disk::mount_point::{self, Content};
use tokio::time::{Instant, sleep};

use super::driver::DriverConnection;
use super::settings::Volumes;
use crate::error::FailedStep;
use crate::observation::Observation;

const RETRY_DELAY: Duration = Duration::from_millis(500);
const RETRY_DEADLINE: Duration = Duration::from_secs(30);

/// The result of a call or a related step. The error is a message for the report.
pub(super) type StepResult<T = ()> = Result<T, String>;

pub(crate) struct TestVolume {
    pub(super) settings: Volumes,
    pub(super) driver_name: String,
    pub(super) endpoint: PathBuf,
    pub(super) driver: DriverConnection,
    /// The directory that contains the staging directory and the target paths. Its last component
    /// is `name`, which is also the name of the volume and of the test file.
    dir: PathBuf,
    name: String,

    volume: Option<Volume>,
    may_be_created: bool,
    /// Extra volumes created by a driver whose `CreateVolume` is not idempotent.
    duplicates: Vec<Volume>,
    needs_node_expansion: bool,
    attachment: Option<Attachment>,
    may_be_staged: bool,
    /// The target path at which the volume may currently be published.
    target: Option<PathBuf>,
    target_count: usize,
    pub(super) may_have_test_file: bool,

    /// The CSI methods that have succeeded.
    pub(super) successful_methods: Vec<&'static str>,
    /// The errors of the calls that succeeded once and then failed when repeated.
    pub(super) failed_repeats: Vec<String>,
    /// Files and directories that the teardown calls left behind.
    pub(super) leftovers: Vec<Observation>,
}

impl TestVolume {
    /// Connects to the driver. No volume is created yet.
    pub(super) async fn connect(
        settings: &Volumes,
        driver_name: &str,
        endpoint: &Path,
        root: &Path,
        wait: Duration,
    ) -> StepResult<Self> {
        let volume_name = format!("nodeplug-check-{:08x}", fastrand::u32(..));
        // Use `pods`, because a driver's container usually mounts only the kubelet's standard
        // directories, and cannot see a target path outside them.
        let dir = root.join("pods").join(&volume_name);
        let driver = DriverConnection::connect(driver_name, endpoint, wait).await?;
        Ok(Self {
            settings: settings.clone(),
            driver_name: driver_name.to_owned(),
            endpoint: endpoint.to_owned(),
            driver,
            dir,
            name: volume_name,
            volume: settings.existing_volume(),
            may_be_created: false,
            duplicates: Vec::new(),
            needs_node_expansion: true,
            attachment: None,
            may_be_staged: false,
            target: None,
            target_count: 0,
            may_have_test_file: false,
            successful_methods: Vec::new(),
            failed_repeats: Vec::new(),
            leftovers: Vec::new(),
        })
    }

    /// Connects to the driver again after it has restarted.
    pub(super) async fn reconnect(&mut self, wait: Duration) -> StepResult {
        self.driver = DriverConnection::connect(&self.driver_name, &self.endpoint, wait).await?;
        Ok(())
    }

    /// Returns an error if the test could break another user of an existing volume. In that case
    /// the caller must not make any CSI call for the volume.
    pub(super) fn ensure_unused(&self) -> Result<(), FailedStep> {
        // All users of a volume on a node share its attachment, and often also the storage
        // connection that staging opens, so a detach or an unstage could break them. The check
        // cannot find out who those users are, because drivers are not required to report them.
        let capabilities = self.driver.capabilities;
        if let Some(volume) = &self.volume
            && (capabilities.attaches() || capabilities.stages())
            && !self.settings.is_assumed_unused
        {
            let handle = volume.handle().to_owned();
            return Err(FailedStep::VolumeMayBeInUse { handle });
        }
        Ok(())
    }

    /// Returns whether there is a volume to test: an existing one, or one that the driver creates.
    pub(super) fn can_start(&self) -> bool {
        self.has_volume() || self.driver.capabilities.creates()
    }

    pub(super) fn has_volume(&self) -> bool {
        self.volume.is_some()
    }

    /// Returns the path of the test file under `target`.
    pub(super) fn test_file_path(&self, target: &Path) -> PathBuf {
        target.join(&self.name)
    }

    /// Creates, expands, attaches and stages the volume, as far as the driver supports each step.
    pub(super) async fn set_up(&mut self) -> StepResult {
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        if self.volume.is_none() {
            self.create().await?;
        }
        let volume = self.volume()?;

        // Some drivers expand only a volume that is not in use.
        if self.may_be_created && self.driver.capabilities.expands() {
            let size = self.expanded_size(&volume);
            let expand = || client.expand(&volume, size, &secrets);
            self.needs_node_expansion = self
                .call_twice("ControllerExpandVolume", expand)
                .await?
                .needs_node_expansion();
        }
        if self.driver.capabilities.attaches() {
            self.attachment = Some(Attachment::new(&self.driver.node_id, Default::default()));
            let attach = || client.attach(&volume, &secrets);
            self.attachment = Some(self.call_twice("ControllerPublishVolume", attach).await?);
        }
        if self.driver.capabilities.stages() {
            create_dir(&self.staging_path()).await?;
            self.may_be_staged = true;
            let target = self.build_target(Path::new(""));
            self.call_twice("NodeStageVolume", || {
                client.stage(&volume, &target, &secrets)
            })
            .await?;
        }
        Ok(())
    }

    async fn create(&mut self) -> StepResult {
        let (client, new_volume) = (&self.driver.client, self.settings.new_volume());
        let create = || client.create(&self.name, &new_volume, &self.settings.secrets);

        // A driver may fail after it has created the volume, so assume that any call which reached
        // the driver created one.
        let is_repeat = std::mem::replace(&mut self.may_be_created, true);
        let result = if is_repeat {
            retry_while_uncertain(&create).await
        } else {
            create().await
        };
        let volume = result.map_err(|error| {
            self.may_be_created = is_repeat || error.kind() != csi::ErrorKind::Absent;
            error.to_string()
        })?;
        self.volume = Some(volume.clone());
        self.successful_methods.push("CreateVolume");

        match create().await {
            Ok(second) if second.handle() == volume.handle() => {}
            Ok(second) => {
                let (first, other) = (volume.handle(), second.handle());
                self.failed_repeats
                    .push(format!("CreateVolume returned {first}, and then {other}"));
                self.duplicates.push(second);
            }
            Err(error) => self.failed_repeats.push(error.to_string()),
        }
        Ok(())
    }

    /// Publishes the volume at a new target path, and returns that path and what it contains. The
    /// previous target must have been unpublished.
    pub(super) async fn publish(&mut self, is_read_only: bool) -> StepResult<(PathBuf, Content)> {
        self.target_count += 1;
        let parent = self.dir.join(format!("target-{}", self.target_count));
        create_dir(&parent).await?;
        let path = parent.join("mount");
        self.target = Some(path.clone());

        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let (volume, target) = (
            self.volume()?,
            self.build_target(&path).read_only(is_read_only),
        );
        self.call_twice("NodePublishVolume", || {
            client.publish(&volume, &target, &secrets)
        })
        .await?;

        match inspect(&path).await? {
            Content::Missing | Content::Empty => Err(format!(
                "NodePublishVolume succeeded, but nothing is mounted at {}. A driver in a \
                 container needs bidirectional mount propagation",
                path.display()
            )),
            content => Ok((path, content)),
        }
    }

    /// Calls `NodeGetVolumeStats` and `NodeExpandVolume` for the volume published at `path`, where
    /// the driver advertises them and they apply.
    pub(super) async fn call_optional_methods(&mut self, path: &Path) -> StepResult {
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let (volume, target) = (self.volume()?, self.build_target(path));
        if self.driver.capabilities.has_stats() {
            self.call_twice("NodeGetVolumeStats", || client.stats(&volume, &target))
                .await?;
        }
        if self.may_be_created
            && self.needs_node_expansion
            && self.driver.capabilities.expands_on_node()
        {
            let size = self.expanded_size(&volume);
            let expand = || client.expand_on_node(&volume, &target, size, &secrets);
            self.call_twice("NodeExpandVolume", expand).await?;
        }
        Ok(())
    }

    /// Unpublishes the current target. The target counts as published while it is still mounted,
    /// regardless of the driver's response.
    pub(super) async fn unpublish(&mut self) -> StepResult {
        let Some(path) = self.target.clone() else {
            return Ok(());
        };
        let client = self.driver.client.clone();
        let (volume, target) = (self.volume()?, self.build_target(&path));
        let result = self
            .call_twice("NodeUnpublishVolume", || client.unpublish(&volume, &target))
            .await;

        let content = inspect(&path).await?;
        if !content.is_mounted() {
            self.target = None;
        }
        result?;
        self.record_leftover("NodeUnpublishVolume", &path, content)
    }

    /// Undoes every step that may have taken effect, and returns the first error. A driver may
    /// reject the call that undoes a failed step, so the cleanup continues after an error. However,
    /// a volume that is still mounted is not unstaged, detached or deleted.
    pub(crate) async fn tear_down(&mut self) -> StepResult {
        if self.may_be_created && self.volume.is_none() {
            // Repeating `CreateVolume` is the only way to learn the volume's handle.
            self.create().await?;
        }

        let mut result = self.delete_duplicates().await;
        result = result.and(self.remove_test_file().await);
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

    async fn unstage(&mut self) -> StepResult {
        if !self.may_be_staged {
            return Ok(());
        }
        let (client, staging) = (self.driver.client.clone(), self.staging_path());
        let (volume, target) = (self.volume()?, self.build_target(Path::new("")));
        let result = self
            .call_twice("NodeUnstageVolume", || client.unstage(&volume, &target))
            .await;

        let content = inspect(&staging).await?;
        self.may_be_staged = content.is_mounted();
        result?;
        match content {
            // In CSI, the caller owns the staging directory, so an empty one is not a leftover.
            Content::Empty => Ok(()),
            content => self.record_leftover("NodeUnstageVolume", &staging, content),
        }
    }

    async fn detach(&mut self) -> StepResult {
        // Use the node ID of the attachment. The driver may report a different ID after a restart.
        let Some(attachment) = &self.attachment else {
            return Ok(());
        };
        let node_id = attachment.node_id().to_owned();
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let volume = self.volume()?;
        self.call_twice("ControllerUnpublishVolume", || {
            client.detach(&volume, &node_id, &secrets)
        })
        .await?;
        self.attachment = None;
        Ok(())
    }

    async fn delete(&mut self) -> StepResult {
        if !self.may_be_created {
            return Ok(());
        }
        let (client, secrets) = (self.driver.client.clone(), self.settings.secrets.clone());
        let volume = self.volume()?;
        self.call_twice("DeleteVolume", || client.delete(&volume, &secrets))
            .await?;
        self.may_be_created = false;
        self.may_have_test_file = false;
        self.attachment = None;
        Ok(())
    }

    async fn delete_duplicates(&mut self) -> StepResult {
        while let Some(volume) = self.duplicates.last() {
            let delete = || self.driver.client.delete(volume, &self.settings.secrets);
            retry_while_uncertain(delete)
                .await
                .map_err(|error| error.to_string())?;
            self.duplicates.pop();
        }
        Ok(())
    }

    /// Removes the test file from an existing volume that the user supplied.
    async fn remove_test_file(&mut self) -> StepResult {
        if !self.may_have_test_file || self.may_be_created {
            return Ok(());
        }
        self.unpublish().await?;
        let (target, _) = self.publish(false).await?;
        let file = self.test_file_path(&target);
        let owned = file.clone();
        let removed = disk::run(&target, move || fs::remove_file(owned)).await;
        // The file does not exist if the write failed, for example on a read-only volume.
        if let Err(error) = removed.flatten()
            && inspect(&file).await? != Content::Missing
        {
            return Err(format!("cannot remove {}: {error}", file.display()));
        }
        self.may_have_test_file = false;
        Ok(())
    }

    /// Describes what the user has to clean up manually, if anything.
    pub(crate) fn describe_remaining_state(&self) -> Option<String> {
        let Some(handle) = self.volume.as_ref().map(Volume::handle) else {
            let name = &self.name;
            return self.may_be_created.then(|| {
                format!("CreateVolume did not succeed, but may have left a volume named {name}")
            });
        };
        let mut remaining_state = Vec::new();
        remaining_state.extend(
            self.target
                .iter()
                .map(|path| format!("published at {}", path.display())),
        );
        if self.may_be_staged {
            remaining_state.push(format!("staged at {}", self.staging_path().display()));
        }
        if self.attachment.is_some() {
            remaining_state.push("attached".into());
        }
        if self.may_be_created {
            remaining_state.push("not deleted".into());
        } else if self.may_have_test_file && self.settings.existing_volume().is_some() {
            remaining_state.push(format!("left with the file {}", self.name));
        }
        for duplicate in &self.duplicates {
            remaining_state.push(format!("duplicated as {}", duplicate.handle()));
        }
        (!remaining_state.is_empty()).then(|| {
            format!(
                "the volume {handle} may be {}",
                remaining_state.join(", and ")
            )
        })
    }

    async fn call_twice<T, F>(
        &mut self,
        method: &'static str,
        call: impl Fn() -> F,
    ) -> StepResult<T>
    where
        F: Future<Output = Result<T, csi::Error>>,
    {
        let response = retry_while_uncertain(&call)
            .await
            .map_err(|error| error.to_string())?;
        if !self.successful_methods.contains(&method) {
            self.successful_methods.push(method);
        }
        if let Err(error) = retry_while_uncertain(&call).await {
            self.failed_repeats.push(error.to_string());
        }
        Ok(response)
    }

    fn record_leftover(&mut self, method: &str, path: &Path, content: Content) -> StepResult {
        let path = path.display();
        match content {
            Content::Missing => {}
            Content::Empty => {
                let seen = format!(
                    "{method} leaves the directory {path}, which CSI requires it to remove"
                );
                self.leftovers.push(Observation::warn(seen));
            }
            Content::NonEmpty => {
                self.leftovers.push(Observation::fail(format!(
                    "{method} leaves files in {path}"
                )));
            }
            Content::MountPoint | Content::Symlink => {
                return Err(format!("{method} succeeded, but {path} is still mounted"));
            }
        }
        Ok(())
    }

    fn expanded_size(&self, volume: &Volume) -> u64 {
        let size = self
            .settings
            .requested_bytes()
            .max(volume.capacity().unwrap_or(0));
        size.saturating_mul(2)
    }

    fn volume(&self) -> StepResult<Volume> {
        self.volume
            .clone()
            .ok_or_else(|| "there is no volume".into())
    }

    fn staging_path(&self) -> PathBuf {
        self.dir.join("globalmount")
    }

    fn build_target(&self, path: &Path) -> Target {
        let mut target = Target::at(path);
        if let Some(attachment) = &self.attachment {
            target = target.attached(attachment.clone());
        }
        if self.driver.capabilities.stages() {
            return target.staged_at(self.staging_path());
        }
        target
    }
}

/// Retries a call while its outcome is uncertain, as Kubernetes does, since the operation may still
/// be running in the driver.
async fn retry_while_uncertain<T, F>(call: impl Fn() -> F) -> Result<T, csi::Error>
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
            // The driver has died. Return the previous attempt's error, which describes the call
            // during which it died.
            Err(error) if error.kind() == csi::ErrorKind::Absent => break,
            next => result = next,
        }
    }
    result
}

async fn inspect(path: &Path) -> StepResult<Content> {
    mount_point::inspect(path)
        .await
        .map_err(|error| error.to_string())
}

async fn create_dir(dir: &Path) -> StepResult {
    mount_point::create_dir(dir)
        .await
        .map_err(|error| error.to_string())
}

/// Removes `dir` and its subdirectories if they are empty. Anything that the driver left behind is
/// kept for the driver's author to inspect.
fn remove_empty_dirs(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let _ = fs::remove_dir(entry.path());
    }
    let _ = fs::remove_dir(dir);
}
