//! The root directory: where it is, what it holds, and who owns it.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::terminal::exit::CouldNotLook;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct RootArgs {
    /// The directory that holds plugins_registry [default: /var/lib/nodeplug for root, else $XDG_STATE_HOME/nodeplug]
    #[arg(long, global = true, value_name = "DIR", env = "NODEPLUG_ROOT_DIR")]
    pub(crate) root_dir: Option<PathBuf>,
    /// The directory of kubelet.sock and of device plugins' sockets [default: device-plugins in the root]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) device_plugin_dir: Option<PathBuf>,
    /// The directory of Flexvolume drivers [default: volumeplugins in the root]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) volume_plugin_dir: Option<PathBuf>,
}

impl RootArgs {
    pub(crate) fn resolve(self) -> anyhow::Result<Root> {
        let dir = self.root_dir.or_else(default_root);
        let mut root = Root::at(&dir.context(CouldNotLook(
            "there is no home directory; pass --root-dir".into(),
        ))?)?;
        if let Some(dir) = self.volume_plugin_dir {
            root.volume_plugins = std::path::absolute(dir)?;
        }
        if let Some(dir) = self.device_plugin_dir {
            root.device_plugins = std::path::absolute(dir)?;
        }
        Ok(root)
    }
}

fn default_root() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some("/var/lib/nodeplug".into());
    }
    let state = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .filter(|dir| dir.is_absolute());
    Some(
        state
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))?
            .join("nodeplug"),
    )
}

#[derive(Debug, Clone)]
pub(crate) struct Root {
    dir: PathBuf,
    pub(crate) device_plugins: PathBuf,
    pub(crate) volume_plugins: PathBuf,
}

/// The right to host plugins in a root. The kernel takes it back however the process ends.
#[derive(Debug)]
pub(crate) struct Claim {
    _lock: File,
}

impl Root {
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

    pub(crate) fn registry(&self) -> PathBuf {
        self.dir.join("plugins_registry")
    }

    /// Where plugins keep their endpoints, and where kubelets before 1.17 looked for registration sockets.
    pub(crate) fn plugins(&self) -> PathBuf {
        self.dir.join("plugins")
    }

    pub(crate) fn allocations(&self) -> PathBuf {
        self.dir.join("device-allocations.json")
    }

    pub(crate) fn control_socket(&self) -> PathBuf {
        self.dir.join("nodeplug.sock")
    }

    /// Changes nothing in a root that it refuses.
    pub(crate) fn lock(&self) -> anyhow::Result<Claim> {
        let root = self.dir.display();
        fs::create_dir_all(&self.dir)
            .with_context(|| format!("cannot make {root}; choose another --root-dir"))?;
        let lock = File::open(&self.dir)
            .with_context(|| format!("cannot open {root}; choose another --root-dir"))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("another nodeplug owns {root}; stop it, or choose another --root-dir")
            }
            Err(TryLockError::Error(error)) => {
                return Err(error).context(format!("cannot lock {root}"));
            }
        }
        Ok(Claim { _lock: lock })
    }

    /// Like [`Self::lock`], unless a kubelet owns the root.
    pub(crate) fn claim(&self) -> anyhow::Result<Claim> {
        let claim = self.lock()?;
        let sockets = ["device-plugins/kubelet.sock", "pod-resources/kubelet.sock"]
            .map(|name| self.dir.join(name));
        if let Some(socket) = sockets
            .iter()
            .find(|socket| nodeplug_wire::is_listening(socket))
        {
            let (root, socket) = (self.dir.display(), socket.display());
            bail!(
                "a live kubelet owns {root}: {socket} answers, or is closed to this user; choose another --root-dir"
            );
        }
        Ok(claim)
    }
}
