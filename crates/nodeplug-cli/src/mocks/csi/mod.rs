//! A mock CSI driver. A volume is a directory, or an existing device.

mod copy;
mod driver;
mod failure;
mod mounts;
mod store;

use std::path::PathBuf;

use nodeplug_sdk::csi::{NodeInfo, Service};

use crate::root::Root;
use driver::DirectoryDriver;
use mounts::Mounter;
use store::Store;

#[derive(Debug, Clone, clap::Args)]
pub(crate) struct Args {
    /// The driver's name
    #[arg(long, default_value = "csi.example.com")]
    pub(super) name: String,
    /// The node ID that the driver reports
    #[arg(long, value_name = "ID", default_value = "mock-node")]
    node_id: String,
    /// The maximum number of volumes on the node; 0 means no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_volumes: i64,
    /// A topology segment; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = crate::flags::key_value)]
    topology: Vec<(String, String)>,
    /// Serve only this socket, and leave the registration to a registrar
    #[arg(long, value_name = "SOCKET", value_parser = socket_path)]
    pub(super) endpoint: Option<PathBuf>,
    /// Where to store the volumes' directories [default: sample-volumes in the root]
    #[arg(long, value_name = "DIR")]
    volume_dir: Option<PathBuf>,
}

fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    crate::flags::socket_path(text).map(PathBuf::from)
}

impl Args {
    pub(super) fn into_service(self, root: &Root) -> Service<DirectoryDriver> {
        let default_dir = || root.path().join("sample-volumes");
        let store = Store::new(self.volume_dir.unwrap_or_else(default_dir));

        // Assume that a driver that runs as root behind a registrar is in a container. Falling back
        // to a symlink there would hide that the container lacks privileges.
        let is_in_container = self.endpoint.is_some() && rustix::process::geteuid().is_root();
        let mounter = Mounter {
            scratch_dir: store.scratch_dir(),
            allows_symlink_fallback: !is_in_container,
        };

        let mut node = NodeInfo::new(self.node_id).max_volumes(self.max_volumes);
        for (key, value) in self.topology {
            node = node.topology(key, value);
        }

        let driver = DirectoryDriver {
            node,
            store,
            mounter,
            copy_lock: Default::default(),
        };
        Service::new(self.name, env!("CARGO_PKG_VERSION"), driver)
    }
}
