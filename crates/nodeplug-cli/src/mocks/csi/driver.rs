//! The mock's implementation of the CSI calls. Its volumes are local directories, so it does not
//! implement attaching.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nodeplug_sdk::Failure;
use nodeplug_sdk::csi::{
    Capability, Created, Driver, NewVolume, NodeInfo, Size, Stats, Target, Usage, Volume,
};

use super::failure::{error_with_path, run_blocking};
use super::mounts::{self, Mounter, Source};
use super::store::Store;

/// The attribute of a block volume that names its device.
const DEVICE_ATTRIBUTE: &str = "device";

pub(crate) struct DirectoryDriver {
    pub(super) node: NodeInfo,
    pub(super) store: Store,
    pub(super) mounter: Mounter,
}

impl Driver for DirectoryDriver {
    fn capabilities(&self) -> &[Capability] {
        &[
            Capability::Create,
            Capability::Expand,
            Capability::Stage,
            Capability::Stats,
        ]
    }

    async fn node_info(&self) -> Result<NodeInfo, Failure> {
        Ok(self.node.clone())
    }

    async fn create(&self, volume: NewVolume) -> Result<Created, Failure> {
        let stored = self.store.volume(volume.name())?;
        let is_block = volume.accesses().iter().any(|access| access.is_block());
        if is_block && !volume.parameters().contains_key(DEVICE_ATTRIBUTE) {
            return Err(Failure::invalid_argument(format!(
                "the sample driver cannot create devices; name an existing one in the parameter \
                 {DEVICE_ATTRIBUTE:?}"
            )));
        }

        let size = volume.size().at_least().unwrap_or(0);
        run_blocking("create", move || {
            if stored
                .size()
                .is_some_and(|existing_size| existing_size != size)
            {
                let reason = "a volume of this name exists with a different size";
                return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
            }
            stored.create()?;
            stored.set_size(size)
        })
        .await?;

        let context = volume.parameters().clone();
        Ok(Created::new(volume.name()).size(size).context(context))
    }

    async fn delete(&self, volume: Volume) -> Result<(), Failure> {
        let stored = self.store.volume(volume.id())?;
        run_blocking("delete", move || stored.delete()).await
    }

    async fn validate(&self, volume: Volume) -> Result<bool, Failure> {
        let stored = self.store.volume(volume.id())?;
        run_blocking("find", move || stored.check_exists()).await?;
        Ok(true)
    }

    async fn expand(&self, volume: Volume, requested: Size) -> Result<u64, Failure> {
        let stored = self.store.volume(volume.id())?;
        run_blocking("expand", move || {
            stored.check_exists()?;
            let size = requested.at_least().max(stored.size()).unwrap_or(0);
            stored.set_size(size)?;
            Ok(size)
        })
        .await
    }

    async fn stage(&self, volume: Volume, staging: PathBuf) -> Result<(), Failure> {
        let source = self.resolve_source(&volume)?;
        let mounter = self.mounter.clone();
        run_blocking("stage", move || mounter.stage(&source, &staging)).await
    }

    async fn unstage(&self, _: Volume, staging: PathBuf) -> Result<(), Failure> {
        run_blocking("unstage", move || mounts::unstage(&staging)).await
    }

    async fn publish(&self, volume: Volume, target: Target) -> Result<(), Failure> {
        let source = self.resolve_source(&volume)?;
        let Some(staging) = target.staging_path().map(Path::to_owned) else {
            return Err(Failure::invalid_argument("staging_target_path is missing"));
        };
        let mounter = self.mounter.clone();
        run_blocking("publish", move || {
            mounter.publish(&source, &staging, target.path(), target.is_read_only())
        })
        .await
    }

    async fn unpublish(&self, _: Volume, target: PathBuf) -> Result<(), Failure> {
        run_blocking("unpublish", move || mounts::unpublish(&target)).await
    }

    async fn stats(&self, volume: Volume, path: PathBuf) -> Result<Stats, Failure> {
        let stored = self.store.volume(volume.id())?;
        run_blocking("measure", move || {
            stored.check_exists()?;
            file_system_stats(&path)
        })
        .await
    }
}

impl DirectoryDriver {
    fn resolve_source(&self, volume: &Volume) -> Result<Source, Failure> {
        let stored = self.store.volume(volume.id())?;
        if !volume.access().is_block() {
            return Ok(Source::Directory(stored.dir));
        }
        match volume.context().get(DEVICE_ATTRIBUTE) {
            Some(device) if device.starts_with('/') => Ok(Source::Device(device.into())),
            _ => Err(Failure::invalid_argument(format!(
                "a block volume's attribute {DEVICE_ATTRIBUTE:?} must be an absolute path"
            ))),
        }
    }
}

/// A directory has no size limit, so this returns the usage of the file system that contains it.
fn file_system_stats(path: &Path) -> io::Result<Stats> {
    let stats = rustix::fs::statvfs(path).map_err(|error| error_with_path(path, error))?;
    let usage = |[total, free, available]: [u64; 3]| {
        Usage::new(total, total.saturating_sub(free), available)
    };

    let blocks = [stats.f_blocks, stats.f_bfree, stats.f_bavail];
    let bytes = blocks.map(|count| count.saturating_mul(stats.f_frsize));
    let inodes = [stats.f_files, stats.f_ffree, stats.f_favail];
    Ok(Stats::new(usage(bytes)).inodes(usage(inodes)))
}
