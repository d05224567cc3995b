//! The facts that are visible only on the node itself.
//!
//! The debug pod that `doctor --image` starts prints these facts as JSON, and `doctor --save` stores
//! them, so a new field needs a default. All paths are as the
//! kubelet sees them, unless a field says otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use nodeplug_wire::handshake::{CallFailure, CallFailureKind};
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::PluginInfo;
use serde::{Deserialize, Serialize, Serializer};

use super::UnreadFact;
use super::engines::{EngineFacts, HostedVolumes};

/// The version of this program. A debug pod of another version may not collect the same facts.
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The registry: the subdirectory of the kubelet's root that it watches for registration sockets.
pub(crate) const REGISTRY_DIR: &str = "plugins_registry";
/// The kubelet's device plugin directory. It does not depend on `--root-dir`.
pub(crate) const KUBELET_DEVICE_PLUGINS: &str = "/var/lib/kubelet/device-plugins";
/// The root of a kubelet that has no `--root-dir`.
pub(crate) const DEFAULT_ROOT: &str = "/var/lib/kubelet";

/// The reason that is reported when a fact depends on a process that we may not inspect.
pub(crate) const INACCESSIBLE_PROCESSES_REASON: &str = "some of the node's processes cannot be \
    inspected; run as root, and in a pod use hostPID and privileged mode, as kubectl debug \
    --profile=sysadmin does";

/// A node's kubelet, sockets, Flexvolume drivers and inotify usage.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostFacts {
    /// The version of the program that collected the facts.
    pub(crate) version: String,
    pub(crate) dirs: Directories,
    pub(crate) state: HostState,
    /// `None` if no kubelet was found. The plugin host may still be `nodeplug run`, or a program
    /// that embeds the nodeplug library.
    pub(crate) kubelet: Option<KubeletFacts>,
    /// The healthy devices of each resource, according to the kubelet's checkpoint file.
    pub(crate) devices: BTreeMap<String, BTreeSet<String>>,
    /// The plugins that `nodeplug run` reports, if it is the host.
    pub(crate) hosted: Option<Vec<HostedPlugin>>,
    /// The volumes that `nodeplug run` reports, if it is the host.
    pub(crate) volumes: Option<HostedVolumes>,
    /// Empty unless `nodeplug run` serves container engines.
    pub(crate) engines: Vec<EngineFacts>,
    /// The sockets in the directories that the kubelet uses.
    pub(crate) sockets: Vec<SocketFacts>,
    /// Whether a mount may hide further sockets in the directories that the kubelet uses.
    pub(crate) may_hide_sockets: bool,
    pub(crate) unwatched: Vec<UnwatchedSocket>,
    pub(crate) flex_drivers: Vec<FlexDriver>,
    /// The Flexvolume drivers that are installed only in a directory that the kubelet does not use.
    pub(crate) unwatched_flex_drivers: Vec<UnwatchedFlexDriver>,
    /// The volumes of pods whose mounts have a problem.
    pub(crate) broken_mounts: Vec<BrokenMount>,
    pub(crate) inotify: Vec<InotifyUsage>,
    pub(crate) hung: Vec<HungPath>,
    pub(crate) mounts_in_registry: Vec<String>,
    /// What could not be examined. An entry has `is_required` set if it may hide a plugin or an
    /// error.
    pub(crate) unread: Vec<UnreadFact>,
}

