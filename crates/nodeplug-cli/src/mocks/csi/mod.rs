//! A mock CSI driver. A volume is a directory, or a device that is there already.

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
    /// What the driver calls this node
    #[arg(long, value_name = "ID", default_value = "mock-node")]
    node_id: String,
    /// How many volumes the node can hold; 0 sets no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_volumes: i64,
    /// A topology segment; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = crate::flags::key_value)]
    topology: Vec<(String, String)>,
    /// Serve only this socket, and leave the registration to a registrar
    #[arg(long, value_name = "SOCKET", value_parser = socket_path)]
    pub(super) endpoint: Option<PathBuf>,
    /// Where the volumes' directories go [default: sample-volumes in the root]
    #[arg(long, value_name = "DIR")]
    volume_dir: Option<PathBuf>,
}

fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    crate::flags::socket_path(text).map(PathBuf::from)
}

impl Args {
    pub(super) fn service(self, root: &Root) -> Service<DirectoryDriver> {
        let default_dir = || root.path().join("sample-volumes");
        let store = Store::in_dir(self.volume_dir.unwrap_or_else(default_dir));

        // Root behind a registrar is in a container, where a symlink would hide a lack of privilege.
        let is_in_pod = self.endpoint.is_some() && rustix::process::geteuid().is_root();
        let mounter = Mounter {
            scratch_dir: store.scratch_dir(),
            may_link: !is_in_pod,
        };

        let mut node = NodeInfo::new(self.node_id).max_volumes(self.max_volumes);
        for (key, value) in self.topology {
            node = node.topology(key, value);
        }

        let driver = DirectoryDriver {
            node,
            store,
            mounter,
        };
        Service::new(self.name, env!("CARGO_PKG_VERSION"), driver)
    }
}
