//! The global flags that say where the root is.

use std::path::PathBuf;

use anyhow::bail;

use crate::root::Root;
use crate::terminal::exit::CouldNotLook;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct RootArgs {
    /// The directory that holds plugins_registry
    /// [default: /var/lib/nodeplug for root, else $XDG_STATE_HOME/nodeplug]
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
    /// The root that the flags describe, with a default for each that is not given.
    pub(crate) fn resolve(self) -> anyhow::Result<Root> {
        let Some(dir) = self.root_dir.or_else(default_root) else {
            bail!(CouldNotLook(
                "there is no home directory; pass --root-dir".into()
            ));
        };

        let mut root = Root::at(&dir)?;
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
    Some(state_home()?.join("nodeplug"))
}

/// The user's directory for state, by XDG's rules, under which a relative path counts as unset.
fn state_home() -> Option<PathBuf> {
    if let Some(dir) = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from)
        && dir.is_absolute()
    {
        return Some(dir);
    }
    Some(std::env::home_dir()?.join(".local/state"))
}
