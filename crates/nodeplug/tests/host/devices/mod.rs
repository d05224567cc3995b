use std::collections::HashSet;
use std::fs;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nodeplug::device::{Availability, Error, Manager};
use nodeplug::{Host, State};
use nodeplug_testkit::{Fake, Script, eventually_async};
use nodeplug_wire::Connection;
use nodeplug_wire::proto::device::registration_client::RegistrationClient;
use nodeplug_wire::proto::device::{NumaNode, RegisterRequest, TopologyInfo};
use tonic::{Code, Status};

use crate::fixture::Node;

const GPU: &str = "example.com/gpu";

async fn node_with(script: Script) -> (Node, Fake) {
    let node = Node::running().await;
    let fake = script.serve(node.path("registry/s"));
    node.expect(&[GPU]).await;
    (node, fake)
}

/// Capacity, allocatable and free.
async fn expect_counts(node: &Node, expected: [usize; 3]) {
    let counts = || {
        node.devices
            .resource(GPU)
            .map(|r| [r.capacity(), r.allocatable(), r.free().count()])
    };
    eventually_async(&format!("the counts are {expected:?}"), || {
        counts() == Some(expected)
    })
    .await;
}

#[tokio::test]
async fn the_inventory_follows_the_stream_and_opens_it_again() {
    let (node, fake) = node_with(Script::device(GPU).devices(3)).await;
    assert_eq!(
        node.devices.resource(GPU).unwrap().allocatable(),
        3,
        "registered means listed"
    );
    fake.edit(|script| {
        script.devices[0].health = "healthy".into();
        script.devices[1].topology = Some(TopologyInfo {
            nodes: vec![NumaNode { id: 1 }],
        });
        script.devices.push(script.devices[2].clone());
    });
    expect_counts(&node, [3, 2, 2]).await;
    assert_eq!(
        node.devices.resource(GPU).unwrap().devices()[1].numa_nodes(),
        [1]
    );
    fake.edit(|script| (script.stream, script.devices) = (1, script.devices[1..2].to_vec()));
    expect_counts(&node, [1, 1, 1]).await;
    assert_eq!(fake.calls("ListAndWatch"), 2);
    drop(fake);
    expect_counts(&node, [1, 0, 0]).await;
    assert!(matches!(
        node.devices.allocate(GPU, "a", 1).await,
        Err(Error::Offline(_))
    ));
}

#[tokio::test]
async fn an_old_instance_does_not_take_the_new_one_with_it() {
    let (node, old) = node_with(Script::device(GPU).devices(1)).await;
    let new = Script::device(GPU)
        .devices(2)
        .serve(node.path("registry/new"));
    expect_counts(&node, [2, 2, 2]).await;
    let silent = Script::device(GPU)
        .hanging("ListAndWatch")
        .serve(node.path("registry/silent"));
    node.expect_state("registry/silent", State::Registered)
        .await;
    expect_counts(&node, [2, 2, 2]).await;
    silent.uninstall();
    old.uninstall();
    node.expect(&[GPU]).await;
    node.devices.allocate(GPU, "a", 2).await.unwrap();
    new.unlink();
    expect_counts(&node, [2, 0, 0]).await;
}

#[tokio::test]
async fn a_hundred_thousand_devices_work_and_a_list_over_the_limit_fails() {
    let (node, fake) = node_with(Script::device(GPU).devices(100_000)).await;
    node.devices.wait_for(GPU).await;
    node.devices.allocate(GPU, "a", 50_000).await.unwrap();
    expect_counts(&node, [100_000, 100_000, 50_000]).await;
    fake.edit(|script| script.devices[0].id = "x".repeat(16 << 20));
    assert!(
        node.expect_state("registry/s", State::Failed)
            .await
            .error()
            .unwrap()
            .contains("16 MiB")
    );
    fake.edit(|script| script.devices.truncate(0));
    node.expect(&[GPU]).await;
}

