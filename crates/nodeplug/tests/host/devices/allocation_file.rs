//! The allocation file: its released format, and what happens when it is damaged or lost.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use futures_util::future::join_all;
use nodeplug::device::{Availability, Error, Manager, Resource};
use nodeplug_testkit::{FakePlugin, eventually_async};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::fixture::{DeviceCounts, GPU, SOCKET, gpus, node_with_plugin, wait_for_counts};
use crate::fixture::Node;

const FILE: &str = "allocations";
/// A version 1 file in which the owner `a` has one device of [`GPU`]. The file also lists a second
/// resource.
const VERSION_1: &str = include_str!("../allocations-v1.json");

/// Returns a stopped node whose manager has opened a file with this content.
fn stopped_node_with_file(content: &str) -> Node {
    let mut node = Node::stopped();
    fs::write(node.path(FILE), content).unwrap();
    node.devices = Manager::open(node.path(FILE));
    node
}

/// Starts a node whose allocation file has this content, and a plugin with one device. Waits until
/// the device is listed.
async fn running_node_with_file(content: &str) -> (Node, FakePlugin) {
    let node = stopped_node_with_file(content);
    let fake = gpus(1).serve(node.path(SOCKET));
    let node = node.start(|builder| builder).await;
    wait_for_counts(&node, DeviceCounts::all_free(1)).await;
    (node, fake)
}

struct UnusableFile {
    content: String,
    /// A fragment of the expected error message.
    cause: &'static str,
}

fn unusable_files() -> [UnusableFile; 4] {
    [
        ("", "damaged"),
        (&VERSION_1[..90], "damaged"),
        (
            &VERSION_1.replace(r#"["0"]"#, r#"["0","0"]"#),
            "listed twice",
        ),
        (r#"{"version":4}"#, "has version 4"),
    ]
    .map(|(content, cause)| UnusableFile {
        content: content.to_owned(),
        cause,
    })
}

fn count_allocations_on_disk(node: &Node) -> usize {
    Manager::open(node.path(FILE)).allocations().len()
}

#[tokio::test]
async fn a_version_1_file_is_read_without_loss() {
    let node = stopped_node_with_file(VERSION_1);
    let allocation = node.devices.allocate(GPU, "a", 1).await.unwrap();
    let stored: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
    assert_eq!(serde_json::json!(allocation), stored["allocations"][0]);
}

#[tokio::test]
async fn the_resources_in_the_file_are_awaited_until_their_plugins_list_devices() {
    let node = stopped_node_with_file(VERSION_1);
    let resources = node.devices.resources();
    let availabilities: Vec<_> = resources.iter().map(Resource::availability).collect();
    assert_eq!(availabilities, [Availability::Awaited; 2]);

    let result = node.devices.allocate(GPU, "b", 1).await;
    assert!(matches!(result, Err(Error::Awaited(_))), "{result:?}");
}

#[tokio::test]
async fn a_version_1_file_is_rewritten_with_only_its_version_changed() {
    let node = stopped_node_with_file(VERSION_1);
    fs::remove_file(node.path(FILE)).unwrap();
    node.devices.allocate(GPU, "a", 1).await.unwrap();
    assert_eq!(
        fs::read_to_string(node.path(FILE)).unwrap(),
        VERSION_1
            .trim_end()
            .replace(r#""version":1"#, r#""version":3"#)
    );
}

#[tokio::test]
async fn an_unusable_file_makes_requests_fail_and_is_left_unchanged() {
    for file in unusable_files() {
        let (node, _fake) = running_node_with_file(&file.content).await;
        let path = node.path(FILE);

        let allocate = node.devices.allocate(GPU, "a", 1).await.unwrap_err();
        let release = node.devices.release("a").await.unwrap_err();
        for message in [allocate.to_string(), release.to_string()] {
            assert!(message.contains(file.cause), "{message}");
            assert!(message.contains(path.to_str().unwrap()), "{message}");
            assert!(message.contains("move it away"), "{message}");
        }
        assert_eq!(fs::read_to_string(path).unwrap(), file.content);
    }
}

#[tokio::test]
async fn allocating_resumes_once_an_unusable_file_is_moved_away() {
    for file in unusable_files() {
        let (node, _fake) = running_node_with_file(&file.content).await;
        assert!(node.devices.warning().unwrap().contains(file.cause));

        node.rename(FILE, "away");
        eventually_async("the warning is gone", || node.devices.warning().is_none()).await;
        node.devices.allocate(GPU, "a", 1).await.unwrap();
        assert_eq!(count_allocations_on_disk(&node), 1);
    }
}

#[tokio::test]
async fn the_warning_does_not_wait_for_the_file_to_be_read_again() {
    let node = stopped_node_with_file("{");
    node.rename(FILE, "away");

    assert!(node.devices.warning().is_some());

    eventually_async("the warning is gone", || node.devices.warning().is_none()).await;
}

#[tokio::test]
async fn a_repeated_request_recreates_a_missing_file() {
    let (node, _fake) = node_with_plugin(gpus(1)).await;
    node.devices.allocate(GPU, "a", 1).await.unwrap();
    node.rename(FILE, "away");

    node.devices.allocate(GPU, "a", 1).await.unwrap();
    assert_eq!(count_allocations_on_disk(&node), 1);
}

/// Starts an inotify watch on the node's directory.
fn watch_files(node: &Node, events: WatchFlags) -> OwnedFd {
    let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&watch, node.path(""), events).unwrap();
    watch
}

fn count_allocation_file_events(watch: OwnedFd) -> usize {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut events = inotify::Reader::new(watch, &mut buffer);
    let mut count = 0;
    while let Ok(event) = events.next() {
        if event
            .file_name()
            .is_some_and(|name| name.to_bytes() == FILE.as_bytes())
        {
            count += 1;
        }
    }
    count
}

#[tokio::test]
async fn no_request_reads_a_file_that_has_not_changed() {
    let (node, _fake) = node_with_plugin(gpus(2)).await;
    node.devices.allocate(GPU, "a", 1).await.unwrap();
    let reads = watch_files(&node, WatchFlags::ACCESS);

    node.devices.allocate(GPU, "a", 1).await.unwrap();
    node.devices.allocate(GPU, "b", 1).await.unwrap();
    node.devices.release("a").await.unwrap();

    assert_eq!(count_allocation_file_events(reads), 0);
}

#[tokio::test]
async fn concurrent_requests_share_a_write() {
    let (node, fake) = node_with_plugin(gpus(50).hanging("Allocate")).await;
    // Watch both halves of each rename. Consecutive events then differ, so inotify merges none.
    let renames = watch_files(&node, WatchFlags::MOVE);
    let owners: Vec<_> = (0..50).map(|owner| owner.to_string()).collect();
    let requests = owners
        .iter()
        .map(|owner| node.devices.allocate(GPU, owner, 1));
    let answer_all_at_once = async {
        eventually_async("every request has called Allocate", || {
            fake.call_count("Allocate") == 50
        })
        .await;
        fake.edit(|script| script.hanging.clear());
    };

    tokio::join!(join_all(requests), answer_all_at_once);

    assert_eq!(count_allocations_on_disk(&node), 50);
    let writes = count_allocation_file_events(renames);
    assert!((1..50).contains(&writes), "{writes}");
}
