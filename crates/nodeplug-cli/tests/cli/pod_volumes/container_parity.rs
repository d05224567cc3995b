//! Gives the same pod first to the example agent and then to a real kubelet, and compares its subPaths,
//! the health of its devices, the PodResources API, and a restart of its container.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nodeplug_testkit::isolation::{in_lab_with, repository_root};
use nodeplug_testkit::{Process, eventually, eventually_within};
use nodeplug_wire::proto::device::{NumaNode, TopologyInfo};
use nodeplug_wire::proto::dra::health::{DeviceHealth, DeviceIdentifier, HealthStatus};

use super::objects::{
    self, claim_volume, create_claim, create_csidriver, create_pod, wait_until_bound,
};
use super::*;
use crate::examples::{EXAMPLES_BUILT, build_example};
use crate::fixture::CommandOutput;

const GATES: &str = "--feature-gates=ResourceHealthStatus=true,DRAExtendedResource=true";
const GPU: &str = "example.com/gpu";
/// An extended resource that DRA provides.
const NIC: &str = "example.com/nic";

struct Plugins {
    _csi: FakePlugin,
    gpus: FakePlugin,
    dra: FakePlugin,
}

impl Plugins {
    /// Of the two GPUs, the first is on two NUMA nodes.
    fn serve(root: &Root) -> Self {
        let nodes = vec![NumaNode { id: 0 }, NumaNode { id: 1 }];
        let gpus = Script::device(GPU)
            .devices(2)
            .with(|it| it.devices[0].topology = Some(TopologyInfo { nodes }));
        let device = Some(DeviceIdentifier {
            pool_name: "pool".into(),
            device_name: "named-first".into(),
        });
        let report = DeviceHealth {
            device,
            health: HealthStatus::Unhealthy.into(),
            ..Default::default()
        };
        let dra = Script::dra("dra").with(|it| {
            (it.claim_request_names, it.dra_health) = (vec!["first"], Some(vec![report]))
        });
        Self {
            _csi: serve_driver(root, "csi", &[]),
            gpus: root.serve("gpu.sock", gpus),
            dra: root.serve("dra.sock", dra),
        }
    }

    /// Repeats the DRA driver's report, which expires after 30 s.
    fn report_again(&self) {
        self.dra
            .edit(|script| script.dra_health.as_mut().unwrap()[0].last_updated_time += 1);
    }

    fn calls(&self) -> Observations {
        let counts = [
            (&self.gpus, "Allocate"),
            (&self.gpus, "PreStartContainer"),
            (&self.dra, "NodePrepareResources"),
        ];
        counts
            .map(|(plugin, method)| format!("{method}: {}", plugin.call_count(method)))
            .into()
    }

    fn remove_device_plugins(self) {
        self.gpus.shut_down();
        self.dra.shut_down();
    }
}

fn create_objects() {
    create_csidriver("csi", json!({"attachRequired": false}));
    create_claim(
        "data",
        json!({"csi": {"driver": "csi", "volumeHandle": "data"}}),
    );
    wait_until_bound();
    let image = "lab.invalid/busybox:1";
    let mounts = json!([
        {"name": "data", "mountPath": "/all"},
        {"name": "data", "mountPath": "/logs", "subPathExpr": "logs/$(POD_NAME)"},
        {"name": "data", "mountPath": "/file", "subPath": "file"},
    ]);
    let main = json!({
        "name": "main", "image": image, "volumeMounts": mounts, "command": ["sh", "-c", "until rm /logs/exit; do sleep 1; done"],
        "env": [{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "resources": {"limits": {GPU: 2}, "claims": [{"name": "named", "request": "first"}]},
    });
    let spec = json!({
                "nodeName": "",
        "volumes": [claim_volume("data")],
        // Kubelet 1.34 reports a claim's health only if these two names are the same.
        "resourceClaims": [{"name": "named", "resourceClaimName": "named"}],
        "initContainers": [{"name": "init", "image": image, "command": ["true"]}, {"name": "sidecar", "image": image, "restartPolicy": "Always"}],
        "containers": [main, {"name": "net", "image": image, "resources": {"limits": {NIC: 1}}}],
    });
    create_pod("web", spec);

    for name in ["named", "extended"] {
        let request = json!({"name": "first", "exactly": {"deviceClassName": "any"}});
        objects::create(
            "resource.k8s.io/v1",
            "ResourceClaim",
            name,
            json!({"devices": {"requests": [request]}}),
        );
        objects::allocate_claim(name, "web");
    }
    let mapping = json!({"containerName": "net", "resourceName": NIC, "requestName": "first"});
    let status = json!({"status": {
        "extendedResourceClaimStatus": {"resourceClaimName": "extended", "requestMappings": [mapping]},

    }});
    lab::kubectl(&format!(
        "patch pod web --subresource=status --type=merge -p {status}"
    ));
    // Bind last, as the scheduler does. Only then does the node get access to the extended claim.
    lab::create(
        &json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "web"}, "target": {"name": lab::NODE}}),
    );
}

/// Sorts every list, because the kubelet's order is arbitrary.
fn sorted(mut value: Value) -> Value {
    match &mut value {
        Value::Array(items) => {
            *items = items.drain(..).map(sorted).collect();
            items.sort_by_key(Value::to_string);
        }
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| *field = sorted(field.take())),
        _ => {}
    }
    value
}

