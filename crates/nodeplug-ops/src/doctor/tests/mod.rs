//! Tests of the collectors and the rules together, on saved facts.

mod attachments;
mod claims;
mod groups;
mod pods;
mod saved;

use serde_json::{Value, json};

use super::{Finding, Report, examine_saved};

const NOW: &str = "2026-01-01T12:00:00Z";
const JUST_NOW: &str = "2026-01-01T11:59:55Z";
/// Every object was created at this time, unless it says otherwise.
const AN_HOUR_AGO: &str = "2026-01-01T11:00:00Z";
const RESOURCES: &str = "pods nodes events leases persistentvolumeclaims persistentvolumes storageclasses csidrivers csinodes volumeattachments volumesnapshots resourceclaims resourceslices deviceclasses deployments replicasets statefulsets jobs daemonsets";

/// The objects of a cluster, by resource and then by `namespace/name`. An object's UID is its name.
#[derive(Clone)]
struct Cluster {
    objects: Value,
    logs: Value,
}

impl Cluster {
    fn healthy() -> Self {
        let objects = serde_saphyr::from_str(include_str!("healthy.yaml")).unwrap();
        Self {
            objects,
            logs: json!({}),
        }
    }

    /// Merges YAML into an object, which is created if it does not exist. `null` removes a field.
    fn with(mut self, resource: &str, name: &str, patch: &str) -> Self {
        let patch = patch
            .replace("JUST_NOW", JUST_NOW)
            .replace("NOW", NOW)
            .replace("AN_HOUR_AGO", AN_HOUR_AGO);
        let patch: Value = serde_saphyr::from_str(&patch).unwrap();
        json_patch::merge(&mut self.objects, &json!({resource: {name: patch}}));
        self
    }

    fn with_copy(mut self, resource: &str, original: &str, copy: &str) -> Self {
        self.objects[resource][copy] = self.objects[resource][original].clone();
        self
    }

    fn with_pod(self, patch: &str) -> Self {
        self.with("pods", "shop/web", patch)
    }

    fn with_claim(self, patch: &str) -> Self {
        self.with("persistentvolumeclaims", "shop/data", patch)
    }

    fn with_volume(self, patch: &str) -> Self {
        self.with("persistentvolumes", "pv-data", patch)
    }

    /// Adds an event that has just been repeated. A reason that reports no problem is `Normal`.
    fn with_event(mut self, object: &str, reason: &str, message: &str) -> Self {
        let (namespace, name) = object.split_once('/').unwrap_or(("default", object));
        let is_normal = [
            "Provisioning",
            "ExternalProvisioning",
            "ExternalExpanding",
            "Pulling",
        ]
        .contains(&reason);
        self.objects["events"][format!("{namespace}/{name}.{reason}")] = json!({
            "involvedObject": {"kind": "Pod", "namespace": namespace, "name": name, "uid": name},
            "type": if is_normal { "Normal" } else { "Warning" },
            "reason": reason, "message": message, "lastTimestamp": JUST_NOW,
        });
        self
    }

    fn with_log(mut self, container: &str, text: &str) -> Self {
        self.logs[container] = text.into();
        self
    }

    /// The pod is on its node, and waits for its volumes.
    fn creating(self) -> Self {
        self.with_pod("status: {phase: Pending, containerStatuses: [{name: app, state: {waiting: {reason: ContainerCreating}}}]}")
    }

    fn unscheduled(self, message: &str) -> Self {
        let condition = json!({"type": "PodScheduled", "status": "False", "message": message});
        self.with_pod(&format!("{{spec: {{nodeName: null}}, status: {{phase: Pending, containerStatuses: null, conditions: [{condition}]}}}}"))
    }

    /// The claim has no volume, and the pod waits for it.
    fn unbound(self) -> Self {
        self.unscheduled("pod has unbound immediate PersistentVolumeClaims")
            .with_claim("{spec: {volumeName: null}, status: {phase: Pending, capacity: null}}")
            .with("persistentvolumes", "pv-data", "null")
    }

    /// Adds the driver's controller, with one running pod.
    fn with_controller(self) -> Self {
        let spec = "{serviceAccountName: csi, nodeName: n1, containers: [{name: plugin, args: [--drivername=disk.example.com]}, {name: csi-provisioner}, {name: csi-attacher}]}";
        let status = "{phase: Running, containerStatuses: [{name: plugin}, {name: csi-provisioner}, {name: csi-attacher}]}";
        self.with(
            "deployments",
            "csi/disks",
            &format!(
                "spec: {{selector: {{matchLabels: {{app: disks}}}}, template: {{spec: {spec}}}}}"
            ),
        )
        .with(
            "pods",
            "csi/disks-1",
            &format!("{{metadata: {{labels: {{app: disks}}}}, spec: {spec}, status: {status}}}"),
        )
    }

    fn to_file(&self, target: &Value) -> Value {
        let mut objects = json!({});
        for resource in RESOURCES.split(' ') {
            let list = self.objects[resource].as_object().into_iter().flatten().map(|(key, patch)| {
                let (namespace, name) = key.split_once('/').unwrap_or(("", key));
                let mut object = json!({"metadata": {"namespace": namespace, "name": name, "uid": name, "creationTimestamp": AN_HOUR_AGO}});
                json_patch::merge(&mut object, patch);
                object
            });
            objects[resource] = list.collect();
        }
        json!({"nodeplugDoctorFacts": 1, "time": NOW, "serverVersion": "v1.34.3", "target": target, "objects": objects, "logs": self.logs})
    }

    fn examine(&self, target: Value) -> Report {
        examine_text(&self.to_file(&target).to_string()).unwrap()
    }

    fn examine_pod(&self) -> Report {
        self.examine(json!({"pod": {"namespace": "shop", "name": "web"}}))
    }

    /// Asserts that the pod has exactly one finding, an error whose JSON contains each of `words`.
    #[track_caller]
    fn assert_error(&self, code: &str, words: &[&str]) -> Finding {
        assert_only_error(&self.examine_pod(), code, words)
    }

    #[track_caller]
    fn assert_no_finding(&self) -> Report {
        let report = self.examine_pod();
        assert!(report.findings.is_empty(), "{:#?}", report.findings);
        report
    }
}

fn examine_text(text: &str) -> Result<Report, super::Error> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    runtime.unwrap().block_on(examine_saved(text))
}

#[track_caller]
fn assert_only_error(report: &Report, code: &str, words: &[&str]) -> Finding {
    let [finding] = &report.findings[..] else {
        panic!("{report:#?}");
    };
    let text = json!(finding).to_string().replace("\\\"", "\"");
    assert!(finding.code == code && finding.is_error(), "{text}");
    for word in words {
        assert!(text.contains(word), "{word:?} is not in {text}");
    }
    finding.clone()
}

#[test]
fn a_healthy_pod_has_no_finding_but_its_mount_is_listed_as_not_checked() {
    let report = Cluster::healthy().assert_no_finding();

    assert!(!report.is_inconclusive());
    assert_eq!(report.skipped[0].subject, "the mounts of running pods");
}
