//! The builder that configures a node and connects its components.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug::{BuildError, Host, HostBuilder, csi, device, dra, flex, volume};
use nodeplug_util::disk;
use tokio_util::sync::CancellationToken;

use super::Node;
use super::handle::NodeHandle;
use crate::migration::Controller;
use crate::pods::{Parts, Pods, Settings};
use crate::publish::Publisher;

/// How long the kubelet waits for a pod's volumes, before it reports a timeout and waits again.
const DEFAULT_ATTACH_DEADLINE: Duration = Duration::from_secs(120);
/// The kubelet republishes a volume whenever it syncs the pod, which is about this often.
const DEFAULT_REPUBLISH_PERIOD: Duration = Duration::from_secs(60);
/// With the time that an expansion takes, a resize is then complete within 15 s.
const DEFAULT_RESIZE_PERIOD: Duration = Duration::from_secs(10);
/// The kubelet measures each volume every one to two minutes.
const DEFAULT_STATS_PERIOD: Duration = Duration::from_secs(60);
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
/// An upper limit, so that computing the time of the next attempt cannot overflow.
const LONGEST_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);
/// Twice the kubelet's rate, because nodeplug sends a request for some objects that the kubelet
/// reads from its caches.
const DEFAULT_POD_API_RATE: u32 = 100;
const ALLOCATION_FILE: &str = "device-allocations.json";
/// Subdirectories of the root that must not be world-writable, because anyone who can write
/// to one of them controls what is mounted where.
const STATE_DIRS: [&str; 5] = ["volumes", "pod-records", "target-links", "mounts", "pods"];

type HostAdjustment = Box<dyn FnOnce(HostBuilder) -> HostBuilder + Send>;

impl Node {
    /// Returns a builder for a node in the directory `root`, which no other node or kubelet may
    /// use.
    ///
    /// The directory layout is the same as the kubelet's, so plugins work unchanged if the root is
    /// `/var/lib/kubelet`.
    pub fn builder(root: impl Into<PathBuf>) -> NodeBuilder {
        let root = root.into();
        // This fails only if the path is empty or the working directory is unavailable.
        let root = std::path::absolute(&root).unwrap_or(root);
        NodeBuilder {
            device_plugin_dir: root.join("device-plugins"),
            volume_plugin_dir: root.join("volumeplugins"),
            pod_settings: Settings {
                root,
                attach_deadline: DEFAULT_ATTACH_DEADLINE,
                republish_period: DEFAULT_REPUBLISH_PERIOD,
                resize_period: DEFAULT_RESIZE_PERIOD,
                stats_period: DEFAULT_STATS_PERIOD,
                serves_pod_resources: true,
                agent_resources: BTreeSet::new(),
            },
            pod_api_rate: DEFAULT_POD_API_RATE,
            publisher: None,
            controller: None,
            host_adjustments: Vec::new(),
        }
    }
}

/// Configures a [`Node`]. Create it with [`Node::builder`].
///
/// ```no_run
/// let node = nodeplug_kube::Node::builder("/var/lib/agent")
///     .volume_plugin_dir("/usr/libexec/kubernetes/kubelet-plugins/volume/exec")
///     .host(|host| host.csi_endpoint("/run/csi/disk.sock"))
///     .build()?;
/// # Ok::<(), nodeplug::BuildError>(())
/// ```
#[must_use]
pub struct NodeBuilder {
    device_plugin_dir: PathBuf,
    volume_plugin_dir: PathBuf,
    pod_settings: Settings,
    pod_api_rate: u32,
    publisher: Option<Publisher>,
    controller: Option<Controller>,
    host_adjustments: Vec<HostAdjustment>,
}

impl NodeBuilder {
    /// Connects the node to a cluster. The node publishes its CSI drivers and devices, and reads
    /// the objects that pods refer to, such as PersistentVolumeClaims and Secrets, through the
    /// publisher's client. The node's device manager replaces any that was set with
    /// [`Publisher::devices`].
    pub fn publisher(mut self, publisher: Publisher) -> Self {
        self.publisher = Some(publisher);
        self
    }

