//! Tests of orphans, which are CSINode entries that are left over from before a restart.

use super::{SECOND, entry, expect_refusal, publisher_with_driver};
use crate::publish::plan::Answer;
use crate::publish::plan::simulation::{BANNED_NODE_ID, ORPHAN_GRACE, ServerState, Simulation};

/// Returns a publisher that has just restarted, and will find the entry of the driver `a`.
fn restarted_publisher() -> Simulation {
    let mut sim = publisher_with_driver();
    sim.restart();
    sim
}

#[test]
fn a_restart_writes_nothing() {
    let mut sim = restarted_publisher();
    sim.run_for(SECOND);
    sim.propose("a", entry("id", &[("zone", "east")]));
    sim.report_host_synced();
    sim.run_for(2 * ORPHAN_GRACE);
    assert_eq!(sim.answer("a"), Some(&Answer::Published));
    assert_eq!(sim.write_count(), 0);
}

#[test]
fn an_orphan_is_removed_at_the_end_of_the_grace_period() {
    let mut sim = restarted_publisher();
    sim.report_host_synced();
    sim.run_for(ORPHAN_GRACE - SECOND);
    assert_eq!(sim.view().drivers(), ["a"]);
    sim.run_for(SECOND);
    assert!(sim.view().drivers().is_empty());
    assert!(sim.view().node_ids().is_empty());
}

#[test]
fn an_orphan_is_kept_until_the_host_has_synced() {
    let mut sim = restarted_publisher();
    sim.run_for(2 * ORPHAN_GRACE);
    assert_eq!(sim.view().drivers(), ["a"]);
    sim.report_host_synced();
    sim.run_for(SECOND);
    assert!(sim.view().drivers().is_empty());
}

#[test]
fn an_outage_does_not_use_up_the_grace_period() {
    let mut sim = restarted_publisher();
    sim.report_host_synced();
    sim.server.state = ServerState::Down;
    sim.run_for(2 * ORPHAN_GRACE);
    sim.server.state = ServerState::Healthy;
    sim.run_for(ORPHAN_GRACE / 2);
    assert!(sim.plan.status().ready);
    assert_eq!(sim.view().drivers(), ["a"]);
}

#[test]
fn a_driver_that_has_crashed_keeps_its_entry() {
    let mut sim = restarted_publisher();
    sim.unreachable_drivers.insert("a".into());
    sim.report_host_synced();
    sim.run_for(2 * ORPHAN_GRACE);
    assert_eq!(sim.view().drivers(), ["a"]);
}

#[test]
fn a_rejected_driver_does_not_change_an_orphan_of_the_same_name() {
    let mut sim = restarted_publisher();
    sim.propose("a", entry(BANNED_NODE_ID, &[]));
    sim.run_for(SECOND);
    expect_refusal(&sim, "a");
    assert!(
        sim.view()
            .has_driver("a", &entry("id", &[("zone", "east")]))
    );
}
