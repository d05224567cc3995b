//! What readers of the registry see of a writer's changes.

use std::time::{Duration, SystemTime};

use futures_util::FutureExt;

use super::{PluginStatus, Registry, Writer};
use crate::model::{FLEX_PLUGIN_TYPE, State};

fn plugin(generation: u64, state: State) -> PluginStatus {
    PluginStatus {
        generation,
        path: format!("/{generation}.sock").into(),
        kind: None,
        name: None,
        endpoint: None,
        versions: Vec::new(),
        state,
        active: false,
        since: SystemTime::now(),
        error: None,
        capabilities: None,
    }
}

#[test]
fn a_handshake_counts_until_it_succeeds_fails_or_is_removed() {
    let registry = Registry::new();
    let writer = Writer::new(registry.clone());
    for generation in 1..=3 {
        writer.put(plugin(generation, State::Pending));
    }
    writer.put(PluginStatus {
        name: Some("known now".into()),
        ..plugin(1, State::Pending)
    });
    assert_eq!(registry.handshakes(), 3);

    writer.put(plugin(1, State::Registered));
    assert_eq!(registry.handshakes(), 2);
    writer.put(PluginStatus {
        error: Some("GetInfo failed".into()),
        ..plugin(2, State::Pending)
    });
    assert_eq!(registry.handshakes(), 1);
    writer.remove(3);
    assert_eq!(registry.handshakes(), 0);
}

#[test]
fn loading_a_flexvolume_driver_is_no_handshake() {
    let registry = Registry::new();
    Writer::new(registry.clone()).put(PluginStatus {
        kind: Some(FLEX_PLUGIN_TYPE.into()),
        ..plugin(1, State::Pending)
    });
    assert_eq!(registry.handshakes(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_fewer_handshakes_is_woken_by_the_change_that_ends_it() {
    let registry = Registry::new();
    let writer = Writer::new(registry.clone());
    for generation in 1..=3 {
        writer.put(plugin(generation, State::Pending));
    }
    assert!(registry.handshakes_at_most(3).now_or_never().is_some());
    let waiting = tokio::spawn(async move { registry.handshakes_at_most(1).await });

    // The paused clock moves only once every task is idle.
    writer.put(plugin(1, State::Registered));
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!waiting.is_finished());

    writer.remove(2);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(waiting.is_finished());
}
