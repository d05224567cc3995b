//! Working plugins and pods, which each test then breaks.

use nodeplug_testkit::lab::{self, KUBELET_ROOT, NODE};
use serde_json::{Value, json};

use crate::pods::BUSYBOX;

pub(super) const IMAGE: &str = "localhost/nodeplug:0.1.0";

pub(super) fn driver_name(short: &str) -> String {
    format!("{short}.example.com")
}

pub(super) fn host_path_volume(name: &str, path: &str) -> Value {
    json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}})
}

pub(super) fn push(list: &mut Value, item: Value) {
    list.as_array_mut().unwrap().push(item);
}

pub(super) fn create(api_version: &str, kind: &str, name: &str, spec: &Value) {
    let metadata = json!({"name": name});
    lab::create(
        &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}),
    );
}

pub(super) fn create_daemonset(name: &str, mut spec: Value) {
    // The lab's network is slow to assign addresses, and no plugin needs one.
    spec["hostNetwork"] = true.into();
    spec["automountServiceAccountToken"] = false.into();
    spec["terminationGracePeriodSeconds"] = 1.into();

    let labels = json!({"app": name});
    lab::create(&json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": "kube-system"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }));
}

/// The sample CSI driver with a registrar, as a Helm chart would install it.
pub(super) struct Driver {
    short_name: String,
    /// The pod spec. The driver is the first container, and the registrar is the second.
    pub(super) pod_spec: Value,
    /// The spec of the CSIDriver, or null to create none.
    pub(super) csidriver: Value,
}

impl Driver {
    pub(super) fn new(short_name: &str) -> Self {
        Self::with_root(short_name, KUBELET_ROOT)
    }

    /// `root` is the chart's setting for the kubelet's directory.
    pub(super) fn with_root(short_name: &str, root: &str) -> Self {
        let name = driver_name(short_name);
        let endpoint = json!({"name": "endpoint", "mountPath": "/csi"});
        let driver = json!({
            "name": "driver",
            "image": IMAGE,
            "args": [
                "mock", "csi", format!("--name={name}"),
                "--endpoint=/csi/csi.sock", "--volume-dir=/tmp/volumes",
            ],
            "securityContext": {"privileged": true},
            "volumeMounts": [
                endpoint,
                {"name": "root", "mountPath": root, "mountPropagation": "Bidirectional"},
            ],
        });
        let registrar = json!({
            "name": "registrar",
            "image": "localhost/nodeplug-registrar:0.1.0",
            "args": [
                "--csi-address=/csi/csi.sock",
                format!("--kubelet-registration-path={root}/plugins/{name}/csi.sock"),
            ],
            "volumeMounts": [endpoint, {"name": "registry", "mountPath": "/registration"}],
        });
        let volumes = [
            host_path_volume("endpoint", &format!("{root}/plugins/{name}")),
            host_path_volume("registry", &format!("{root}/plugins_registry")),
            host_path_volume("root", root),
        ];

        Self {
            short_name: short_name.into(),
            pod_spec: json!({"containers": [driver, registrar], "volumes": volumes}),
            csidriver: json!({"attachRequired": false}),
        }
    }

    pub(super) fn with(mut self, edit: impl FnOnce(&mut Self)) -> Self {
        edit(&mut self);
        self
    }

    pub(super) fn with_flag(mut self, flag: &str) -> Self {
        push(&mut self.pod_spec["containers"][0]["args"], flag.into());
        self
    }

    pub(super) fn install(self) {
        if !self.csidriver.is_null() {
            let name = driver_name(&self.short_name);
            create("storage.k8s.io/v1", "CSIDriver", &name, &self.csidriver);
        }
        create_daemonset(&self.short_name, self.pod_spec);
    }

    /// Installs the driver, and creates a pod that uses one of its volumes. The pod is named after
    /// the driver's short name.
    pub(super) fn install_with_workload(self) {
        let name = self.short_name.clone();
        self.install();
        Pod::with_claim(&name, &name).bound_to_node().create();
    }
}

/// A pod in the namespace `default` that runs until it is deleted.
pub(super) struct Pod {
    name: String,
    pub(super) spec: Value,
}

impl Pod {
    pub(super) fn new(name: &str) -> Self {
        let spec = json!({
            "hostNetwork": true,
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": BUSYBOX}],
        });
        let name = name.into();
        Self { name, spec }
    }

    pub(super) fn with_volume(name: &str, mut source: Value) -> Self {
        source["name"] = "data".into();
        let mut pod = Self::new(name);
        pod.spec["volumes"] = json!([source]);
        pod.spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
        pod
    }

    /// Creates a PersistentVolume of the driver and a claim for it, both named after the pod.
    pub(super) fn with_claim(name: &str, driver: &str) -> Self {
        let volume = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": "default", "name": name},
            "csi": {"driver": driver_name(driver), "volumeHandle": name},
        });
        create("v1", "PersistentVolume", name, &volume);
        Self::with_claim_of_class(name, "")
    }

    pub(super) fn with_claim_of_class(name: &str, class: &str) -> Self {
        let claim = json!({
            "storageClassName": class,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        });
        create("v1", "PersistentVolumeClaim", name, &claim);
        Self::with_volume(name, json!({"persistentVolumeClaim": {"claimName": name}}))
    }

    /// Sets `nodeName`, which bypasses the scheduler.
    pub(super) fn bound_to_node(mut self) -> Self {
        self.spec["nodeName"] = NODE.into();
        self
    }

    pub(super) fn create(self) {
        create("v1", "Pod", &self.name, &self.spec);
    }
}
