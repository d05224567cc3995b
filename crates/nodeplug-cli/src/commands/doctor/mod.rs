//! `nodeplug doctor`: its flags and its exit status. The checks are in `nodeplug_diagnose::doctor`.

mod fold;
mod render;

use std::path::PathBuf;
use std::process::ExitCode;

use nodeplug_diagnose::ErrorKind;
use nodeplug_diagnose::doctor::{Doctor, Report};
use nodeplug_wire::text::with_causes;

use crate::daemon::descriptors;
use crate::flags::cluster::Access;
use crate::flags::root::RootArgs;
use crate::terminal::exit::CouldNotLook;
use crate::terminal::output::Output;
use crate::terminal::spinner;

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
    let doctor = configure(&args, dirs);
    let result = if args.cluster {
        doctor.examine_cluster().await
    } else {
        // Every socket on the node is called at once.
        descriptors::raise_limit();
        doctor.examine_node().await
    };

    let report = match result {
        Ok(report) => report,
        Err(error) if error.kind() == ErrorKind::System => return Err(error.into()),
        Err(error) => return Err(CouldNotLook(with_causes(&error)).into()),
    };
    args.output.print(&report, render::render)?;
    Ok(exit_status(&report))
}

fn configure(args: &Args, dirs: RootArgs) -> Doctor {
    let mut doctor = Doctor::new()
        .host_root(&args.host_root)
        .run_flex_init(args.run_flex_init)
        .on_progress(spinner::objects_read());

    if let Some(dir) = dirs.root_dir {
        doctor = doctor.root_dir(dir);
    }
    if let Some(dir) = dirs.device_plugin_dir {
        doctor = doctor.device_plugin_dir(dir);
    }
    if let Some(dir) = dirs.volume_plugin_dir {
        doctor = doctor.volume_plugin_dir(dir);
    }
    if let Some(name) = &args.node_name {
        doctor = doctor.node_name(name);
    }
    if let Some(file) = &args.access.kubeconfig {
        doctor = doctor.kubeconfig(file);
    }
    if let Some(name) = &args.access.context {
        doctor = doctor.context(name);
    }
    doctor
}

fn exit_status(report: &Report) -> ExitCode {
    if report.has_errors() {
        ExitCode::FAILURE
    } else if report.missed_sockets() {
        // With sockets unexamined, the question is still open.
        ExitCode::from(2)
    } else {
        ExitCode::SUCCESS
    }
}
