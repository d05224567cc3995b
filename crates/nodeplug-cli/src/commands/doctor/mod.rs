//! `nodeplug doctor`: its flags and its exit status. The rules are in `nodeplug_ops::doctor`.

mod render;
mod saved;
mod target;
mod wrap;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser;
use nodeplug_ops::doctor::{self, DebugPod, ObjectName, Overrides, Report, Target};
use nodeplug_util::text::with_causes;
use nodeplug_wire::names::{InvalidName, check_node_name};

use crate::daemon::descriptors;
use crate::flags::cluster::ClusterArgs;
use crate::flags::root::{RootArgs, default_root};
use crate::terminal::exit::InconclusiveError;
use crate::terminal::output::{Output, print_data};
use crate::terminal::{interrupts, spinner};
use saved::SaveFile;

const LOCAL_NODE_FLAGS: [&str; 4] = ["host_root", "node_name", "run_flex_init", "host_facts"];

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("one_object").args(["target", "pod", "node"]))]
#[command(group = ArgGroup::new("through_api").args(["target", "pod", "node", "all_namespaces", "cluster"]).conflicts_with_all(LOCAL_NODE_FLAGS))]
#[command(
    after_help = "With no object, namespace or cluster to examine, doctor examines the node that it runs on. \
In that case --root-dir defaults to the root directory of the running kubelet."
)]
pub(crate) struct Args {
    /// The pod to examine, or another object, such as pvc/data. The types are pod, pvc, pv, node,
    /// deploy, rs, sts, ds and job
    #[arg(value_name = "[TYPE/]NAME", num_args = 1..=2)]
    target: Vec<String>,
    /// The object's namespace [default: the namespace of the kubeconfig context]. With no object,
    /// list every stuck pod and claim of this namespace
    #[arg(short, long, value_name = "NAME", conflicts_with_all = LOCAL_NODE_FLAGS, conflicts_with = "all_namespaces", value_parser = parse_namespace)]
    namespace: Option<String>,
    /// List every stuck pod, claim and volume, grouped by cause
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Like -A, and also examine the plugins of every node
    #[arg(long)]
    cluster: bool,
    /// Examine this pod
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = PodName::parse)]
    pod: Option<PodName>,
    /// Examine the plugins and the stuck pods of this node
    #[arg(long, value_name = "NAME", value_parser = parse_node_name)]
    node: Option<String>,
    /// For a pod or a node, also run checks on the node, in a privileged pod that runs this image
    #[arg(long, value_name = "IMAGE", requires = "one_object", conflicts_with_all = ["all_namespaces", "cluster"], value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// The namespace of the --image pod [default: kube-system]
    #[arg(long, value_name = "NAME", requires = "image", value_parser = NonEmptyStringValueParser::new())]
    image_namespace: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// A group to impersonate. May be repeated
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
    /// Also write the facts that were read to this file, without Secrets or environment values
    #[arg(long, value_name = "FILE", conflicts_with = "host_facts")]
    save: Option<PathBuf>,
    /// Examine the facts in a file from --save, instead of a cluster
    #[arg(long, value_name = "FILE", conflicts_with_all = ["through_api", "namespace", "save", "user"], conflicts_with_all = LOCAL_NODE_FLAGS)]
    from: Option<PathBuf>,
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
    /// Also run each Flexvolume driver's init call
    #[arg(long)]
    run_flex_init: bool,
    /// Print the facts found on this node as JSON instead of a report. The --image pod uses this
    /// flag
    #[arg(long)]
    host_facts: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: ClusterArgs,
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

fn parse_namespace(text: &str) -> Result<String, &'static str> {
    check_node_name(text).map_err(|_| "expected the name of a namespace, in lower case")?;
    Ok(text.to_owned())
}

fn parse_node_name(text: &str) -> Result<String, InvalidName> {
    let name = text.strip_prefix("node/").unwrap_or(text);
    check_node_name(name)?;
    Ok(name.to_owned())
}

