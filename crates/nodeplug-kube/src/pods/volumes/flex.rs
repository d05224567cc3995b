//! Mounts and unmounts a pod's Flexvolume, with the same driver calls in the same order as the
//! kubelet.

use std::path::Path;

use nodeplug::flex::{self, Driver, Options, Outcome};
use nodeplug::volume::is_mount_alive;
use nodeplug_util::disk::mount_point::{self, Content};

use super::job::{Job, Mounted};
use super::source::Spec;
use super::{attachment, fallback, in_use, orphans, ownership, paths};
use crate::pods::error::Error;
use crate::pods::json::{self, items, text};
use crate::pods::record::{Plugin, VolumeRecord};
use crate::pods::shared::{LockKey, Shared};

pub(super) async fn mount(job: &Job<'_>, spec: &Spec) -> Result<Mounted, Error> {
    if spec.is_block() || !items(&spec.fields["mountOptions"]).is_empty() {
        return Err(Error::permanent(
            "a Flexvolume supports neither volumeMode: Block nor mountOptions",
        ));
    }
    let name = text(&spec.fields["flexVolume"]["driver"]);
    let driver = job.cancellable(driver(job.shared, name)).await?;
    let options = job.cancellable(options_of(job, spec)).await?;

    let root = &job.shared.settings.root;
    let (mut device_dir, mut in_use_as) = (None, None);
    if driver.capabilities().attach() {
        device_dir = Some(paths::flex_device_dir(root, name, &spec.name)?);
        in_use_as = Some(paths::flex_unique_name(name, &spec.name));
    }
    let record = VolumeRecord {
        driver: name.to_owned(),
        path: paths::volume_dir(root, job.pod.uid(), name, &spec.name)?,
        plugin: Plugin::Flex {
            device_dir: device_dir.clone(),
        },
        in_use_as,
        ready: false,
        fs_group_pending: false,
    };
    job.record_intent(&record).await?;

    if let (Some(dir), Some(unique_name)) = (&device_dir, &record.in_use_as) {
        let attaching = async {
            in_use::add(job.shared, unique_name).await?;
            let attached = attachment::wait(job, unique_name, None).await?;
            job.set_step(format!("waiting for {name}"));
            wait_for_device(&driver, attached.device, &options).await
        };
        let device = job.cancellable(attaching).await?;
        let _guard = job.shared.lock(LockKey::FlexDevice(dir.clone())).await;
        mount_device(&driver, dir, &device, spec, &options).await?;
    }

    job.set_step(format!("waiting for {name}"));
    job.record_if_repair(&record).await?;
    mount_for_pod(&driver, &record.path, device_dir.as_deref(), spec, &options).await?;
    let mut warnings = Vec::new();
    if driver.capabilities().fs_group() && !spec.is_read_only {
        warnings.extend(ownership::apply(job, &record.path, ownership::OnUnreadable::Warn).await?);
    }
    Ok(Mounted { record, warnings })
}

async fn driver(shared: &Shared, name: &str) -> Result<Driver, Error> {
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
    Err(Error::retryable(match load_error {
        Some(error) => format!("the Flexvolume driver {name} has failed to load: {error}"),
        None => format!("the Flexvolume driver {name} is not loaded on this node; install it"),
    }))
}