impl HostFacts {
    pub(crate) fn is_nodeplug_root(&self) -> bool {
        self.hosted.is_some()
            || matches!(
                self.state,
                HostState::NodeplugStopped | HostState::NodeplugHangs
            )
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Directories {
    #[serde(serialize_with = "lossy")]
    pub(crate) root: PathBuf,
    /// The path of `root` on the node, which is the path that a hostPath volume must use.
    #[serde(serialize_with = "lossy")]
    pub(crate) root_on_host: PathBuf,
    #[serde(serialize_with = "lossy")]
    pub(crate) device_plugins: PathBuf,
    #[serde(serialize_with = "lossy")]
    pub(crate) device_plugins_on_host: PathBuf,
    #[serde(serialize_with = "lossy")]
    pub(crate) volume_plugins: PathBuf,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct KubeletFacts {
    /// `None` if we lack permission to see the kubelet's inotify watches.
    pub(crate) watches_registry: Option<bool>,
    /// The state of `kubelet.sock` in the device plugin directory.
    pub(crate) device_socket: SocketState,
    /// `None` if the kubelet has erased its command-line arguments, or if we cannot see them.
    pub(crate) config: Option<KubeletConfig>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct KubeletConfig {
    /// The feature gates that are set explicitly.
    pub(crate) feature_gates: BTreeMap<String, bool>,
    /// The configuration files and directories that could not be read, each with its error.
    pub(crate) unread: Vec<(String, String)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HostState {
    Running,
    /// The kubelet's socket exists, but the kubelet does not respond on it.
    Hangs,
    /// A kubelet has run in this root, but none is running now.
    KubeletStopped,
    /// `nodeplug run` has run in this root, but is not running now.
    NodeplugStopped,
    /// `nodeplug run` accepts connections in this root, but does not respond.
    NodeplugHangs,
    /// The root has no sign of a plugin host, or we lack permission to check.
    #[default]
    Unknown,
}

/// How a plugin host's socket responds to a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SocketState {
    Responsive,
    Unresponsive,
    /// The socket is missing, or no process listens on it.
    Absent,
    #[default]
    Unknown,
}

/// A row of `nodeplug status`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostedPlugin {
    pub(crate) name: Option<String>,
    pub(crate) path: PathBuf,
    pub(crate) state: String,
    pub(crate) error: Option<String>,
    #[serde(rename = "type", default)]
    pub(crate) plugin_type: Option<String>,
    /// The result of calling a driver that the host knows through `--csi-endpoint`.
    #[serde(default)]
    pub(crate) endpoint_probe: Option<Result<(), FailedCall>>,
}

/// A socket in the registry or in the device plugin directory, and how it responded.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SocketFacts {
    #[serde(serialize_with = "lossy")]
    pub(crate) path: PathBuf,
    pub(crate) probe: Probe,
    /// Whether the kubelet is connected to the plugin's endpoint. `None` if we cannot see that.
    pub(crate) is_connected: Option<bool>,
}

/// The result of making the calls that the kubelet would make.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Probe {
    /// The socket is in the registry. The error is that of `GetInfo`.
    Registration(Result<Box<Handshake>, FailedCall>),
    /// The socket is in the device plugin directory, and was called as a device plugin.
    DevicePlugin(Result<(), FailedCall>),
}

/// The kubelet's handshake with a plugin, except for the final `NotifyRegistrationStatus`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Handshake {
    #[serde(with = "PluginInfoFields")]
    pub(crate) info: PluginInfo,
    /// The error from a second `GetInfo` call, which was sent with the same `:authority` header
    /// that the kubelet would send.
    pub(crate) failure_as_kubelet: Option<FailedCall>,
    pub(crate) endpoint: EndpointProbe,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) enum EndpointProbe {
    /// The plugin's type is unknown, or its endpoint is not an absolute path.
    #[default]
    NotCalled,
    Hung(HungPath),
    Called {
        /// The result of the kubelet's first call. Only a CSI driver returns a [`NodeInfo`].
        response: Result<Option<NodeInfo>, FailedCall>,
        /// The name that the CSI driver at the endpoint reports for itself.
        driver_name: Option<String>,
    },
}

/// A CSI driver's response to `NodeGetInfo`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct NodeInfo {
    pub(crate) node_id: String,
    pub(crate) max_volumes_per_node: i64,
    pub(crate) topology: BTreeMap<String, String>,
}