pub(crate) async fn run(args: Args, dirs: RootArgs) -> anyhow::Result<ExitCode> {
    if let Some(file) = &args.from {
        let report = saved::examine(file).await?;
        args.output.print(&report, render::render)?;
        return Ok(exit_status(&report));
    }
    let save = args.save.as_deref().map(SaveFile::prepare).transpose()?;
    let access = doctor::Access {
        recording: save.as_ref().map(SaveFile::recording),
        kubeconfig: args.access.kubeconfig.clone(),
        context: args.access.context.clone(),
        user: args.user.clone(),
        groups: args.groups.clone(),
        progress: Box::new(spinner::start_object_counter()),
    };
    let result = if let Some(target) = remote_target(&args)? {
        let debug_pod = args.image.clone().map(|image| DebugPod {
            image,
            namespace: args.image_namespace.clone(),
        });
        doctor::examine(target, &access, debug_pod, interrupts::listen()?).await
    } else {
        // Every socket on the node is called concurrently, which needs many file descriptors.
        descriptors::raise_limit();
        let overrides = overrides(&args, dirs);
        if args.host_facts {
            return print_host_facts(overrides, args.run_flex_init).await;
        }
        doctor::examine_this_node(overrides, &access, args.run_flex_init).await
    };
    // `access` owns the spinner. Dropping it clears the spinner before the report is printed.
    drop(access);

    let report = result.map_err(to_exit_error)?;
    args.output.print(&report, render::render)?;
    save.map(SaveFile::write).transpose()?;
    Ok(exit_status(&report))
}

/// Returns what to examine through the API server, if the arguments name anything.
fn remote_target(args: &Args) -> Result<Option<Target>, InconclusiveError> {
    let namespace = args.namespace.as_ref();
    let target = if let Some(pod) = &args.pod {
        let namespace = resolve_namespace(pod, namespace)?.cloned();
        Target::Pod(ObjectName {
            namespace,
            name: pod.name.clone(),
        })
    } else if !args.target.is_empty() {
        target::parse(&args.target, namespace.map(String::as_str)).map_err(InconclusiveError)?
    } else if let Some(node) = &args.node {
        Target::Node(node.clone())
    } else if args.cluster {
        Target::Cluster
    } else if args.all_namespaces {
        Target::AllNamespaces
    } else {
        return Ok(namespace.cloned().map(Target::Namespace));
    };
    if args.image.is_some() && !matches!(target, Target::Pod(_) | Target::Node(_)) {
        return Err(InconclusiveError(
            "--image examines one node, so name a pod or a node".into(),
        ));
    }
    Ok(Some(target))
}

async fn print_host_facts(overrides: Overrides, run_flex_init: bool) -> anyhow::Result<ExitCode> {
    let facts = doctor::collect_host_facts(overrides, run_flex_init).await;
    let json = serde_json::to_string(&facts.map_err(to_exit_error)?)?;
    print_data(&(escape_to_ascii(&json) + "\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// Escapes everything in `json` that is not printable ASCII. The result parses to the same value.
/// This is needed because the facts contain text from plugins, and serde_json leaves some terminal
/// control characters unescaped.
fn escape_to_ascii(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ b' '..=b'~') => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    ascii
}

fn to_exit_error(error: doctor::Error) -> anyhow::Error {
    if error.is_system() {
        error.into()
    } else {
        InconclusiveError(with_causes(&error)).into()
    }
}

fn resolve_namespace<'a>(
    pod: &'a PodName,
    namespace_flag: Option<&'a String>,
) -> Result<Option<&'a String>, InconclusiveError> {
    match (&pod.namespace, namespace_flag) {
        (Some(own), Some(flag)) if own != flag => Err(InconclusiveError(format!(
            "--pod names the namespace {own}, but -n names {flag}; pass only one of them"
        ))),
        (own, _) => Ok(own.as_ref().or(namespace_flag)),
    }
}

fn overrides(args: &Args, dirs: RootArgs) -> Overrides {
    Overrides {
        host_root: Some(args.host_root.clone()),
        root: dirs.root_dir,
        nodeplug_root: default_root(),
        device_plugins: dirs.device_plugin_dir,
        volume_plugins: dirs.volume_plugin_dir,
        name: args.node_name.clone(),
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_in_json_are_escaped_and_parse_back_unchanged() {
        let text = "a\u{7f}\u{9b}\u{202e}\u{1f600}";

        let json = escape_to_ascii(&serde_json::to_string(text).unwrap());

        assert_eq!(json, r#""a\u007f\u009b\u202e\ud83d\ude00""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
