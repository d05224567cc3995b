//! Tests for the migrated-plugins annotation that a host maintains on its CSINode.

use nodeplug_kube::migration::MIGRATED_PLUGINS;
use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{eventually, http_get};
use serde_json::Value;

use crate::fixture::{Root, metrics_address};

/// The flag accepts plugin names with or without the `kubernetes.io/` prefix, in any order.
const FLAG: &str = "--migrated-plugins gce-pd,kubernetes.io/aws-ebs";
const ANNOTATION: &str = "kubernetes.io/aws-ebs,kubernetes.io/gce-pd";

fn annotation() -> Value {
    lab::csinode()["metadata"]["annotations"][MIGRATED_PLUGINS].take()
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_annotation_is_written_before_the_host_is_ready() {
    in_lab(&[], || {
        let root = Root::new();
        let flags = format!("{FLAG} --resync-period 200ms --metrics-address 127.0.0.1:0");
        let host = root.start_host_as_node(&flags);
        let address = metrics_address(&host);
        let readiness = || {
            let (status, _) = http_get(&address, "/readyz");
            status
        };
        // With no Node, there can be no CSINode.
        assert_eq!(readiness(), 503);

        lab::create_node();

        eventually("the host is ready", || readiness() == 200);
        assert_eq!(annotation(), ANNOTATION);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_annotation_is_kept_in_sync_with_the_flag() {
    in_lab(&[], || {
        lab::create_node();
        let root = Root::new();
        let host = root.start_host_as_node(&format!("{FLAG} --resync-period 200ms"));
        eventually("the annotation is written", || annotation() == ANNOTATION);

        lab::kubectl(&format!(
            "annotate csinode {NODE} --overwrite {MIGRATED_PLUGINS}=x"
        ));
        eventually("the annotation is restored", || annotation() == ANNOTATION);

        drop(host);
        let _host = root.start_host_as_node("--migrated-plugins=");
        eventually("the annotation is removed", || annotation().is_null());
    });
}