#[tokio::test]
async fn allocation_follows_the_plugins_options_and_repeats_its_answer() {
    let script = Script::device(GPU).devices(4).with(|script| {
        (
            script.options.get_preferred_allocation_available,
            script.options.pre_start_required,
        ) = (true, true);
        script.preferred = ["3", "3", "unknown"].map(Into::into).into();
    });
    let (node, fake) = node_with(script).await;
    let (first, again) = tokio::join!(
        node.devices.allocate(GPU, "a", 2),
        node.devices.allocate(GPU, "a", 2)
    );
    assert_eq!(first.as_ref().unwrap().envs()["IDS"], "3,0");
    assert_eq!(first.unwrap(), again.unwrap());
    assert_eq!(
        ["GetPreferredAllocation", "Allocate", "PreStartContainer"].map(|call| fake.calls(call)),
        [1; 3]
    );
    assert!(matches!(
        node.devices.allocate(GPU, "a", 1).await,
        Err(Error::CountDiffers { held: 2, .. })
    ));
    assert!(matches!(
        node.devices.allocate(GPU, "b", 3).await,
        Err(Error::TooFew { free: 2, .. })
    ));

    for call in ["GetPreferredAllocation", "Allocate", "PreStartContainer"] {
        fake.edit(|script| script.failing = [(call, Status::internal("broken"))].into());
        assert!(
            node.devices
                .allocate(GPU, "b", 1)
                .await
                .unwrap_err()
                .to_string()
                .contains(&format!("{call} failed"))
        );
        expect_counts(&node, [4, 4, 2]).await;
    }
    assert_eq!(node.devices.release("a").await.unwrap().len(), 1);
    expect_counts(&node, [4, 4, 4]).await;
}

