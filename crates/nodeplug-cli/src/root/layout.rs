//! The paths of the files and directories in a root.

use std::path::{Path, PathBuf};

use anyhow::Context;

/// The absolute paths of a root. None of them needs to exist.
#[derive(Debug, Clone)]
pub(crate) struct Root {
    dir: PathBuf,
    /// The directory of `kubelet.sock` and of device plugins' sockets. It may be outside the root.
    pub(crate) device_plugins: PathBuf,
    /// The directory of Flexvolume drivers. It may be outside the root.
    pub(crate) volume_plugins: PathBuf,
}

impl Root {
    /// Returns the root at `dir`, with every directory in its default location.
    pub(crate) fn at(dir: &Path) -> anyhow::Result<Self> {
        let dir =
            std::path::absolute(dir).with_context(|| format!("cannot use {dir:?} as the root"))?;
        Ok(Self {
            device_plugins: dir.join("device-plugins"),
            volume_plugins: dir.join("volumeplugins"),
            dir,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.dir
    }

    /// The directory where plugins create their registration sockets.
    pub(crate) fn registry(&self) -> PathBuf {
        self.dir.join("plugins_registry")
    }

    /// The directory where plugins create their endpoints. Kubelets before 1.17 also looked for
    /// registration sockets here.
    pub(crate) fn plugins(&self) -> PathBuf {
        self.dir.join("plugins")
    }

    /// The file that lists the directories in which this host may have CDI files.
    pub(crate) fn cdi_directory_list(&self) -> PathBuf {
        self.dir.join("cdi-directories.json")
    }

    /// The file that a running host holds a lock on.
    pub(crate) fn lock_file(&self) -> PathBuf {
        self.dir.join("nodeplug.lock")
    }

    /// The socket on which a running host serves the control API.
    pub(crate) fn control_socket(&self) -> PathBuf {
        self.dir.join("nodeplug.sock")
    }
}
