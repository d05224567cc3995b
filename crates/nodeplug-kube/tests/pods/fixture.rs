//! The test fixture: a node that runs in a temporary directory with one CSI driver, and helpers
//! that create API objects for its pods.

use std::future::pending;
use std::path::PathBuf;
use std::time::Duration;

use nodeplug::flex;
use nodeplug_kube::pods::{Error, Pod, Pods, Volumes};
use nodeplug_kube::{Node, NodeBuilder, NodeHandle, Publisher};
use nodeplug_testkit::disks::mount_tmpfs;
use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::storage::{NodeCapability, Storage};
use nodeplug_testkit::{FakePlugin, Script};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio_util::task::AbortOnDropHandle;

use crate::api_server::ApiServer;

pub(crate) const DRIVER: &str = "disk.example.com";
pub(crate) const NODE_PATH: &str = "/api/v1/nodes/n";
pub(crate) const CSIDRIVER_PATH: &str = "/apis/storage.k8s.io/v1/csidrivers/disk.example.com";
pub(crate) const STAGE: &str = "NodeStageVolume";
pub(crate) const PUBLISH: &str = "NodePublishVolume";
pub(crate) const UNPUBLISH: &str = "NodeUnpublishVolume";
pub(crate) const UNSTAGE: &str = "NodeUnstageVolume";
pub(crate) const FLEX_DRIVER: &str = "example.com/share";

/// A Flexvolume driver that logs its calls, and mounts nothing.
const FLEX_SCRIPT: &str = r#"#!/bin/sh
echo "$@" >>"$(dirname "$0")/../../calls"
echo '{"status": "Success", "capabilities": {"attach": false}}'
"#;

pub(crate) struct World {
    node_task: Option<AbortOnDropHandle<Result<(), nodeplug_kube::Error>>>,
    pub(crate) node: NodeHandle,
    pub(crate) api: ApiServer,
    pub(crate) driver: FakePlugin,
    root: TempDir,
}

fn node_builder(root: &TempDir, api: &ApiServer) -> NodeBuilder {
    Node::builder(root.path())
        .publisher(Publisher::with_client(api.clone(), "n").unwrap())
        .republish_period(Duration::ZERO)
}

pub(crate) fn check_frequently(builder: NodeBuilder) -> NodeBuilder {
    builder
        .resize_period(Duration::ZERO)
        .stats_period(Duration::ZERO)
}

impl World {
    /// Starts a node whose driver supports staging and does not require attachment.
    pub(crate) async fn new() -> Self {
        Self::with_capabilities(&[NodeCapability::StageUnstageVolume]).await
    }

    /// Starts a node that checks its volumes ten times a second.
    pub(crate) async fn with_frequent_checks(capabilities: &[NodeCapability]) -> Self {
        let mut world = Self::with_capabilities(capabilities).await;
        world.restart_with(check_frequently).await;
        world
    }

    pub(crate) async fn with_capabilities(capabilities: &[NodeCapability]) -> Self {
        let (root, api) = (TempDir::new().unwrap(), ApiServer::default());
        api.create_or_patch(NODE_PATH, json!({"status": {}}));
        api.create_or_patch("/version", json!({"gitVersion": "v1.34.3"}));
        let modes = ["Persistent", "Ephemeral"];
        let spec = json!({"attachRequired": false, "volumeLifecycleModes": modes});
        api.create_or_patch(CSIDRIVER_PATH, json!({"spec": spec}));

        let node = node_builder(&root, &api).build().unwrap();
        let storage = Storage {
            node_capabilities: capabilities.to_vec(),
            dir: Some(root.path().join("disks")),
            ..Storage::default()
        };
        let socket = root.path().join("plugins_registry/disk.sock");
        let world = Self {
            driver: Script::csi(DRIVER).storage(storage).serve(socket),
            node: node.handle(),
            node_task: Some(AbortOnDropHandle::new(tokio::spawn(node.run(pending())))),
            api,
            root,
        };
        world.node.ready().await.unwrap();
        world
    }

    pub(crate) async fn stop(&mut self) {
        let node_task = self.node_task.take().unwrap();
        node_task.abort();
        node_task.await.unwrap_err();
        // A new node cannot start while the previous node's socket still accepts connections.
        let sockets =
            ["device-plugins", "pod-resources"].map(|dir| self.path(dir).join("kubelet.sock"));
        let is_closed = || {
            !sockets
                .iter()
                .any(|socket| nodeplug_wire::is_listening(socket))
        };
        nodeplug_testkit::eventually_async("the node's socket is closed", is_closed).await;
    }

    pub(crate) fn start(&mut self) {
        self.start_with(|builder| builder);
    }

    pub(crate) fn start_with(&mut self, adjust: impl FnOnce(NodeBuilder) -> NodeBuilder) {
        let node = adjust(node_builder(&self.root, &self.api)).build().unwrap();
        self.node = node.handle();
        self.node_task = Some(AbortOnDropHandle::new(tokio::spawn(node.run(pending()))));
    }

    pub(crate) async fn restart(&mut self) {
        self.stop().await;
        self.start();
    }

    pub(crate) async fn restart_with(&mut self, adjust: impl FnOnce(NodeBuilder) -> NodeBuilder) {
        self.stop().await;
        self.start_with(adjust);
        self.node.ready().await.unwrap();
    }

