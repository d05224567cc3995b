//! Mounts and unmounts a pod's Flexvolume, with the same driver calls in the same order as the
//! kubelet.

use std::path::Path;

use nodeplug::flex::{self, Driver, Options, Outcome};
use nodeplug::volume::is_mount_alive;
use nodeplug_util::disk::mount_point::{self, Content};

use super::job::{MountJob, ReadyVolume};
use super::source::Spec;
use super::{attachment, fallback, leftover_calls, ownership, paths};
use crate::objects::FlexSource;
use crate::pods::error::Error;
use crate::pods::record::{FlexMount, Plugin, VolumeEntry};
use crate::pods::shared::{LockKey, Shared};

pub(super) async fn mount(
    job: &MountJob<'_>,
    spec: &Spec,
    source: &FlexSource,
) -> Result<ReadyVolume, Error> {
    if spec.is_block() || !spec.persistent_spec.mount_options.is_empty() {
        return Err(Error::invalid(
            "a Flexvolume supports neither volumeMode: Block nor mountOptions",
        ));
    }
    let driver_name = source.driver.as_str();
    let driver = job
        .run_until_cancelled(find_driver(job.shared, driver_name))
        .await?;
    let options = job
        .run_until_cancelled(build_options(job, spec, source))
        .await?;

    let root = &job.shared.settings.root;
    let (mut device_dir, mut in_use_as) = (None, None);
    if driver.capabilities().attach() {
        device_dir = Some(paths::flex_device_dir(root, driver_name, &spec.name)?);
        in_use_as = Some(paths::flex_unique_name(driver_name, &spec.name));
    }
    let mut mount = FlexMount {
        driver: driver_name.to_owned(),
        path: paths::volume_dir(root, job.pod.uid(), driver_name, &spec.name)?,
        device_dir,
        ready: false,
    };
    let entry = VolumeEntry {
        plugin: Plugin::Flex(mount.clone()),
        in_use_as,
    };
    job.add_to_record(entry.clone()).await?;
    super::sub_path::unmount_dead(job.shared, job.pod.uid(), &entry.plugin.dir_name()).await?;

    if let (Some(dir), Some(unique_name)) = (&mount.device_dir, &entry.in_use_as) {
        let attaching = async {
            let attached = attachment::mark_in_use_and_wait(job, unique_name, None).await?;
            job.set_step(format!("waiting for {driver_name}"));
            wait_for_device(&driver, attached.device, &options).await
        };
        let device = job.run_until_cancelled(attaching).await?;
        let _guard = job.shared.lock(LockKey::FlexDevice(dir.clone())).await;
        mount_device(&driver, dir, &device, spec, source, &options).await?;
    }

    job.set_step(format!("waiting for {driver_name}"));
    if job.pod.fs_group().is_some() {
        // If this call restores a lost mount, the pod's record still says that the volume is ready,
        // so clear that flag before mounting. Otherwise a crash before the `fsGroup` is applied
        // would leave the volume mounted and ready, but with the wrong group.
        job.update_record(Plugin::Flex(mount.clone())).await?;
    }
    mount_for_pod(
        &driver,
        &mount.path,
        mount.device_dir.as_deref(),
        spec,
        &options,
    )
    .await?;
    let mut warnings = Vec::new();
    if driver.capabilities().fs_group() && !spec.is_read_only {
        warnings.extend(
            ownership::apply_fs_group(job, &mount.path, ownership::OnUnreadable::Warn).await?,
        );
    }

    mount.ready = true;
    job.update_record(Plugin::Flex(mount.clone())).await?;
    Ok(to_ready_volume(mount, warnings))
}

/// Returns the volume if it is ready and the kernel has a live mount for it.
pub(super) async fn existing_mount(mount: FlexMount) -> Option<ReadyVolume> {
    let is_ready = mount.ready && is_mount_alive(&mount.path).await.unwrap_or(false);
    is_ready.then(|| to_ready_volume(mount, Vec::new()))
}

fn to_ready_volume(mount: FlexMount, warnings: Vec<String>) -> ReadyVolume {
    ReadyVolume {
        driver: mount.driver,
        path: mount.path,
        is_block: false,
        warnings,
    }
}

async fn find_driver(shared: &Shared, name: &str) -> Result<Driver, Error> {
    shared.wait_for_discovery(flex::PLUGIN_TYPE, name).await?;
    if let Some(driver) = shared.parts.flex.get(name).await {
        return Ok(driver);
    }
    let snapshot = shared.parts.registry.snapshot();
    let load_error = snapshot
        .plugins()
        .iter()
        .filter(|plugin| plugin.kind() == Some(flex::PLUGIN_TYPE) && plugin.name() == Some(name))
        .find_map(|plugin| plugin.error());
    Err(Error::plugin_absent(match load_error {
        Some(error) => format!("the Flexvolume driver {name} has failed to load: {error}"),
        None => format!("the Flexvolume driver {name} is not loaded on this node; install it"),
    }))
}

async fn build_options(
    job: &MountJob<'_>,
    spec: &Spec,
    source: &FlexSource,
) -> Result<Options, Error> {
    let pod = job.pod;
    let mut options = Options::new(&spec.name)
        .fs_type(&source.fs_type)
        .read_only(spec.is_read_only)
        .pod(pod.namespace(), pod.name(), pod.uid())
        .service_account(pod.service_account());
    if let Some(group) = pod.fs_group() {
        options = options.fs_group(group);
    }
    for (key, value) in &source.options {
        options = options.option(key, value);
    }

    if let Some(reference) = &source.secret_ref {
        let secret = job.cluster()?.read_secret(reference, pod).await?;
        // The Secret's type must equal the driver's name. This prevents a pod from passing the
        // driver a Secret that is meant for something else.
        if source.driver != secret.kind {
            return Err(Error::not_ready(format!(
                "the Secret {} has the type {}; recreate it with the type {}",
                reference.name, secret.kind, source.driver,
            )));
        }
        for (key, value) in secret.data {
            options = options.secret(&key, value);
        }
    }
    Ok(options)
}

