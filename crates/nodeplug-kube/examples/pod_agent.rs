//! A node agent that sets up and releases the volumes and devices of its pods.
//!
//! Usage: `pod_agent NODE_NAME ROOT`. It finds its kubeconfig the same way as kubectl, and keeps
//! its Node Ready. It does not start containers. Instead, it prints the volumes and devices that
//! each container would get.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::future::pending;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::serde_json::json;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use nodeplug_kube::pods::{self, ContainerSettings, Pod, Pods};
use nodeplug_kube::{Node, NodeHandle, Publisher};
use tokio_util::task::AbortOnDropHandle;

const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The control plane considers a Node unreachable after 40 or 50 s without a heartbeat.
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(10);
const FIELD_MANAGER: &str = "pod-agent";

#[derive(Clone)]
struct Agent {
    pods: Pods,
    /// Has a directory for each volume that no plugin handles, at `POD_UID/VOLUME`.
    volumes_dir: PathBuf,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let (Some(node_name), Some(root)) = (args.next(), args.next()) else {
        return Err("usage: pod_agent NODE_NAME ROOT".into());
    };
    let client = nodeplug_kube::connect().await?;
    let publisher = Publisher::new(client.clone(), &node_name)?
        .yield_to_kubelet(true)
        .lease_field_manager(FIELD_MANAGER);
    let node = Node::builder(&root).publisher(publisher).build()?;

    let handle = node.handle();
    let agent = Agent {
        pods: handle.pods().clone(),
        volumes_dir: Path::new(&root).join("agent-volumes"),
    };
    tokio::select! {
        result = node.run(pending()) => Ok(result?),
        result = keep_node_ready(client.clone(), &node_name, &handle) => result,
        () = watch_pods(client, &node_name, &agent) => Ok(()),
    }
}

/// Sends heartbeats that keep the Node Ready.
///
/// If a Node is not Ready, the attach/detach controller force-detaches the disks of its deleted
/// pods after 6 minutes, even if they are still mounted.
async fn keep_node_ready(
    client: kube::Client,
    node_name: &str,
    handle: &NodeHandle,
) -> Result<(), Box<dyn Error>> {
    // Do not write to the Node object until `ready` returns. By then the publisher has checked that
    // no kubelet manages this Node.
    handle.ready().await?;
    loop {
        match tokio::time::timeout(HEARTBEAT_PERIOD, send_heartbeat(&client, node_name)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => eprintln!("cannot send a heartbeat: {error}"),
            Err(_) => eprintln!("cannot send a heartbeat: the request timed out"),
        }
        tokio::time::sleep(HEARTBEAT_PERIOD).await;
    }
}

/// Updates the Node's `Ready` condition, and renews its Lease.
async fn send_heartbeat(client: &kube::Client, node_name: &str) -> Result<(), kube::Error> {
    let now = format!("{:.6}", Timestamp::now());
    let ready = json!({
        "type": "Ready",
        "status": "True",
        "reason": "AgentReady",
        "lastHeartbeatTime": now,
    });
    // The controller attaches disks only to a Node that has this annotation.
    let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
    // A strategic merge patch preserves the Node's other conditions and its `volumesInUse`.
    let patch = Patch::Strategic(json!({
        "metadata": {"annotations": annotations},
        "status": {"conditions": [ready]},
    }));
    let nodes = kube::Api::<core::Node>::all(client.clone());
    nodes
        .patch_status(node_name, &PatchParams::default(), &patch)
        .await?;

    let lease = Patch::Apply(json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": node_name},
        "spec": {"holderIdentity": node_name, "leaseDurationSeconds": 40, "renewTime": now},
    }));
    let leases = kube::Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    leases
        .patch(
            node_name,
            &PatchParams::apply(FIELD_MANAGER).force(),
            &lease,
        )
        .await?;
    Ok(())
}