impl From<NodeGetInfoResponse> for NodeInfo {
    fn from(response: NodeGetInfoResponse) -> Self {
        Self {
            node_id: response.node_id,
            max_volumes_per_node: response.max_volumes_per_node,
            topology: response.accessible_topology.unwrap_or_default().segments,
        }
    }
}

impl From<NodeInfo> for NodeGetInfoResponse {
    fn from(info: NodeInfo) -> Self {
        let mut response = Self {
            node_id: info.node_id,
            max_volumes_per_node: info.max_volumes_per_node,
            accessible_topology: None,
        };
        response
            .accessible_topology
            .get_or_insert_default()
            .segments = info.topology;
        response
    }
}

/// A failed call to a plugin.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FailedCall {
    #[serde(with = "CallFailureKindVariants")]
    pub(crate) kind: CallFailureKind,
    pub(crate) message: String,
}

impl From<CallFailure> for FailedCall {
    fn from(CallFailure { kind, message }: CallFailure) -> Self {
        Self { kind, message }
    }
}

/// A socket that serves a plugin API in a directory that no plugin host uses.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UnwatchedSocket {
    /// The path on the node, or in the container if `is_in_container` is set.
    #[serde(serialize_with = "lossy")]
    pub(crate) path: PathBuf,
    /// Whether the directory exists only inside one container.
    pub(crate) is_in_container: bool,
    pub(crate) api: PluginApi,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum PluginApi {
    Registration(#[serde(with = "PluginInfoFields")] PluginInfo),
    /// The socket serves only the device plugin API.
    DevicePlugin,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FlexDriver {
    /// The name in the form `vendor/driver`.
    pub(crate) name: String,
    pub(crate) state: FlexState,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FlexState {
    /// The executable looks valid, but `init` was not run.
    NotRun,
    Initialized {
        /// Whether the kubelet watches the driver's directory. `None` if we cannot see that.
        is_watched: Option<bool>,
    },
    /// Contains the error message.
    Broken(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UnwatchedFlexDriver {
    pub(crate) name: String,
    /// The directory that contains the driver's own directory.
    #[serde(serialize_with = "lossy")]
    pub(crate) dir: PathBuf,
}

/// A pod's volume that is mounted, but cannot be used.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BrokenMount {
    pub(crate) pod_uid: String,
    /// The pod's namespace and name, if the node shows them.
    pub(crate) pod: Option<(String, String)>,
    /// The name of the PersistentVolume, or of the inline volume.
    pub(crate) volume: String,
    pub(crate) problem: MountProblem,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum MountProblem {
    /// Contains the error.
    Dead(String),
    Hangs,
    /// The kernel has made the file system read-only after it was mounted for writing.
    RemountedReadOnly,
    Full,
}

/// How much of one inotify limit the kubelet's user is using.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct InotifyUsage {
    pub(crate) resource: InotifyResource,
    pub(crate) used: usize,
    pub(crate) limit: Option<usize>,
}

/// What an inotify limit counts. This is an enum and not a string, because its name becomes part of
/// a suggested shell command.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum InotifyResource {
    Watches,
    Instances,
}

impl InotifyResource {
    /// Returns the name that the kernel's settings use.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Watches => "watches",
            Self::Instances => "instances",
        }
    }
}

/// A path that leads into a hung mount.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct HungPath {
    #[serde(serialize_with = "lossy")]
    pub(crate) path: PathBuf,
    pub(crate) error: String,
}

impl HungPath {
    pub(crate) fn new(path: &Path, error: impl Display) -> Self {
        Self {
            path: path.to_owned(),
            error: error.to_string(),
        }
    }
}

/// Serializes a path even if it is not UTF-8. Otherwise one such file name would make the
/// serialization of all facts fail.
fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PluginInfo")]
struct PluginInfoFields {
    r#type: String,
    name: String,
    endpoint: String,
    supported_versions: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "CallFailureKind")]
enum CallFailureKindVariants {
    Absent,
    Inaccessible,
    TimedOut,
    Unimplemented,
    NotGrpc,
    BadAnswer,
}
