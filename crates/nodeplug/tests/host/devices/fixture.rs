//! A host with one device plugin, and a helper that waits for its device counts.

use nodeplug_testkit::{FakePlugin, Script, eventually_async};

use crate::fixture::Node;

pub(super) const GPU: &str = "example.com/gpu";
/// The socket on which [`node_with_plugin`] serves its plugin.
pub(super) const SOCKET: &str = "registry/s";

/// A plugin with `count` healthy devices, named `0`, `1` and so on.
pub(super) fn gpus(count: usize) -> Script {
    Script::device(GPU).devices(count)
}

pub(super) async fn node_with_plugin(script: Script) -> (Node, FakePlugin) {
    let node = Node::running().await;
    let fake = script.serve(node.path(SOCKET));
    node.wait_for_plugins(&[GPU]).await;
    (node, fake)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct DeviceCounts {
    pub(super) capacity: usize,
    pub(super) allocatable: usize,
    pub(super) free: usize,
}

impl DeviceCounts {
    /// Healthy devices that have no owner.
    pub(super) fn all_free(capacity: usize) -> Self {
        Self::with_owned(capacity, 0)
    }

    /// Healthy devices, of which `owned` have an owner.
    pub(super) fn with_owned(capacity: usize, owned: usize) -> Self {
        Self {
            capacity,
            allocatable: capacity,
            free: capacity - owned,
        }
    }

    /// The counts of a plugin that is offline.
    pub(super) fn offline(capacity: usize) -> Self {
        Self {
            capacity,
            allocatable: 0,
            free: 0,
        }
    }
}

pub(super) async fn wait_for_counts(node: &Node, expected: DeviceCounts) {
    eventually_async(&format!("{GPU} has {expected:?}"), || {
        let Some(resource) = node.devices.resource(GPU) else {
            return false;
        };
        let counts = DeviceCounts {
            capacity: resource.capacity(),
            allocatable: resource.allocatable(),
            free: resource.free().count(),
        };
        counts == expected
    })
    .await;
}
