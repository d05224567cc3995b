//! `nodeplug doctor`: its flags and its exit status. The checks are in `nodeplug_ops::doctor`.

mod render;
mod wrap;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser;
use nodeplug_ops::doctor::ErrorKind;
use nodeplug_ops::doctor::{Doctor, Report};
use nodeplug_util::text::with_causes;
use nodeplug_wire::names::{InvalidName, check_node_name};

use crate::daemon::descriptors;
use crate::flags::cluster::Access;
use crate::flags::root::RootArgs;
use crate::terminal::exit::Inconclusive;
use crate::terminal::output::Output;
use crate::terminal::spinner;

const ON_NODE: [&str; 3] = ["host_root", "node_name", "run_flex_init"];

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("remote").conflicts_with("cluster").conflicts_with_all(ON_NODE))]
#[command(group = ArgGroup::new("through_api").args(["pod", "node", "cluster"]))]
#[command(
    after_help = "Without --pod, --node or --cluster, doctor examines the node that it runs on. \
In that case --root-dir defaults to the root directory of the running kubelet."
)]
pub(crate) struct Args {
    /// Find out why this pod is stuck, using the API server
    #[arg(long, value_name = "[NAMESPACE/]NAME", group = "remote", value_parser = PodName::parse)]
    pod: Option<PodName>,
    /// The pod's namespace [default: the namespace of the kubeconfig context]
    #[arg(short, long, value_name = "NAME", requires = "through_api", value_parser = NonEmptyStringValueParser::new())]
    namespace: Option<String>,
    /// Examine the plugins of this node, using the API server
    #[arg(long, value_name = "NAME", group = "remote", value_parser = node_name)]
    node: Option<String>,
    /// With --pod or --node, also run checks on the node, in a privileged pod of this image
    #[arg(long, value_name = "IMAGE", requires = "remote", value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// The namespace of the --image pod [default: kube-system]
    #[arg(long, value_name = "NAME", requires = "image", value_parser = NonEmptyStringValueParser::new())]
    image_namespace: Option<String>,
    /// Examine every node using the API server, and group the nodes by problem
    #[arg(long, conflicts_with_all = ON_NODE)]
    cluster: bool,
    /// Where the node's file system is mounted, such as /host under `kubectl debug node`
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/",
        hide_default_value = true
    )]
    host_root: PathBuf,
    /// This node's name in the cluster [default: the name that the kubelet uses]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Also run each Flexvolume driver's init
    #[arg(long)]
    run_flex_init: bool,
    /// The Node and the CSINode that --image passes to its pod. This is a variable because an older
    /// image ignores an unknown variable, but rejects an unknown flag
    #[arg(long, env = "NODEPLUG_DOCTOR_OBJECTS", hide = true)]
    given_objects: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
}

/// The value of `--pod`.
#[derive(Debug, Clone)]
struct PodName {
    namespace: Option<String>,
    name: String,
}

impl PodName {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (namespace, name) = match text.split_once('/') {
            // This is how `kubectl get -o name` prints a pod.
            Some(("pod" | "pods", name)) => (None, name),
            Some((namespace, name)) => (Some(namespace), name),
            None => (None, text),
        };
        // A pod's name follows the same rule as a node's.
        if namespace
            .into_iter()
            .chain([name])
            .any(|part| check_node_name(part).is_err())
        {
            return Err("expected NAMESPACE/NAME or NAME, in lower case");
        }
        Ok(Self {
            namespace: namespace.map(String::from),
            name: name.to_owned(),
        })
    }
}

fn node_name(text: &str) -> Result<String, InvalidName> {
    let name = text.strip_prefix("node/").unwrap_or(text);
    check_node_name(name)?;
    Ok(name.to_owned())
}

pub(crate) async fn run(args: Args, dirs: RootArgs) -> anyhow::Result<ExitCode> {
    let mut doctor = configure(&args, dirs);
    let result = if let Some(pod) = &args.pod {
        if let Some(namespace) = namespace_of(pod, args.namespace.as_ref())? {
            doctor = doctor.namespace(namespace);
        }
        doctor
            .examine_pod(&pod.name, crate::terminal::interrupts::listen()?)
            .await
    } else if let Some(node) = &args.node {
        doctor
            .examine_remote_node(node, crate::terminal::interrupts::listen()?)
            .await
    } else if args.cluster {
        doctor.examine_cluster().await
    } else {
        // Every socket on the node is called concurrently, which needs many file descriptors.
        descriptors::raise_limit();
        doctor.examine_node().await
    };

    let report = match result {
        Ok(report) => report,
        Err(error) if error.kind() == ErrorKind::System => return Err(error.into()),
        Err(error) => return Err(Inconclusive(with_causes(&error)).into()),
    };
    args.output.print(&report, render::render)?;
    Ok(exit_status(&report))
}

fn namespace_of<'a>(
    pod: &'a PodName,
    flag: Option<&'a String>,
) -> Result<Option<&'a String>, Inconclusive> {
    match (&pod.namespace, flag) {
        (Some(own), Some(flag)) if own != flag => Err(Inconclusive(format!(
            "--pod names the namespace {own}, but -n names {flag}; pass only one of them"
        ))),
        (own, _) => Ok(own.as_ref().or(flag)),
    }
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
    if let Some(image) = &args.image {
        doctor = doctor.image(image);
    }
    if let Some(name) = &args.image_namespace {
        doctor = doctor.image_namespace(name);
    }
    if let Some(json) = &args.given_objects {
        doctor = doctor.given_objects(json.clone());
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
    } else if report.is_inconclusive() {
        ExitCode::from(2)
    } else {
        ExitCode::SUCCESS
    }
}