    pub(crate) fn pods(&self) -> &Pods {
        self.node.pods()
    }

    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative)
    }

    /// Returns the path of the record of the only volume in the volume manager.
    pub(crate) fn volume_record_path(&self) -> PathBuf {
        let [volume] = &self.node.volumes().list()[..] else {
            panic!("there is not exactly one volume");
        };
        self.path(&format!("volumes/{}.json", volume.name()))
    }

    /// Serves another plugin, and waits until it is registered.
    pub(crate) async fn register_plugin(&self, script: Script) -> FakePlugin {
        let (plugin_type, name) = (script.info.r#type.clone(), script.info.name.clone());
        let fake = script.serve(self.path(&format!("plugins_registry/{plugin_type}.sock")));
        self.node.registry().wait_for(&plugin_type, &name).await;
        fake
    }

    /// Installs [`FLEX_DRIVER`], and waits until it is loaded.
    pub(crate) async fn install_flex_driver(&self) {
        let executable = flex::Executable::new(self.path("volumeplugins"), FLEX_DRIVER).unwrap();
        executable.install(FLEX_SCRIPT.as_bytes()).unwrap();
        self.node
            .registry()
            .wait_for(flex::PLUGIN_TYPE, FLEX_DRIVER)
            .await;
    }

    /// Creates a pod with a volume `v` that uses [`FLEX_DRIVER`].
    pub(crate) fn create_pod_with_flexvolume(&self, name: &str) -> Pod {
        let volume = json!({"name": "v", "flexVolume": {"driver": FLEX_DRIVER}});
        self.create_pod(name, json!({"volumes": [volume]}))
    }

    /// Creates a pod in the namespace `shop`, with the UID `uid-NAME`.
    pub(crate) fn create_pod(&self, name: &str, spec: Value) -> Pod {
        let path = format!("/api/v1/namespaces/shop/pods/{name}");
        self.api.create_or_patch(
            &path,
            json!({"metadata": {"namespace": "shop"}, "spec": spec}),
        );
        self.api
            .create_or_patch(&path, json!({"spec": {"serviceAccountName": "default"}}));
        Pod::new(&self.api.state().objects[&path]).unwrap()
    }

    /// Creates a pod with one volume for each claim. Each volume is named after its claim.
    pub(crate) fn create_pod_with_pvcs(&self, name: &str, claims: &[&str]) -> Pod {
        let volume = |claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}});
        self.create_pod(
            name,
            json!({"volumes": Vec::from_iter(claims.iter().map(volume))}),
        )
    }

    /// Creates a claim that is bound to the PersistentVolume `pv-NAME`, and merges `spec` into that
    /// volume's spec. A second call with the same name patches the volume.
    pub(crate) fn bind_pvc(&self, name: &str, spec: Value) {
        let claim = json!({"metadata": {"namespace": "shop"}, "spec": {"volumeName": format!("pv-{name}")}, "status": {"phase": "Bound"}});
        self.api.create_or_patch(&pvc_path(name), claim);
        let path = format!("/api/v1/persistentvolumes/pv-{name}");
        self.api.create_or_patch(
            &path,
            json!({"spec": {"claimRef": {"uid": format!("uid-{name}")}}}),
        );
        self.api.create_or_patch(&path, json!({"spec": spec}));
    }

    /// Creates a claim that is bound to the driver's volume `vol-NAME`.
    pub(crate) fn bind_pvc_to_disk(&self, name: &str) {
        self.bind_pvc(
            name,
            json!({"csi": {"driver": DRIVER, "volumeHandle": format!("vol-{name}")}}),
        );
    }

    /// Mounts the pod's volumes, and fails the test unless all of them are mounted.
    pub(crate) async fn mount(&self, pod: &Pod) -> Volumes {
        let volumes = self.pods().mount_volumes(pod).await.unwrap();
        volumes.complete().unwrap()
    }

    /// Mounts the pod's volumes, and returns the error of the volume that fails. Fails the test
    /// unless exactly one volume fails.
    pub(crate) async fn mount_expecting_error(&self, pod: &Pod) -> Error {
        let volumes = self.pods().mount_volumes(pod).await.unwrap();
        let [failed] = volumes.failed() else {
            panic!("{volumes:?}");
        };
        failed.error().clone()
    }

    /// Returns the volume calls that the driver has received since the last call to this method.
    pub(crate) fn take_calls(&self) -> Vec<&'static str> {
        let calls = self.driver.script().storage.called_methods();
        self.driver.edit(|script| script.storage.requests.clear());
        calls
    }

    pub(crate) fn inject_failure(&self, method: &'static str) {
        let status = nodeplug_wire::tonic::Status::internal("not now");
        self.driver
            .edit(|script| drop(script.failing.insert(method, status)));
    }

    pub(crate) fn clear_failures(&self) {
        self.driver.edit(|script| script.failing.clear());
    }

    pub(crate) fn volumes_in_use(&self) -> Value {
        self.api.state().objects[NODE_PATH]["status"]["volumesInUse"].clone()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.driver.script().storage.violations, [""; 0]);
        }
    }
}

/// Runs a test in its own process and mount namespace, with its temporary directories on a 32 MiB
/// tmpfs.
pub(crate) fn run_isolated(test: impl AsyncFnOnce()) {
    in_namespaces(|| {
        mount_tmpfs(&std::env::temp_dir(), c"size=32m,mode=755");
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(test());
    });
}

pub(crate) fn pvc_path(name: &str) -> String {
    format!("/api/v1/namespaces/shop/persistentvolumeclaims/{name}")
}

#[track_caller]
pub(crate) fn assert_error(error: &Error, text: &str, should_retry: bool) {
    assert!(error.to_string().contains(text), "{error}");
    assert_eq!(error.should_retry(), should_retry, "{error}");
}

/// Makes every write of a record fail, by creating a directory at the path of its temporary file.
pub(crate) fn make_writes_fail(record: &std::path::Path) {
    std::fs::create_dir(record.with_added_extension("new")).unwrap();
}
