//! The mock's implementation of the CSI calls. Its volumes are local directories, so it does not
//! implement attaching.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nodeplug_sdk::Failure;
use nodeplug_sdk::csi::{
    self, Capability, CapacityQuery, Created, Driver, NewSnapshot, NewVolume, NodeInfo, Size,
    Snapshot, Stats, Target, Usage, Volume,
};
use tokio::sync::Mutex;

use super::failure::{error_with_path, run_blocking};
use super::mounts::{self, Mounter, Source};
use super::store::{Store, StoredVolume};

/// The attribute of a block volume that names its device.
const DEVICE_ATTRIBUTE: &str = "device";

pub(crate) struct DirectoryDriver {
    pub(super) node: NodeInfo,
    pub(super) store: Store,
    pub(super) mounter: Mounter,
    /// Held during a copy, so that a repeated call does not write to the same unfinished copy.
    pub(super) copy_lock: Arc<Mutex<()>>,
}

impl Driver for DirectoryDriver {
    fn capabilities(&self) -> &[Capability] {
        &[
            Capability::Create,
            Capability::Expand,
            Capability::Stage,
            Capability::Stats,
            Capability::Snapshot,
            Capability::Clone,
            Capability::ListVolumes,
            Capability::ListSnapshots,
            Capability::Capacity,
        ]
    }

    async fn node_info(&self) -> Result<NodeInfo, Failure> {
        Ok(self.node.clone())
    }

    async fn create(&self, volume: NewVolume) -> Result<Created, Failure> {
        self.create_volume(volume, None).await
    }

    async fn create_from(
        &self,
        volume: NewVolume,
        source: csi::Source,
    ) -> Result<Created, Failure> {
        let source = match source {
            csi::Source::Snapshot(id) => (self.store.snapshots().volume(&id)?, id),
            csi::Source::Volume(id) => (self.store.volume(&id)?, id),
        };
        self.create_volume(volume, Some(source)).await
    }

    async fn list_volumes(&self) -> Result<Vec<Created>, Failure> {
        let store = self.store.clone();
        let describe = |(id, stored): (String, StoredVolume)| {
            Created::new(id).size(stored.size().unwrap_or(0))
        };
        run_blocking("list", move || {
            Ok(store.list()?.into_iter().map(describe).collect())
        })
        .await
    }

    async fn capacity(&self, _: CapacityQuery) -> Result<u64, Failure> {
        let store = self.store.clone();
        run_blocking("find room for", move || store.available_bytes()).await
    }

    async fn create_snapshot(&self, snapshot: NewSnapshot) -> Result<Snapshot, Failure> {
        let volume = self.store.volume(snapshot.volume_id())?;
        let stored = self.store.snapshots().volume(snapshot.name())?;
        let copy_lock = self.copy_lock.clone().lock_owned().await;
        run_blocking("take a snapshot of", move || {
            let _copy_lock = copy_lock;
            if stored.check_exists().is_err() {
                volume.check_exists()?;
                stored.set_source(snapshot.volume_id())?;
                stored.set_size(volume.size().unwrap_or(0))?;
                stored.copy_from(&volume)?;
            } else if stored.source()?.0 != snapshot.volume_id() {
                let reason = "a snapshot of this name exists for another volume";
                return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
            }
            describe_snapshot((snapshot.name().to_owned(), stored))
        })
        .await
    }

    async fn delete_snapshot(
        &self,
        id: String,
        _: BTreeMap<String, String>,
    ) -> Result<(), Failure> {
        let stored = self.store.snapshots().volume(&id)?;
        run_blocking("delete a snapshot of", move || stored.delete()).await
    }

    async fn list_snapshots(&self, _: BTreeMap<String, String>) -> Result<Vec<Snapshot>, Failure> {
        let store = self.store.snapshots();
        run_blocking("list the snapshots of", move || {
            store.list()?.into_iter().map(describe_snapshot).collect()
        })
        .await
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
    async fn create_volume(
        &self,
        volume: NewVolume,
        source: Option<(StoredVolume, String)>,
    ) -> Result<Created, Failure> {
        let stored = self.store.volume(volume.name())?;
        let is_block = volume.accesses().iter().any(|access| access.is_block());
        if is_block && (source.is_some() || !volume.parameters().contains_key(DEVICE_ATTRIBUTE)) {
            return Err(Failure::invalid_argument(format!(
                "the sample driver cannot create or copy devices; name an existing one in the \
                 parameter {DEVICE_ATTRIBUTE:?}"
            )));
        }

        let range = volume.size();
        let mut copy_lock = None;
        if source.is_some() {
            copy_lock = Some(self.copy_lock.clone().lock_owned().await);
        }
        let size = run_blocking("create", move || {
            let _copy_lock = copy_lock;
            let minimum = range.at_least().unwrap_or(0);
            let size = stored.size().unwrap_or(minimum);
            if !(minimum..=range.at_most().unwrap_or(u64::MAX)).contains(&size) {
                let reason = "a volume of this name exists with a different size";
                return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
            }
            match source {
                Some((source, id)) if stored.check_exists().is_err() => {
                    source.check_exists()?;
                    stored.set_source(&id)?;
                    stored.copy_from(&source)?;
                }
                Some((_, id)) if !stored.source().is_ok_and(|(earlier, _)| earlier == id) => {
                    let reason = "a volume of this name exists, and is not a copy of this source";
                    return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
                }
                _ => stored.create()?,
            }
            stored.set_size(size)?;
            Ok(size)
        })
        .await?;

        let context = volume.parameters().clone();
        Ok(Created::new(volume.name()).size(size).context(context))
    }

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

fn describe_snapshot((id, stored): (String, StoredVolume)) -> io::Result<Snapshot> {
    let (volume_id, taken_at) = stored.source()?;
    Ok(Snapshot::new(id, volume_id, taken_at).size(stored.size().unwrap_or(0)))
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