#[tokio::test]
async fn a_hung_allocate_leaves_the_devices_free() {
    let (node, fake) = node_with(Script::device(GPU).devices(1).hanging("Allocate")).await;
    let (result, ()) = tokio::join!(node.devices.allocate(GPU, "a", 1), async {
        fake.until(|script| script.calls.contains(&"Allocate"))
            .await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(31)).await;
        tokio::time::resume();
    });
    assert!(
        result
            .unwrap_err()
            .to_string()
            .contains("Allocate gave no answer within 30s")
    );
    expect_counts(&node, [1, 1, 1]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_requests_never_share_a_device() {
    let script = Script::device(GPU)
        .devices(40)
        .with(|script| script.options.get_preferred_allocation_available = true);
    let (node, _fake) = node_with(script).await;
    let owners = Vec::from_iter((0..30).map(|owner| owner.to_string()));
    let results = futures_util::future::join_all(
        owners
            .iter()
            .map(|owner| node.devices.allocate(GPU, owner, 2)),
    )
    .await;
    let ids: Vec<_> = results
        .iter()
        .flatten()
        .flat_map(|allocation| allocation.device_ids())
        .collect();
    assert_eq!((ids.len(), HashSet::<_>::from_iter(&ids).len()), (40, 40));
    assert_eq!(
        Manager::open(node.path("allocations")).allocations(),
        node.devices.allocations()
    );
}

#[tokio::test]
async fn a_file_of_version_1_opens_whole_and_its_resources_are_awaited() {
    let (node, stored) = (Node::stopped(), include_str!("../allocations-v1.json"));
    fs::write(node.path("allocations"), stored).unwrap();
    let manager = Manager::open(node.path("allocations"));
    let stored: serde_json::Value = serde_json::from_str(stored).unwrap();
    assert_eq!(
        serde_json::json!(manager.allocate(GPU, "a", 1).await.unwrap()),
        stored["allocations"][0]
    );
    assert_eq!(
        Vec::from_iter(manager.resources().iter().map(|r| r.availability())),
        [Availability::Awaited; 2]
    );
    assert!(matches!(
        manager.allocate(GPU, "b", 1).await,
        Err(Error::Awaited(_))
    ));
}

#[tokio::test]
async fn a_file_of_version_1_is_written_again_byte_for_byte() {
    let (node, stored) = (Node::stopped(), include_str!("../allocations-v1.json"));
    fs::write(node.path("allocations"), stored).unwrap();
    let manager = Manager::open(node.path("allocations"));
    fs::remove_file(node.path("allocations")).unwrap();
    manager.allocate(GPU, "a", 1).await.unwrap();
    assert_eq!(
        fs::read_to_string(node.path("allocations")).unwrap(),
        stored.trim_end()
    );
}

#[tokio::test]
async fn an_unusable_file_is_left_alone_until_it_is_moved_away() {
    let sound = include_str!("../allocations-v1.json");
    let doubled = sound.replace(r#"["0"]"#, r#"["0","0"]"#);
    for (content, cause) in [
        ("", "damaged"),
        (&sound[..90], "damaged"),
        (&doubled, "listed twice"),
        (r#"{"version":2}"#, "newer format 2"),
    ] {
        let mut node = Node::stopped();
        fs::write(node.path("allocations"), content).unwrap();
        node.devices = Manager::open(node.path("allocations"));
        let _fake = Script::device(GPU)
            .devices(1)
            .serve(node.path("registry/s"));
        let node = node.start(|builder| builder).await;
        expect_counts(&node, [1, 1, 1]).await;
        for error in [
            node.devices.allocate(GPU, "a", 1).await.unwrap_err(),
            node.devices.release("a").await.unwrap_err(),
        ] {
            assert!(
                [
                    cause,
                    node.path("allocations").to_str().unwrap(),
                    "move it away"
                ]
                .iter()
                .all(|part| error.to_string().contains(part)),
                "{error}"
            );
        }
        assert_eq!(
            fs::read_to_string(node.path("allocations")).unwrap(),
            content
        );
        node.rename("allocations", "away");
        assert_eq!(node.devices.warning(), None);
        for _ in 0..2 {
            node.devices.allocate(GPU, "a", 1).await.unwrap();
            assert_eq!(
                Manager::open(node.path("allocations")).allocations().len(),
                1
            );
            node.rename("allocations", "away");
        }
    }
}

#[tokio::test]
async fn kubelet_sock_feeds_the_same_lifecycle() {
    let node = Node::stopped();
    let dir = node.mkdir("device-plugins");
    let stale = Script::device(GPU).serve(dir.join("old.sock"));
    fs::write(dir.join("kubelet_internal_checkpoint"), "").unwrap();
    let node = node.start(|builder| builder.device_plugin_dir(&dir)).await;
    eventually_async("it listens", || dir.join("kubelet.sock").exists()).await;
    assert!(!stale.path().exists() && dir.join("kubelet_internal_checkpoint").exists());

    let register = async |version: &str, endpoint: &str, resource: &str| {
        let request = RegisterRequest {
            version: version.into(),
            endpoint: endpoint.into(),
            resource_name: resource.into(),
            options: None,
        };
        RegistrationClient::new(Connection::dial(&dir.join("kubelet.sock")).await.unwrap())
            .register(request)
            .await
    };
    let fake = Script::device(GPU).devices(2).serve(dir.join("gpu.sock"));
    std::os::unix::fs::symlink(node.path("registry"), dir.join("link")).unwrap();
    for (version, endpoint, resource, reason) in [
        ("v1", "gpu.sock", GPU, "unsupported versions"),
        (
            "v1beta1",
            "missing.sock",
            "gpu",
            "not a valid resource name",
        ),
        ("v1beta1", "../gpu.sock", GPU, "no plugin's socket inside"),
        ("v1beta1", "/gpu.sock", GPU, "no plugin's socket inside"),
        ("v1beta1", "link", GPU, "no plugin's socket inside"),
    ] {
        let status = register(version, endpoint, resource).await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(reason),
            "{status}"
        );
    }
    register("v1beta1", "gpu.sock", GPU).await.unwrap();
    node.expect(&[GPU]).await;
    expect_counts(&node, [2, 2, 2]).await;
    register("v1", "gpu.sock", GPU).await.unwrap_err();
    node.expect(&[GPU]).await;
    assert_eq!(fake.calls("GetInfo"), 0);
    fake.unlink();
    node.expect(&[]).await;
}

#[test]
fn a_directory_whose_kubelet_answers_is_refused_untouched() {
    let node = Node::stopped();
    let dir = node.mkdir("device-plugins");
    let _sockets =
        ["kubelet.sock", "gpu.sock"].map(|name| UnixListener::bind(dir.join(name)).unwrap());
    let error = Host::builder(node.path("new"))
        .device_plugin_dir(&dir)
        .build()
        .unwrap_err();
    assert!(nodeplug_wire::text::with_causes(&error).contains("kubelet.sock answers"));
    assert!(dir.join("gpu.sock").exists() && !node.path("new").exists());
}
