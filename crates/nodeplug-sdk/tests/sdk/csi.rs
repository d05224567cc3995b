//! Tests of `csi::Service`: the arguments that a driver receives, and the responses that callers
//! get. csi-sanity covers the rest, using the sample driver.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeplug_sdk::csi::{Capability, Driver, NodeInfo, Service, Target, Volume};
use nodeplug_sdk::proto::csi::volume_capability::{AccessMode, AccessType, MountVolume};
use nodeplug_sdk::proto::csi::*;
use nodeplug_sdk::tonic::Code;
use nodeplug_sdk::{Endpoint, Failure};
use nodeplug_wire::client::Client;
use tempfile::TempDir;

use crate::fixture::{RunningTask, wait_and_connect};

/// A driver that fails each publish with an error that echoes its arguments.
struct EchoDriver(&'static [Capability]);

impl Driver for EchoDriver {
    fn capabilities(&self) -> &[Capability] {
        self.0
    }

    async fn node_info(&self) -> Result<NodeInfo, Failure> {
        Ok(NodeInfo::new("n").max_volumes(3).topology("zone", "a"))
    }

    async fn publish(&self, volume: Volume, target: Target) -> Result<(), Failure> {
        let maps = [volume.context(), volume.publish_context(), volume.secrets()];
        let flags = volume.access().mount_flags();
        Err(Failure::aborted(format!(
            "{volume:?} {target:?} | {maps:?} {flags:?}"
        )))
    }

    async fn unpublish(&self, _: Volume, _: PathBuf) -> Result<(), Failure> {
        Ok(())
    }
}

async fn serve_echo_driver(capabilities: &'static [Capability]) -> (Client, RunningTask, TempDir) {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("csi.sock");
    let endpoint = Endpoint::new(
        &path,
        Service::new("a.example.com", "1", EchoDriver(capabilities)),
    );
    let running = RunningTask::start(|shutdown| endpoint.run(shutdown));
    (wait_and_connect(&path).await, running, dir)
}

fn publish_request() -> NodePublishVolumeRequest {
    let map = |value: &str| BTreeMap::from([("key".into(), value.into())]);
    let mount = MountVolume {
        fs_type: "xfs".into(),
        mount_flags: vec!["hidden-flag".into()],
        volume_mount_group: String::new(),
    };
    NodePublishVolumeRequest {
        volume_id: "v".into(),
        staging_target_path: String::new(),
        target_path: "/target".into(),
        volume_capability: Some(VolumeCapability {
            access_mode: Some(AccessMode { mode: 5 }),
            access_type: Some(AccessType::Mount(mount)),
        }),
        readonly: true,
        volume_context: map("hidden-context"),
        publish_context: map("hidden-lun"),
        secrets: map("hidden-secret"),
    }
}

#[tokio::test]
async fn the_service_reports_the_driver_name_readiness_and_node_info() {
    let (client, _running, _dir) = serve_echo_driver(&[]).await;

    assert_eq!(
        client.get_plugin_info().await.unwrap().name,
        "a.example.com"
    );
    assert!(client.probe().await.unwrap());
    let node = client.node_get_info().await.unwrap();
    assert_eq!((node.node_id.as_str(), node.max_volumes_per_node), ("n", 3));
    assert_eq!(node.accessible_topology.unwrap().segments["zone"], "a");
}

#[tokio::test]
async fn a_driver_gets_the_whole_request_and_debug_shows_no_secret() {
    let (client, _running, _dir) = serve_echo_driver(&[]).await;

    let error = client.call_csi(publish_request()).await.unwrap_err();

    let status = error.status().unwrap();
    assert_eq!(status.code(), Code::Aborted);
    let (debug, values) = status.message().split_once(" | ").unwrap();
    for shown in [
        "MultiNodeMultiWriter",
        "xfs",
        "/target",
        "staging_path: None",
        "is_read_only: true",
    ] {
        assert!(debug.contains(shown), "{debug}");
    }
    assert!(!debug.contains("hidden"), "{debug}");
    assert_eq!(
        values,
        r#"[{"key": "hidden-context"}, {"key": "hidden-lun"}, {"key": "hidden-secret"}] ["hidden-flag"]"#
    );
}

#[tokio::test]
async fn a_request_that_lacks_a_field_does_not_reach_the_driver() {
    let (client, _running, _dir) = serve_echo_driver(&[]).await;
    let edits: [fn(&mut NodePublishVolumeRequest); 3] = [
        |request| request.volume_id.clear(),
        |request| request.target_path = "relative".into(),
        |request| request.volume_capability = None,
    ];

    for edit in edits {
        let mut request = publish_request();
        edit(&mut request);
        let error = client.call_csi(request).await.unwrap_err();
        assert_eq!(
            error.status().unwrap().code(),
            Code::InvalidArgument,
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_controller_service_is_advertised_only_with_a_controller_capability() {
    for (capabilities, controller_service_count) in
        [(&[Capability::Stage], 0), (&[Capability::Attach], 1)]
    {
        let (client, _running, _dir) = serve_echo_driver(capabilities).await;

        let plugin_capabilities = client.call_csi(GetPluginCapabilitiesRequest {});
        assert_eq!(
            plugin_capabilities.await.unwrap().capabilities.len(),
            controller_service_count
        );
        let node_capabilities = client.call_csi(NodeGetCapabilitiesRequest {});
        assert_eq!(
            node_capabilities.await.unwrap().capabilities.len(),
            1 - controller_service_count
        );
    }
}

/// Applies `edit` to a valid `CreateVolume` request and sends it. Asserts that the SDK rejects the
/// request with an error that names `field`.
async fn assert_create_refuses(field: &str, edit: impl FnOnce(&mut CreateVolumeRequest)) {
    let (client, _running, _dir) = serve_echo_driver(&[Capability::Create]).await;
    let mut request = CreateVolumeRequest {
        name: "v".into(),
        volume_capabilities: Vec::from_iter(publish_request().volume_capability),
        ..CreateVolumeRequest::default()
    };
    edit(&mut request);

    let error = client.call_csi(request).await.unwrap_err();

    let status = error.status().unwrap();
    assert_eq!(status.code(), Code::InvalidArgument, "{error}");
    assert!(status.message().contains(field), "{error}");
}

#[tokio::test]
async fn a_request_to_restore_a_snapshot_is_refused() {
    let snapshot = volume_content_source::SnapshotSource {
        snapshot_id: "s".into(),
    };
    let source = VolumeContentSource {
        r#type: Some(volume_content_source::Type::Snapshot(snapshot)),
    };
    assert_create_refuses("volume_content_source", |request| {
        request.volume_content_source = Some(source);
    })
    .await;
}

#[tokio::test]
async fn a_request_with_mutable_parameters_is_refused() {
    assert_create_refuses("mutable_parameters", |request| {
        request.mutable_parameters = [("iops".into(), "3000".into())].into();
    })
    .await;
}