/// Calls the PodResources API with grpcurl, which is written in Go like the API's usual clients.
fn pod_resources(root: &Root) -> Observations {
    let socket = root
        .path("pod-resources/kubelet.sock")
        .display()
        .to_string();
    let name = |pod: &str| json!({"pod_namespace": "default", "pod_name": pod});
    let calls = [
        ("List", json!({})),
        ("GetAllocatableResources", json!({})),
        ("Get", name("web")),
        ("Get", name("other")),
    ];
    let replies = calls.map(|(method, request)| {
        let mut grpcurl = Command::new(std::env::var("GRPCURL").unwrap());
        grpcurl.current_dir(repository_root().join("crates/nodeplug-wire/proto"));
        // Such clients send the socket's path as the authority.
        grpcurl.args([
            "-plaintext",
            "-proto",
            "pod_resources.proto",
            "-authority",
            &socket,
            "-d",
            &request.to_string(),
        ]);
        let output = CommandOutput::run(grpcurl.args([
            format!("unix://{socket}"),
            format!("v1.PodResourcesLister/{method}"),
        ]));
        match output.code {
            0 => format!("{method}: {}", sorted(output.json())),
            _ => format!("{method}: {}", output.stderr),
        }
    });
    replies.into()
}

/// Returns the source, the mount point and the mode of each subPath.
fn sub_paths() -> Observations {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let describe = |line: &str| {
        let fields = Vec::from_iter(line.split(' '));
        let mode = fs::metadata(fields[4]).map(|file| format!("{:o}", file.mode()));
        format!("{} at {}: {mode:?}", fields[3], fields[4])
    };
    table
        .lines()
        .filter(|line| line.contains("/volume-subpaths/"))
        .map(describe)
        .collect()
}

fn main_container() -> Value {
    let statuses = lab::get("pod/web")["status"]["containerStatuses"].take();
    let mut statuses = statuses.as_array().into_iter().flatten();
    statuses
        .find(|it| it["name"] == "main")
        .cloned()
        .unwrap_or_default()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_container_gets_the_same_sub_paths_and_devices_as_from_the_kubelet() {
    let program = build_example("pod_agent");
    in_lab_with(
        &["--pods"],
        &[(EXAMPLES_BUILT, "1"), ("APISERVER_ARGS", GATES)],
        || {
            lab::run_command("stop-kubelet");
            lab::kubectl(&format!(
                "delete lease --ignore-not-found -n kube-node-lease {}",
                lab::NODE
            ));
            let root = Root::at(lab::KUBELET_ROOT);
            create_objects();
            let mut command = Command::new(&program);
            command
                .args([lab::NODE, lab::KUBELET_ROOT])
                .env("KUBECONFIG", lab::node_kubeconfig());

            let plugins = Plugins::serve(&root);
            let mut agent = Process::spawn(&mut command);
            agent.wait_for_log("Unhealthy");
            let log = agent.log();
            let report = log
                .lines()
                .find(|line| line.contains("Unhealthy"))
                .unwrap()
                .split_once("main reports ")
                .unwrap()
                .1;
            let health = sorted(serde_json::from_str(report).unwrap());
            let ours = &(&pod_resources(&root) | &sub_paths()) | &plugins.calls();
            assert_eq!(sub_paths().len(), 2);
            plugins.remove_device_plugins();
            agent.kill();
            let _csi = serve_driver(&root, "csi", &[]);
            let mut agent = Process::spawn(&mut command);
            agent.wait_for_log("default/web is ready");
            agent.kill();

            // Leave the kubelet nothing to take over.
            let mut host = root.start_host("--force");
            root.run("volume unmount-pod default/web").succeeds();
            assert_eq!(host.terminate(), Some(0));
            assert_eq!(sub_paths(), Observations::new());

            // The kubelet rejects a pod whose plugin is late, so keep the pod from it until the plugin is there.
            let plugins = Plugins::serve(&root);
            lab::run_command("stop-apiserver");
            lab::run_command(&format!("start-kubelet {GATES} --sync-frequency=2s"));
            eventually_within(DEADLINE, "the kubelet has the devices", || {
                plugins.gpus.call_count("ListAndWatch") > 0
            });
            lab::run_command("start-apiserver");
            eventually_within(DEADLINE, "the container runs", || {
                main_container()["ready"] == true
            });
            expect_same("the results", &ours, || {
                &(&pod_resources(&root) | &sub_paths()) | &plugins.calls()
            });
            expect_same(
                "the reports of health",
                &[health.to_string()].into(),
                || {
                    plugins.report_again();
                    [sorted(main_container()["allocatedResourcesStatus"].take()).to_string()].into()
                },
            );

            let uid = lab::get("pod/web")["metadata"]["uid"].take();
            let logs = root.path(format!(
                "pods/{}/volume-subpaths/pv-data/main/1",
                uid.as_str().unwrap()
            ));
            plugins.remove_device_plugins();
            fs::write(logs.join("exit"), "").unwrap();
            eventually("the container restarts without its plugins", || {
                let container = main_container();
                container["restartCount"] == 1 && container["ready"] == true
            });
        },
    );
}
