//! The StorageClasses, VolumeSnapshotClasses and Secrets of `run --classes`.
//!
//! The files are read at each use, so an edit needs no restart. A mistake in one file affects only
//! the requests that need that file: at boot, it must not keep other volumes from being mounted.

mod catalog;
mod class;
mod secret_keys;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::future::BoxFuture;
use nodeplug::csi::Secrets;
use nodeplug::volume::{SecretRef, SecretStore, SnapshotRequest};
use nodeplug_util::disk;
use nodeplug_util::text::printable;

use crate::control::volumes::Settings;
use catalog::Catalog;
use class::{Class, Kind};

const READ_DEADLINE: Duration = Duration::from_secs(5);

/// The file or the directory with the classes, if the host has one.
#[derive(Debug, Clone)]
pub(super) struct Classes(Option<PathBuf>);

impl Classes {
    pub(super) fn new(path: Option<PathBuf>) -> Self {
        Self(path)
    }

    async fn read(&self) -> anyhow::Result<Catalog> {
        let Some(path) = &self.0 else {
            return Ok(Catalog::default());
        };
        let owned = path.clone();
        let reading = disk::run_within(READ_DEADLINE, path, move || Catalog::read(owned));
        let context = || format!("cannot read the classes in {}", path.display());
        reading.await.flatten().with_context(context)
    }

    /// Returns a message for each mistake in the files.
    pub(super) async fn warnings(&self) -> Vec<String> {
        let warnings = match self.read().await {
            Ok(catalog) => catalog.all_errors(),
            Err(error) => vec![format!("{error:#}")],
        };
        warnings.iter().map(|warning| printable(warning)).collect()
    }

    pub(super) async fn log_warnings(self) {
        for warning in self.warnings().await {
            tracing::warn!("{warning}");
        }
    }

    /// Adds a class's parameters, for the copy of a volume whose own parameters are not known. Does
    /// nothing if the class no longer exists.
    pub(super) async fn add_parameters(
        &self,
        class: &str,
        driver: &str,
        volume: &str,
        settings: &mut Settings,
    ) -> anyhow::Result<()> {
        let catalog = self.read().await?;
        if !catalog.may_have(Kind::Storage, class) {
            return Ok(());
        }
        let class = catalog.class(Kind::Storage, class)?;
        ensure!(
            class.driver == driver,
            "the source has the class {}, which on this host is for {}; choose a class for {driver}",
            class.name,
            class.driver
        );
        for (key, value) in class.parameters_for(volume) {
            if !class::is_fs_type_key(&key) {
                settings.parameters.entry(key).or_insert(value);
            }
        }
        Ok(())
    }

    /// Applies the default class, if there is one and it is for `driver`.
    pub(super) async fn apply_default_of_driver(
        &self,
        driver: &str,
        volume: &str,
        settings: &mut Settings,
    ) -> anyhow::Result<()> {
        let catalog = self.read().await?;
        if catalog
            .default_storage_class()?
            .is_some_and(|class| class.driver == driver)
        {
            self.apply(volume, settings).await?;
        }
        Ok(())
    }

    /// Completes a new volume's settings from its class, or else from the default class, if there
    /// is one. A setting that is already there overrides the class.
    pub(super) async fn apply(&self, volume: &str, settings: &mut Settings) -> anyhow::Result<()> {
        let catalog = self.read().await?;
        let class = match &settings.class {
            Some(name) => catalog.class(Kind::Storage, name)?,
            None => match catalog.default_storage_class()? {
                Some(class) => class,
                None => return Ok(()),
            },
        };
        apply_mount_settings(class, volume, settings)?;
        let mut parameters = class.parameters_for(volume);
        // An explicit type overrides the class, instead of conflicting with it.
        if !settings.fs_type.is_empty() {
            parameters.retain(|key, _| !class::is_fs_type_key(key));
        }
        parameters.append(&mut settings.parameters);
        settings.parameters = parameters;
        settings.reclaim_policy = settings.reclaim_policy.or(class.reclaim_policy);
        settings.host_id.clone_from(&class.host_id);
        Ok(())
    }

    /// Like [`apply`](Self::apply), for a volume that already exists in the class's driver.
    pub(super) async fn apply_to_import(
        &self,
        volume: &str,
        settings: &mut Settings,
    ) -> anyhow::Result<()> {
        let catalog = self.read().await?;
        let class = catalog.class(Kind::Storage, settings.class.as_deref().unwrap_or_default())?;
        if settings.fs_type.is_empty()
            && let Some((_, fs_type)) = class
                .parameters
                .iter()
                .find(|(key, _)| class::is_fs_type_key(key))
        {
            settings.fs_type.clone_from(fs_type);
        }
        apply_mount_settings(class, volume, settings)
    }

    /// Adds the settings of the named VolumeSnapshotClass, or else of the driver's default class.
    pub(super) async fn apply_to_snapshot(
        &self,
        name: Option<&str>,
        driver: &str,
        mut request: SnapshotRequest,
    ) -> anyhow::Result<SnapshotRequest> {
        let catalog = self.read().await?;
        let class = match name {
            Some(name) => catalog.class(Kind::Snapshot, name)?,
            None => match catalog.default_snapshot_class(driver)? {
                Some(class) => class,
                None => return Ok(request),
            },
        };
        ensure!(
            class.driver == driver,
            "the class {} is for {}, but the volume belongs to {driver}",
            class.name,
            class.driver
        );
        request = request.deletion_policy(class.reclaim_policy.unwrap_or_default());
        for (key, value) in &class.parameters {
            request = request.parameter(key, value);
        }
        Ok(match &class.snapshot_secret {
            Some(secret) => request.secret(secret.clone()),
            None => request,
        })
    }
}

fn apply_mount_settings(
    class: &Class,
    volume: &str,
    settings: &mut Settings,
) -> anyhow::Result<()> {
    if !settings.driver.is_empty() && settings.driver != class.driver {
        bail!(
            "the class {} is for {}; omit the driver, or choose another class",
            class.name,
            class.driver
        );
    }
    settings.class = Some(class.name.clone());
    settings.driver.clone_from(&class.driver);
    if settings.mount_flags.is_empty() && !settings.block {
        settings.mount_flags.clone_from(&class.mount_options);
    }
    let resolve =
        |(used_for, secret): (&_, &SecretRef)| (*used_for, secret_keys::resolve(secret, volume));
    settings.secret_refs = BTreeMap::from_iter(class.secrets.iter().map(resolve));
    Ok(())
}

impl SecretStore for Classes {
    fn get<'a>(&'a self, secret: &'a SecretRef) -> BoxFuture<'a, Result<Secrets, String>> {
        Box::pin(async move {
            let found = async { self.read().await?.secret(secret) };
            found.await.map_err(|error| format!("{error:#}"))
        })
    }
}
