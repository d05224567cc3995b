//! The global flags that locate the root directory.

use std::path::PathBuf;

use anyhow::bail;

use crate::root::Root;
use crate::terminal::exit::InconclusiveError;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct RootArgs {
    /// The root directory, which contains plugins_registry [default: /var/lib/nodeplug for the root
    /// user, otherwise $XDG_STATE_HOME/nodeplug]
    #[arg(long, global = true, value_name = "DIR", env = "NODEPLUG_ROOT_DIR")]
    pub(crate) root_dir: Option<PathBuf>,
    /// The directory of kubelet.sock and of device plugins' sockets
    /// [default: device-plugins in the root]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) device_plugin_dir: Option<PathBuf>,
    /// The directory of Flexvolume drivers [default: volumeplugins in the root]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) volume_plugin_dir: Option<PathBuf>,
}

impl RootArgs {
    /// Returns the root that the flags describe, with the default for each flag that is not set.
    pub(crate) fn resolve(self) -> anyhow::Result<Root> {
        let Some(dir) = self.root_dir.or_else(default_root) else {
            bail!(InconclusiveError(
                "there is no home directory; pass --root-dir".into()
            ));
        };

        let mut root = Root::at(&dir)?;
        if let Some(dir) = self.volume_plugin_dir {
            root.volume_plugin_dir = std::path::absolute(dir)?;
        }
        if let Some(dir) = self.device_plugin_dir {
            root.device_plugin_dir = std::path::absolute(dir)?;
        }
        Ok(root)
    }
}

pub(crate) fn default_root() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some("/var/lib/nodeplug".into());
    }
    Some(state_home()?.join("nodeplug"))
}

/// Returns the user's XDG state directory. The XDG spec treats a relative path as unset.
fn state_home() -> Option<PathBuf> {
    if let Some(dir) = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from)
        && dir.is_absolute()
    {
        return Some(dir);
    }
    Some(std::env::home_dir()?.join(".local/state"))
}
