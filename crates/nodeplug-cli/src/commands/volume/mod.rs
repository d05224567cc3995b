//! `nodeplug volume`: creates, mounts and removes CSI volumes through the running host.

mod import_file;
mod pod;
pub(super) mod render;
pub(super) mod settings;
mod unmount_all;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use nodeplug::volume::ReclaimPolicy;

use super::host_client::HostClient;
use crate::control::routes;
use crate::control::volumes::{
    Added, Expand, Mount, Mounted, NoArguments, Remove, Unmount, Update,
};
use crate::flags;
use crate::root::Root;
use crate::terminal::output::{self, Output};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// How long to wait for the host to start and for the driver to become available
    #[arg(long, global = true, value_name = "DURATION", default_value = "0s")]
    wait: humantime::Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Create a volume through a CSI driver
    Create(settings::Create),
    /// Import a volume that already exists in a CSI driver, and give it a name
    Import(settings::Import),
    /// Mount a volume for an owner and print the path. Run it again to repair a lost mount
    Mount {
        /// The volume's name
        name: String,
        /// Who the mount is for. This can be any string, such as the name of a job
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        owner: String,
        /// Where to mount the volume: a new path or an empty directory [default: a path in the root
        /// directory]
        #[arg(long, value_name = "PATH", value_parser = flags::absolute_path)]
        target: Option<PathBuf>,
        /// Mount the volume read-only
        #[arg(long)]
        read_only: bool,
    },
    /// Unmount a volume for an owner. The last unmount also unstages and detaches it
    Unmount {
        /// The volume's name
        #[arg(required_unless_present = "all")]
        name: Option<String>,
        /// The owner whose mount to remove
        #[arg(long, value_name = "NAME", required_unless_present = "all", value_parser = NonEmptyStringValueParser::new())]
        owner: Option<String>,
        /// Unmount for every owner. Without a name, unmount every volume, and check that nothing is
        /// left mounted in the host's root directory
        #[arg(long, conflicts_with = "owner")]
        all: bool,
        /// Unmount even if a container uses the volume, something else is mounted at the target, or
        /// the driver refuses to detach the volume
        #[arg(long)]
        force: bool,
    },
    /// Mount a pod's CSI and Flexvolume volumes. The host must be connected to the pod's cluster
    MountPod {
        /// The pod
        #[arg(value_name = "NAMESPACE/NAME")]
        pod: crate::flags::NamespacedName,
    },
    /// Unmount a pod's volumes. This works without the Pod object and the API server
    UnmountPod {
        /// The pod
        #[arg(value_name = "NAMESPACE/NAME")]
        pod: crate::flags::NamespacedName,
        /// Unmount only the pod with this UID [default: every pod that has had this name]
        #[arg(long)]
        uid: Option<String>,
    },
    /// List the volumes and their mounts
    List {
        /// List only the volumes of this CSI driver
        #[arg(long, value_name = "NAME")]
        driver: Option<String>,
        /// Also ask the drivers for the volumes that this host does not know
        #[arg(long)]
        all: bool,
    },
    /// Show everything that is known about a volume, except its secrets
    Inspect {
        /// The volume's name
        name: String,
    },
    /// Show the space and inode usage of a mounted volume
    Stats {
        /// The volume's name
        name: String,
    },
    /// Increase a volume's size
    Expand {
        /// The volume's name
        name: String,
        /// The new size, such as 20Gi
        #[arg(long, value_parser = flags::size)]
        size: u64,
    },
    /// Change whether the removal of a volume deletes its data
    Update {
        /// The volume's name
        name: String,
        /// Delete or Retain
        #[arg(long, value_name = "POLICY")]
        reclaim_policy: ReclaimPolicy,
    },
    /// Drop the host's record of a volume, and keep its data
    Forget {
        /// The volume's name
        name: String,
    },
    /// Delete a volume and its data. The data is kept if the volume was imported, or if its reclaim
    /// policy is Retain
    Remove {
        /// The volume's name
        name: String,
        /// Skip the checks that nothing uses the volume, here or on another node, and discard a volume
        /// whose creation failed. This does not override the reclaim policy
        #[arg(long)]
        force: bool,
        /// Delete the data even if the reclaim policy is Retain
        #[arg(long)]
        delete_data: bool,
    },
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let host = HostClient::connect(root.clone(), *args.wait).await?;
    let output = args.output;
    match args.command {
        Command::Create(create) => {
            let (name, settings) = create.into_request();
            let (policy, is_copy) = (settings.reclaim_policy, settings.source.is_some());
            let volume: Added = host
                .post_volume_request(routes::ADD_VOLUME, &name, settings)
                .await?;
            if is_copy && volume.existed {
                output::warn(
                    "the volume already exists, so nothing was copied; to copy again, choose another name",
                );
            }
            if policy.is_some_and(|policy| policy != volume.status.reclaim_policy()) {
                output::warn(
                    "the reclaim policy stays Retain; to change it, run `nodeplug volume update`",
                );
            }
            output.print(&volume, render::added)?;
        }
        Command::Import(import) => {
            let (name, settings) = import.into_request()?;
            let volume: Added = host
                .post_volume_request(routes::ADD_VOLUME, &name, settings)
                .await?;
            output.print(&volume, render::added)?;
        }
        Command::Mount {
            name,
            owner,
            target,
            read_only,
        } => {
            let mount = Mount {
                owner,
                target,
                read_only,
            };
            let mounted: Mounted = host
                .post_volume_request(routes::MOUNT, &name, mount)
                .await?;
            if let Some(warning) = mounted.mount.warning() {
                output::warn(warning);
            }
            output.print(&mounted, render::mounted)?;
        }
        Command::Unmount {
            name: Some(name),
            owner: Some(owner),
            force,
            ..
        } => {
            let response = host
                .post_volume_request(routes::UNMOUNT, &name, Unmount { owner, force })
                .await?;
            output.print(&response, render::unmounted)?;
        }
        Command::Unmount { name, force, .. } => {
            let volumes = host.list_volumes(None, false).await?;
            let request = unmount_all::Request {
                name,
                force,
                wait: *args.wait,
            };
            return unmount_all::run(&root, volumes, request, output).await;
        }
        Command::MountPod { pod } => return pod::mount(host, pod, output).await,
        Command::UnmountPod { pod, uid } => pod::unmount(host, pod, uid, output).await?,
        Command::List { driver, all } => {
            output.print(&host.list_volumes(driver, all).await?, render::list)?;
        }
        Command::Inspect { name } => {
            let volume = host
                .post_volume_request(routes::INSPECT, &name, NoArguments {})
                .await?;
            output.print(&volume, render::inspected)?;
        }
        Command::Update {
            name,
            reclaim_policy,
        } => {
            let volume = host
                .post_volume_request(routes::UPDATE_VOLUME, &name, Update { reclaim_policy })
                .await?;
            output.print(&volume, render::updated)?;
        }
        Command::Forget { name } => {
            let forget = Remove {
                keep_data: true,
                ..Remove::default()
            };
            let response = host
                .post_volume_request(routes::REMOVE_VOLUME, &name, forget)
                .await?;
            output.print(&response, render::forgotten)?;
        }
        Command::Stats { name } => {
            let response = host
                .post_volume_request(routes::STATS, &name, NoArguments {})
                .await?;
            output.print(&response, render::stats)?;
        }
        Command::Expand { name, size } => {
            let volume = host
                .post_volume_request(routes::EXPAND, &name, Expand { size })
                .await?;
            output.print(&volume, render::expanded)?;
        }
        Command::Remove {
            name,
            force,
            delete_data,
        } => {
            let remove = Remove {
                force,
                delete_data,
                keep_data: false,
            };
            let response = host
                .post_volume_request(routes::REMOVE_VOLUME, &name, remove)
                .await?;
            output.print(&response, render::removed)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