async fn options_of(job: &Job<'_>, spec: &Spec) -> Result<Options, Error> {
    let (pod, source) = (job.pod, &spec.fields["flexVolume"]);
    let mut options = Options::new(&spec.name)
        .fs_type(text(&source["fsType"]))
        .read_only(spec.is_read_only)
        .pod(pod.namespace(), pod.name(), pod.uid())
        .service_account(pod.service_account());
    if let Some(group) = pod.fs_group() {
        options = options.fs_group(group);
    }
    for (key, value) in json::map(&source["options"]) {
        options = options.option(&key, &value);
    }

    let reference = &source["secretRef"];
    if !reference.is_null() {
        let secret = job.cluster()?.secret(reference, pod).await?;
        // The type check prevents a pod from passing the driver a Secret that is not meant for it.
        if source["driver"] != secret.kind {
            return Err(Error::retryable(format!(
                "the Secret {} has the type {}; recreate it with the type {}",
                text(&reference["name"]),
                secret.kind,
                text(&source["driver"]),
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
        .map_err(Error::retryable)?;
    match driver.wait_for_attach(&device, options).await {
        Ok(Outcome::Done(found)) => Ok(found),
        Ok(_) => Ok(device),
        Err(error) => Err(Error::retryable(error)),
    }
}

async fn mount_device(
    driver: &Driver,
    dir: &Path,
    device: &str,
    spec: &Spec,
    options: &Options,
) -> Result<(), Error> {
    orphans::check_none("mountdevice", dir).await?;
    if !prepare_mount_point(dir).await? {
        return Ok(());
    }
    let outcome = driver.mount_device(dir, device, options).await;
    if outcome.map_err(Error::retryable)? == Outcome::NotSupported && !device.is_empty() {
        let fs_type = text(&spec.fields["flexVolume"]["fsType"]);
        fallback::mount_device(device, dir, fs_type, spec.is_read_only).await?;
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
    orphans::check_none("mount", dir).await?;
    let is_alive = is_mount_alive(dir).await.map_err(Error::from_volume)?;
    if !is_alive && inspect(dir).await?.is_mounted() {
        finish_unmount(driver.unmount(dir).await, dir).await?;
    }
    if !prepare_mount_point(dir).await? {
        return Ok(());
    }
    let result = match (driver.mount(dir, options).await, device_dir) {
        (Ok(Outcome::Done(())), _) => Ok(()),
        (Ok(_), Some(device_dir)) => fallback::bind(device_dir, dir, spec.is_read_only).await,
        (Ok(_), None) => Err(Error::permanent(format!(
            "{} supports neither mount nor attach, so there is nothing to mount",
            driver.name()
        ))),
        (Err(error), _) => Err(Error::retryable(error)),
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
    mount_point::create_dir(dir)
        .await
        .map_err(Error::retryable)?;
    Ok(true)
}

async fn inspect(dir: &Path) -> Result<Content, Error> {
    mount_point::inspect(dir).await.map_err(Error::retryable)
}

/// Unmounts the volume, and also its device if no other pod uses it. The caller must hold the
/// device's lock if the volume has a device.
pub(super) async fn unmount(shared: &Shared, volume: &VolumeRecord) -> Result<(), Error> {
    orphans::check_none("mount", &volume.path).await?;
    if inspect(&volume.path).await? != Content::Missing {
        let driver = driver(shared, &volume.driver).await?;
        finish_unmount(driver.unmount(&volume.path).await, &volume.path).await?;
    }
    // The kubelet fails here too. The files may be secrets, or data that must not be deleted.
    if inspect(&volume.path).await? == Content::Files {
        return Err(Error::retryable(format!(
            "{} still has files after the driver's unmount; move or delete them",
            volume.path.display()
        )));
    }

    let Plugin::Flex {
        device_dir: Some(dir),
    } = &volume.plugin
    else {
        return Ok(());
    };
    shared.records.check_all().await?;
    let is_another_mount =
        |other: &VolumeRecord| other.plugin == volume.plugin && other.path != volume.path;
    if shared
        .records
        .any(|pod| pod.volumes.values().any(is_another_mount))
    {
        return Ok(());
    }
    orphans::check_none("mountdevice", dir).await?;
    if inspect(dir).await?.is_mounted() {
        let driver = driver(shared, &volume.driver).await?;
        finish_unmount(driver.unmount_device(dir).await, dir).await?;
    }
    mount_point::remove_if_empty(dir).await;
    Ok(())
}

async fn finish_unmount(result: Result<Outcome<()>, flex::Error>, dir: &Path) -> Result<(), Error> {
    let outcome = result.map_err(Error::retryable)?;
    if outcome == Outcome::NotSupported && inspect(dir).await? == Content::MountPoint {
        fallback::unmount(dir).await?;
    }
    // Otherwise the next mount would mistake a leftover symlink for the mounted volume.
    mount_point::remove_if_symlink(dir)
        .await
        .map_err(Error::retryable)?;
    // Stop here, because the next step would remove the device from under a live mount.
    if inspect(dir).await? == Content::MountPoint {
        return Err(Error::retryable(format!(
            "{} is still a mount point after the driver's call; unmount it manually",
            dir.display()
        )));
    }
    mount_point::remove_if_empty(dir).await;
    Ok(())
}
