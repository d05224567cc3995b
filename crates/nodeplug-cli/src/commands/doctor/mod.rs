mod render;

use std::path::PathBuf;
use std::process::ExitCode;

use nodeplug_diagnose::doctor;

use crate::flags::cluster::Access;
use crate::flags::root::RootArgs;
use crate::terminal::output::Output;

#[derive(Debug, clap::Args)]
#[command(after_help = "Without --root-dir, it finds the kubelet's root by itself.")]
pub(crate) struct Args {
    /// Look at every node through the API server, instead of at this one
    #[arg(long, conflicts_with_all = ["host_root", "node_name", "run_flex_init"])]
    cluster: bool,
    /// Where the node's file system is mounted, such as /host under `kubectl debug node`
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/",
        hide_default_value = true
    )]
    host_root: PathBuf,
    /// This node's name in the cluster [default: the kubelet's]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Also run each Flexvolume driver's init
    #[arg(long)]
    run_flex_init: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
}

pub(crate) async fn run(args: Args, dirs: RootArgs) -> anyhow::Result<ExitCode> {
    let access = doctor::Access {
        kubeconfig: args.access.kubeconfig,
        context: args.access.context,
        progress: Box::new(crate::terminal::spinner::objects_read()),
    };
    let dirs = doctor::RootArgs {
        root_dir: dirs.root_dir,
        device_plugin_dir: dirs.device_plugin_dir,
        volume_plugin_dir: dirs.volume_plugin_dir,
    };
    let report = if args.cluster {
        doctor::examine_cluster(&access)
            .await
            .map_err(super::check::keep_status)?
    } else {
        crate::daemon::descriptors::raise_limit();
        let mut node =
            doctor::Node::locate(args.host_root, dirs).map_err(super::check::keep_status)?;
        node.name = args.node_name.or(node.name);
        doctor::examine_node(node, &access, args.run_flex_init).await
    };
    drop(access);
    args.output.print(&report, render::render)?;
    Ok(report.exit_status().into())
}