    /// Sets the directory in which `kubelet.sock` is served. The default is `device-plugins` in the
    /// root.
    pub fn device_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.device_plugin_dir = dir.into();
        self
    }

    /// Sets the directory of Flexvolume drivers. The default is `volumeplugins` in the root.
    pub fn volume_plugin_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.volume_plugin_dir = dir.into();
        self
    }

    /// Adjusts the host's settings, for example to add your own handler. A handler for a built-in
    /// plugin type replaces the node's handler, so the node no longer sees plugins of that type.
    pub fn host(
        mut self,
        adjust: impl FnOnce(HostBuilder) -> HostBuilder + Send + 'static,
    ) -> Self {
        self.host_adjustments.push(Box::new(adjust));
        self
    }

    /// Sets how long a request for a pod's volumes waits for each volume to be attached. The
    /// default is 2 minutes. With zero it checks once without waiting, which suits an agent that
    /// does its own retries.
    pub fn attach_deadline(mut self, deadline: Duration) -> Self {
        self.pod_settings.attach_deadline = deadline;
        self
    }

    /// Sets how often to republish a volume whose CSIDriver has `requiresRepublish`. The period is
    /// clamped to between 100 ms and one day. Jitter makes each interval up to 20 % shorter than
    /// the period. The default is 60 s.
    pub fn republish_period(mut self, period: Duration) -> Self {
        self.pod_settings.republish_period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self
    }

    /// Sets how often the claim of each mounted volume is read, to find out whether it has been
    /// resized. A longer period means fewer API requests and a slower expansion. The period is clamped
    /// to between 100 ms and one day. The default is 10 s.
    pub fn resize_period(mut self, period: Duration) -> Self {
        self.pod_settings.resize_period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self
    }

    /// Sets how often each mounted volume is measured for [`Pods::metrics`]. The period is clamped to
    /// between 100 ms and one day. The default is 60 s.
    pub fn stats_period(mut self, period: Duration) -> Self {
        self.pod_settings.stats_period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        self
    }

    /// Sets whether to serve the PodResources API on `pod-resources/kubelet.sock` in the root. It is
    /// served by default. Turn it off if your agent serves that socket itself.
    pub fn serve_pod_resources(mut self, enabled: bool) -> Self {
        self.pod_settings.serves_pod_resources = enabled;
        self
    }

    /// Declares extended resources that the agent manages itself, without a device plugin.
    ///
    /// [`Pods::allocate_devices`] lists the declared resources in [`Allocations::others`]. It
    /// returns an error for an undeclared resource that no plugin offers, so that no pod starts
    /// without its devices. By default no resource is declared.
    ///
    /// [`Allocations::others`]: crate::pods::Allocations::others
    pub fn agent_resources(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = names.into_iter().map(Into::into);
        self.pod_settings.agent_resources.extend(names);
        self
    }

    /// Sets how many requests per second all pods together may send to the API server. The minimum
    /// is 1 and the default is 100. A burst may contain twice that number of requests.
    ///
    /// Each volume of a pod takes three or four requests. A lower rate reduces the load on the API
    /// server, but pods wait longer when many start together.
    pub fn pod_api_rate(mut self, requests_per_second: u32) -> Self {
        self.pod_api_rate = requests_per_second;
        self
    }

    /// Tells the node which CSI migration settings the cluster's controller manager has. By default
    /// the node assumes the default feature gates of the API server's release.
    pub fn migration(mut self, controller: Controller) -> Self {
        self.controller = Some(controller);
        self
    }

    /// Builds the node. This does blocking file I/O, because it creates missing directories and
    /// reads the stored state.
    ///
    /// # Errors
    ///
    /// Fails as [`HostBuilder::build`] does. An unusable state file is not an error. It is reported
    /// in [`NodeHandle::warnings`].
    #[expect(clippy::disallowed_methods, reason = "documented as blocking")]
    pub fn build(self) -> Result<Node, BuildError> {
        let root = &self.pod_settings.root;
        disk::remove_stale_temporaries(root, |name| name.starts_with(ALLOCATION_FILE));
        let devices = device::Manager::open(root.join(ALLOCATION_FILE));
        let dra = dra::Drivers::new();
        let publisher = self
            .publisher
            .map(|publisher| publisher.devices(devices.clone()));
        let csi = publisher
            .as_ref()
            .map_or_else(csi::Drivers::new, Publisher::csi_drivers);

        let mut host = Host::builder(root.join("plugins_registry"))
            .state_dir(root)
            .device_plugin_dir(self.device_plugin_dir)
            .handler(device::PLUGIN_TYPE, devices.clone())
            .handler(dra::PLUGIN_TYPE, dra.clone());
        for dir in STATE_DIRS {
            host = host.state_dir(root.join(dir));
        }
        // In a cluster, a CSI driver counts as registered only once it is in the CSINode.
        host = match &publisher {
            Some(publisher) => host.handler(csi::PLUGIN_TYPE, publisher.csi_handler()),
            None => host.handler(csi::PLUGIN_TYPE, csi.clone()),
        };
        for adjust in self.host_adjustments {
            host = adjust(host);
        }
        let host = host.build()?;

        let prober = flex::Prober::with_host(&host, self.volume_plugin_dir);
        let parts = Parts {
            registry: host.registry(),
            volumes: volume::Manager::open(root, csi.clone(), host.registry()),
            csi,
            flex: prober.drivers(),
            devices,
            dra,
            stopped: CancellationToken::new(),
        };
        let mut cluster = publisher
            .as_ref()
            .map(|publisher| publisher.cluster_client(self.pod_api_rate));
        if let Some(cluster) = &mut cluster {
            cluster.set_controller(self.controller);
        }
        let pods = Pods::open(parts.clone(), self.pod_settings, cluster);

        Ok(Node {
            stop_on_drop: parts.stopped.clone().drop_guard(),
            handle: NodeHandle::new(parts, pods, publisher.as_ref().map(Publisher::health)),
            host,
            prober,
            publisher,
        })
    }
}

impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeBuilder")
            .field("root", &self.pod_settings.root)
            .finish_non_exhaustive()
    }
}
