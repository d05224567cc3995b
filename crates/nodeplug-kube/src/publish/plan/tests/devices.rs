//! Tests of the Node's device counts for resources that no plugin offers.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{SECOND, ready_publisher};
use crate::publish::plan::simulation::{ORPHAN_GRACE, RESOURCE, Simulation};
use crate::publish::plan::{DeviceCount, ObjectKind};

/// Returns a simulation without device plugins, on a Node where the field manager `manager` has
/// advertised 4 of `resource`.
fn with_counts_written_by(manager: &str, resource: &str) -> Simulation {
    let mut sim = Simulation::new();
    let fields = json!({"f:status": {"f:capacity": {format!("f:{resource}"): {}}}});
    let patch = json!({
        "metadata": {"managedFields": [{"manager": manager, "fieldsV1": fields}]},
        "status": {"capacity": {resource: "4"}, "allocatable": {resource: "4"}},
    });
    sim.server.edit(ObjectKind::Node, &patch);
    sim.report_host_synced();
    sim
}

fn report_no_devices(sim: &mut Simulation) {
    sim.set_device_counts(BTreeMap::new());
}

fn counts(sim: &Simulation, resource: &str) -> [Value; 2] {
    ["capacity", "allocatable"].map(|field| sim.view().node["status"][field][resource].clone())
}

#[test]
fn stale_counts_from_nodeplug_or_a_kubelet_are_zeroed_after_the_grace_period() {
    for manager in ["nodeplug", "kubelet"] {
        let mut sim = with_counts_written_by(manager, RESOURCE);
        report_no_devices(&mut sim);

        sim.run_for(ORPHAN_GRACE - SECOND);
        assert_eq!(counts(&sim, RESOURCE), ["4", "4"], "{manager}");

        sim.run_for(3 * SECOND);
        assert_eq!(counts(&sim, RESOURCE), ["0", "0"], "{manager}");
    }
}

#[test]
fn manually_advertised_and_built_in_resources_are_kept() {
    for (manager, resource) in [("kubectl-patch", RESOURCE), ("kubelet", "pods")] {
        let mut sim = with_counts_written_by(manager, resource);
        report_no_devices(&mut sim);

        sim.run_for(2 * ORPHAN_GRACE);

        assert_eq!(counts(&sim, resource), ["4", "4"], "{manager}");
    }
}

#[test]
fn a_publisher_without_a_device_manager_changes_no_count() {
    let mut sim = with_counts_written_by("kubelet", RESOURCE);

    sim.run_for(2 * ORPHAN_GRACE);

    assert_eq!(counts(&sim, RESOURCE), ["4", "4"]);
}

#[test]
fn a_resource_that_the_host_has_removed_is_zeroed() {
    let mut sim = ready_publisher();
    sim.report_device_count(DeviceCount {
        capacity: 4,
        allocatable: 0,
    });
    sim.run_for(SECOND);

    report_no_devices(&mut sim);
    sim.run_for(2 * SECOND);

    assert_eq!(counts(&sim, RESOURCE), ["0", "0"]);
}
