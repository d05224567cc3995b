//! Tests of how a writer's changes appear to readers of the registry.

use std::time::{Duration, SystemTime};

use futures_util::FutureExt;

use super::{PluginStatus, Registry, Writer};
use crate::discovery::Scan;
use crate::model::{FLEX_PLUGIN_TYPE, State};

fn plugin_status(generation: u64, state: State) -> PluginStatus {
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
        writer.put(plugin_status(generation, State::Pending));
    }
    writer.put(PluginStatus {
        name: Some("known now".into()),
        ..plugin_status(1, State::Pending)
    });
    assert_eq!(registry.handshakes(), 3);

    writer.put(plugin_status(1, State::Registered));
    assert_eq!(registry.handshakes(), 2);
    writer.put(PluginStatus {
        error: Some("GetInfo failed".into()),
        ..plugin_status(2, State::Pending)
    });
    assert_eq!(registry.handshakes(), 1);
    writer.remove(3);
    assert_eq!(registry.handshakes(), 0);
}

#[test]
fn loading_a_flexvolume_driver_does_not_count_as_a_handshake() {
    let registry = Registry::new();
    Writer::new(registry.clone()).put(PluginStatus {
        kind: Some(FLEX_PLUGIN_TYPE.into()),
        ..plugin_status(1, State::Pending)
    });
    assert_eq!(registry.handshakes(), 0);
}

#[tokio::test(start_paused = true)]
async fn handshakes_at_most_returns_when_the_count_drops_to_the_limit() {
    let registry = Registry::new();
    let writer = Writer::new(registry.clone());
    for generation in 1..=3 {
        writer.put(plugin_status(generation, State::Pending));
    }
    assert!(registry.handshakes_at_most(3).now_or_never().is_some());
    let waiting = tokio::spawn(async move { registry.handshakes_at_most(1).await });

    // The paused clock moves only once every task is idle.
    writer.put(plugin_status(1, State::Registered));
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!waiting.is_finished());

    writer.remove(2);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(waiting.is_finished());
}

#[test]
fn the_registry_is_synced_once_every_writer_has_scanned() {
    let registry = Registry::new();
    let host = Writer::new(registry.clone());
    let prober = Writer::new(registry.clone());

    host.record_scan(Scan::default());
    assert!(!registry.is_synced());
    prober.record_scan(Scan::default());
    assert!(registry.is_synced());
}

#[test]
fn only_the_plugins_of_the_first_scan_delay_the_sync() {
    let registry = Registry::new();
    let writer = Writer::new(registry.clone());
    writer.put(plugin_status(1, State::Pending));
    writer.put(plugin_status(2, State::Pending));
    writer.record_scan(Scan::default());
    writer.put(plugin_status(3, State::Pending));

    writer.put(plugin_status(1, State::Failed));
    assert!(!registry.is_synced());
    writer.remove(2);
    assert!(registry.is_synced());
}

#[test]
fn the_successor_stays_active_when_its_predecessor_is_removed() {
    let registry = Registry::new();
    let writer = Writer::new(registry.clone());
    for generation in [1, 2] {
        writer.put(PluginStatus {
            kind: Some("Test".into()),
            name: Some("x".into()),
            active: true,
            ..plugin_status(generation, State::Registered)
        });
    }

    writer.remove(1);
    let active = registry.wait_for("Test", "x").now_or_never().unwrap();
    assert_eq!(active.generation(), 2);
}
