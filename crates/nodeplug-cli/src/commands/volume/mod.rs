//! `nodeplug volume`: creates, mounts and removes CSI volumes through the running host.

mod host;
mod pod;
mod render;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use nodeplug::volume::Status;

use crate::control::routes;
use crate::control::volumes::{Expand, Mount, Mounted, NoArguments, Remove, Unmount};
use crate::flags;
use crate::root::Root;
use crate::terminal::output::{self, Output};
use host::Host;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// How long to wait for the host to start, and for the driver
    #[arg(long, global = true, value_name = "DURATION", default_value = "0s")]
    wait: humantime::Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Have a driver make a volume
    Create(settings::Create),
    /// Give a name to a volume that exists
    Import(settings::Import),
    /// Mount a volume for an owner, and print where. Asking again is safe, and repairs it
    Mount {
        /// The volume
        name: String,
        /// Who gets it: any name
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        owner: String,
        /// Where it is to appear: a new path, or an empty directory [default: under the root]
        #[arg(long, value_name = "PATH", value_parser = flags::absolute_path)]
        target: Option<PathBuf>,
        /// Let the owner only read it
        #[arg(long)]
        read_only: bool,
    },
    /// Take a volume from an owner. It leaves the node with its last one
    Unmount {
        /// The volume
        name: String,
        /// Whose mount to end
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        owner: String,
        /// Unmount even if a container uses it, the target has another mount, or the driver
        /// refuses to detach it
        #[arg(long)]
        force: bool,
    },
    /// Mount a pod's CSI and Flexvolume volumes, through a host that is in its cluster
    MountPod {
        /// The pod
        #[arg(value_name = "NAMESPACE/NAME")]
        pod: crate::flags::NamespacedName,
    },
    /// Unmount a pod's volumes. This needs neither the pod nor the API server
    UnmountPod {
        /// The pod
        #[arg(value_name = "NAMESPACE/NAME")]
        pod: crate::flags::NamespacedName,
        /// Only the pod with this UID [default: each that has had the name]
        #[arg(long)]
        uid: Option<String>,
    },
    /// List the volumes and their mounts
    List,
    /// Show how full a mounted volume is
    Stats {
        /// The volume
        name: String,
    },
    /// Make a volume larger
    Expand {
        /// The volume
        name: String,
        /// Its new size, such as 20Gi
        #[arg(long, value_parser = flags::size)]
        size: u64,
    },
    /// Delete a volume with its data, or forget one that was imported
    Remove {
        /// The volume
        name: String,
        /// Delete it even if the driver reports it on another node, or give up on a failed creation
        #[arg(long)]
        force: bool,
    },
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let host = Host::connect(root, *args.wait).await?;
    let output = args.output;
    match args.command {
        Command::Create(create) => {
            let (name, settings) = create.into_request();
            let volume: Status = host.ask(routes::ADD_VOLUME, &name, settings).await?;
            output.print(&volume, render::added)?;
        }
        Command::Import(import) => {
            let (name, settings) = import.into_request();
            let volume: Status = host.ask(routes::ADD_VOLUME, &name, settings).await?;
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
            let mounted: Mounted = host.ask(routes::MOUNT, &name, mount).await?;
            if let Some(warning) = mounted.mount.warning() {
                output::warn(warning);
            }
            output.print(&mounted, render::mounted)?;
        }
        Command::Unmount { name, owner, force } => {
            let answer = host
                .ask(routes::UNMOUNT, &name, Unmount { owner, force })
                .await?;
            output.print(&answer, render::unmounted)?;
        }
        Command::MountPod { pod } => return pod::mount(host, pod, output).await,
        Command::UnmountPod { pod, uid } => pod::unmount(host, pod, uid, output).await?,
        Command::List => output.print(&host.list().await?, render::list)?,
        Command::Stats { name } => {
            let answer = host.ask(routes::STATS, &name, NoArguments {}).await?;
            output.print(&answer, render::stats)?;
        }
        Command::Expand { name, size } => {
            let volume = host.ask(routes::EXPAND, &name, Expand { size }).await?;
            output.print(&volume, render::expanded)?;
        }
        Command::Remove { name, force } => {
            let answer = host
                .ask(routes::REMOVE_VOLUME, &name, Remove { force })
                .await?;
            output.print(&answer, render::removed)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
