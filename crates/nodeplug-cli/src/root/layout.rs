//! The paths of the files and directories in a root.

use std::path::{Path, PathBuf};

use anyhow::Context;

/// The absolute paths of a root directory and of its contents. None of the paths needs to exist.
#[derive(Debug, Clone)]
pub(crate) struct Root {
    dir: PathBuf,
    /// The directory of `kubelet.sock` and of device plugins' sockets. It may be outside the root.
    pub(crate) device_plugin_dir: PathBuf,
    /// The directory of Flexvolume drivers. It may be outside the root.
    pub(crate) volume_plugin_dir: PathBuf,
}

impl Root {
    /// Returns the root at `dir`, with every directory in its default location.
    pub(crate) fn at(dir: &Path) -> anyhow::Result<Self> {
        let dir =
            std::path::absolute(dir).with_context(|| format!("cannot use {dir:?} as the root"))?;
        Ok(Self {
            device_plugin_dir: dir.join("device-plugins"),
            volume_plugin_dir: dir.join("volumeplugins"),
            dir,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.dir
    }

    /// The directory where plugins create their registration sockets.
    pub(crate) fn registry_dir(&self) -> PathBuf {
        self.dir.join("plugins_registry")
    }

    /// The directory where plugins create their endpoints. Kubelets before 1.17 also looked for
    /// registration sockets here.
    pub(crate) fn plugins_dir(&self) -> PathBuf {
        self.dir.join("plugins")
    }

    /// The file that lists the directories in which this host may have written CDI files.
    pub(crate) fn cdi_directories_file(&self) -> PathBuf {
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