async fn wait_for_device(
    driver: &Driver,
    device: String,
    options: &Options,
) -> Result<String, Error> {
    // Like the kubelet, ignore the returned name but fail if the call fails.
    let _ = driver
        .get_volume_name(options)
        .await
        .map_err(Error::plugin_failed)?;
    match driver.wait_for_attach(&device, options).await {
        Ok(Outcome::Done(reported_device)) => Ok(reported_device),
        Ok(_) => Ok(device),
        Err(error) => Err(Error::plugin_failed(error)),
    }
}

async fn mount_device(
    driver: &Driver,
    dir: &Path,
    device: &str,
    spec: &Spec,
    source: &FlexSource,
    options: &Options,
) -> Result<(), Error> {
    leftover_calls::check_not_running("mountdevice", dir).await?;
    if !prepare_mount_point(dir).await? {
        return Ok(());
    }
    let outcome = driver.mount_device(dir, device, options).await;
    if outcome.map_err(Error::plugin_failed)? == Outcome::NotSupported && !device.is_empty() {
        fallback::mount_device(device, dir, &source.fs_type, spec.is_read_only).await?;
    }
    Ok(())
}

async fn mount_for_pod(
    driver: &Driver,
    dir: &Path,
    device_dir: Option<&Path>,
    spec: &Spec,
    options: &Options,
) -> Result<(), Error> {
    leftover_calls::check_not_running("mount", dir).await?;
    let is_alive = is_mount_alive(dir).await.map_err(Error::from_volume)?;
    if !is_alive && inspect(dir).await?.is_mounted() {
        finish_unmount(driver.unmount(dir).await, dir).await?;
    }
    if !prepare_mount_point(dir).await? {
        return Ok(());
    }
    let result = match (driver.mount(dir, options).await, device_dir) {
        (Ok(Outcome::Done(())), _) => Ok(()),
        (Ok(_), Some(device_dir)) => fallback::bind_mount(device_dir, dir, spec.is_read_only).await,
        (Ok(_), None) => Err(Error::invalid(format!(
            "{} supports neither mount nor attach, so there is nothing to mount",
            driver.name()
        ))),
        (Err(error), _) => Err(Error::plugin_failed(error)),
    };
    if result.is_err() {
        mount_point::remove_if_empty(dir).await;
    }
    result
}

/// Creates the mount point directory. Returns `false` if something is already mounted on it.
async fn prepare_mount_point(dir: &Path) -> Result<bool, Error> {
    if inspect(dir).await?.is_mounted() {
        return Ok(false);
    }
    mount_point::create_dir(dir).await.map_err(Error::node)?;
    Ok(true)
}

async fn inspect(dir: &Path) -> Result<Content, Error> {
    mount_point::inspect(dir).await.map_err(Error::node)
}

/// Unmounts the volume, and also its device if no other pod uses it. The caller must hold the
/// device's lock if the volume has a device.
pub(super) async fn unmount(shared: &Shared, volume: &FlexMount) -> Result<(), Error> {
    leftover_calls::check_not_running("mount", &volume.path).await?;
    if inspect(&volume.path).await? != Content::Missing {
        let driver = find_driver(shared, &volume.driver).await?;
        finish_unmount(driver.unmount(&volume.path).await, &volume.path).await?;
    }
    // Like the kubelet, fail if the driver has left files behind. They may be secrets, or data that
    // must not be deleted.
    if inspect(&volume.path).await? == Content::NonEmpty {
        return Err(Error::node(format!(
            "{} still has files after the driver's unmount; move or delete them",
            volume.path.display()
        )));
    }

    let Some(dir) = &volume.device_dir else {
        return Ok(());
    };
    shared.records.ensure_all_loaded().await?;
    let shares_the_device = |other: &VolumeEntry| match &other.plugin {
        Plugin::Flex(other) => other.device_dir == volume.device_dir && other.path != volume.path,
        Plugin::Csi(_) => false,
    };
    if shared
        .records
        .any(|record| record.volumes.values().any(shares_the_device))
    {
        return Ok(());
    }
    leftover_calls::check_not_running("mountdevice", dir).await?;
    if inspect(dir).await?.is_mounted() {
        let driver = find_driver(shared, &volume.driver).await?;
        finish_unmount(driver.unmount_device(dir).await, dir).await?;
    }
    mount_point::remove_if_empty(dir).await;
    Ok(())
}

/// Completes an unmount, given the `result` of the driver's call. Unmounts `dir` directly if the
/// driver does not support the call, and then removes `dir` if it is empty.
async fn finish_unmount(result: Result<Outcome<()>, flex::Error>, dir: &Path) -> Result<(), Error> {
    let outcome = result.map_err(Error::plugin_failed)?;
    if outcome == Outcome::NotSupported && inspect(dir).await? == Content::MountPoint {
        fallback::unmount(dir).await?;
    }
    // Remove a leftover symlink, which the next mount would mistake for the mounted volume.
    mount_point::remove_if_symlink(dir)
        .await
        .map_err(Error::node)?;
    // Fail if the directory is still mounted. Otherwise the teardown would go on to remove a device
    // that this mount still uses.
    if inspect(dir).await? == Content::MountPoint {
        return Err(Error::plugin_failed(format!(
            "{} is still a mount point after the driver's call; unmount it manually",
            dir.display()
        )));
    }
    mount_point::remove_if_empty(dir).await;
    Ok(())
}