async fn watch_pods(client: kube::Client, node_name: &str, agent: &Agent) {
    let config = watcher::Config::default().fields(&format!("spec.nodeName={node_name}"));
    let (cache, writer) = reflector::store();
    let events = watcher(kube::Api::<core::Pod>::all(client), config);
    let mut events = events.default_backoff().reflect(writer).boxed();

    // Each pod has one task, keyed by its UID. Dropping a task's handle aborts the task.
    let mut setup_tasks = HashMap::new();
    let mut release_tasks: HashMap<String, AbortOnDropHandle<()>> = HashMap::new();
    while let Some(event) = events.next().await {
        match event {
            // Wait until the watcher has listed all pods. Until then, a pod that is missing from
            // the cache may still be running, and must not be released.
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => continue,
            Ok(_) => {}
            Err(error) => {
                eprintln!("cannot watch pods: {error}");
                continue;
            }
        }

        let mut active_uids = BTreeSet::new();
        for object in cache
            .state()
            .iter()
            .filter(|object| !should_release(object))
        {
            let Ok(pod) = Pod::new(&**object) else {
                continue;
            };
            active_uids.insert(pod.uid().to_owned());
            setup_tasks
                .entry(pod.uid().to_owned())
                .or_insert_with(|| spawn(look_after(agent.clone(), pod)));
        }

        // `pods.uids()` also includes the pods that terminated while this agent was down.
        let mut known_uids = agent.pods.uids();
        known_uids.extend(setup_tasks.keys().cloned());
        setup_tasks.retain(|uid, _| active_uids.contains(uid));
        release_tasks.retain(|_, task| !task.is_finished());
        for uid in known_uids.difference(&active_uids) {
            release_tasks
                .entry(uid.clone())
                .or_insert_with(|| spawn(release_with_retries(agent.clone(), uid.clone())));
        }
    }
}

fn should_release(pod: &core::Pod) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_some() || matches!(phase, Some("Succeeded" | "Failed"))
}

fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

async fn look_after(agent: Agent, pod: Pod) {
    while let Err(error) = set_up(&agent, &pod).await {
        if !error.should_retry() {
            return eprintln!("{pod} cannot run, giving up: {error}");
        }
        eprintln!("{pod}: {error}");
        tokio::time::sleep(RETRY_DELAY).await;
    }
    println!("{pod} is ready");

    // A real agent writes this to each container's `allocatedResourcesStatus`.
    let mut changes = agent.pods.watch_device_health(&pod);
    while let Some(health) = changes.next().await {
        for container in pod
            .container_names()
            .filter(|name| !health.of(name).is_empty())
        {
            println!("{pod}: {container} reports {}", json!(health.of(container)));
        }
    }
}

async fn set_up(agent: &Agent, pod: &Pod) -> Result<(), pods::Error> {
    let pods = &agent.pods;
    let volumes = pods.mount_volumes(pod).await?.complete()?;
    let devices = pods.allocate_devices(pod).await?;
    let claims = pods.prepare_claims(pod).await?;

    for volume in volumes.mounted() {
        println!("{pod}: {} is at {}", volume.name(), volume.path().display());
    }
    // A real agent passes each container's whole environment, and fills each of its own volumes.
    let mut settings = ContainerSettings::new().env("POD_NAME", pod.name());
    for name in volumes.others() {
        println!("{pod}: {name} must be set up by the agent");
        let dir = agent.volumes_dir.join(pod.uid()).join(name);
        if let Err(error) = std::fs::create_dir_all(&dir) {
            eprintln!("cannot create {}: {error}", dir.display());
        }
        settings = settings.agent_volume(name, dir);
    }

    // A real agent repeats these calls each time that it restarts a container.
    for container in pod.container_names() {
        for mount in pods
            .container_mounts(pod, container, &volumes, &settings)
            .await?
        {
            let (source, target) = (mount.host_path().display(), mount.container_path());
            println!("{pod}: {container} mounts {source} at {target}");
        }
        pods.pre_start(pod, container).await?;
        for allocation in devices.of(container) {
            println!("{pod}: {container} has {:?}", allocation.device_ids());
        }
        for device in claims.of(container) {
            println!("{pod}: {container} has {:?}", device.cdi_device_ids());
        }
    }
    Ok(())
}

async fn release_with_retries(Agent { pods, volumes_dir }: Agent, uid: String) {
    // This example starts no containers. A real agent must stop the pod's containers here and wait
    // until they have exited, because they use their volumes and devices throughout the pod's grace
    // period.
    loop {
        let released = pods.release_devices(&uid).await;
        match pods.unmount_volumes(&uid).await.and(released) {
            Ok(()) => break,
            Err(error) => eprintln!("{uid}: {error}"),
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
    let _ = std::fs::remove_dir_all(volumes_dir.join(&uid));
    println!("{uid} is released");
}
