//! Tests of drivers that cannot be published.

use super::{SECOND, entry, expect_refusal, publisher_with_driver, ready_publisher, set_label};
use crate::publish::plan::Answer;
use crate::publish::plan::simulation::{BANNED_NODE_ID, RESTRICTED_LABEL};

#[test]
fn the_earlier_driver_wins_a_label_collision() {
    let mut sim = ready_publisher();
    sim.propose("b", entry("id", &[("zone", "east")]));
    sim.propose("a", entry("id", &[("zone", "west")]));
    sim.run_for(SECOND);
    assert_eq!(sim.view().drivers(), ["b"]);
    assert!(expect_refusal(&sim, "a").contains("but the driver b reports zone=east"));
}

#[test]
fn no_driver_is_refused_for_colliding_with_one_that_is_rejected() {
    let mut sim = ready_publisher();
    sim.propose("bad", entry(BANNED_NODE_ID, &[("zone", "east")]));
    sim.propose("good", entry("id", &[("zone", "west")]));
    sim.run_for(SECOND);
    assert_eq!(sim.answer("good"), Some(&Answer::Published));
    assert_eq!(sim.view().labels()["zone"], "west");
}

#[test]
fn one_rejected_driver_among_a_hundred_is_identified_in_few_requests() {
    let mut sim = ready_publisher();
    for n in 0..99 {
        sim.propose(&format!("d{n}"), entry("id", &[]));
    }
    sim.propose("bad", entry(BANNED_NODE_ID, &[]));
    sim.run_for(SECOND);
    assert!(expect_refusal(&sim, "bad").contains("denied by a policy"));
    assert_eq!(sim.view().drivers().len(), 99);
    assert!(sim.requests.len() <= 40, "{} requests", sim.requests.len());
}

#[test]
fn the_writes_for_a_rejected_driver_are_rolled_back() {
    let mut sim = ready_publisher();
    sim.propose("bad", entry(BANNED_NODE_ID, &[("zone", "east")]));
    sim.run_for(SECOND);
    expect_refusal(&sim, "bad");
    assert!(sim.view().labels().is_empty());
    assert!(sim.view().node_ids().is_empty());
}

#[test]
fn a_rejected_update_leaves_the_old_entry() {
    let mut sim = publisher_with_driver();
    sim.propose("a", entry(BANNED_NODE_ID, &[]));
    sim.run_for(SECOND);
    expect_refusal(&sim, "a");
    assert!(
        sim.view()
            .has_driver("a", &entry("id", &[("zone", "east")]))
    );
}

#[test]
fn a_driver_with_a_forbidden_label_is_told_the_command_that_sets_it() {
    let mut sim = ready_publisher();
    sim.propose("a", entry("id", &[(RESTRICTED_LABEL, "1")]));
    sim.run_for(SECOND);
    let command = format!("kubectl label node node-1 {RESTRICTED_LABEL}=1");
    assert!(expect_refusal(&sim, "a").contains(&command));
}

#[test]
fn a_label_that_cannot_be_restored_does_not_block_other_drivers() {
    let mut sim = ready_publisher();
    set_label(&mut sim, RESTRICTED_LABEL, Some("1"));
    sim.propose("a", entry("id", &[(RESTRICTED_LABEL, "1")]));
    sim.run_for(SECOND);

    set_label(&mut sim, RESTRICTED_LABEL, None);
    sim.propose("b", entry("id", &[]));
    sim.run_for(SECOND);
    assert_eq!(sim.answer("b"), Some(&Answer::Published));
    assert!(sim.plan.status().warnings[0].contains("not allowed to restore the label"));
}

#[test]
fn the_forbidden_label_warning_clears_when_the_driver_drops_that_label() {
    let mut sim = ready_publisher();
    set_label(&mut sim, RESTRICTED_LABEL, Some("1"));
    sim.propose("a", entry("id", &[(RESTRICTED_LABEL, "1")]));
    sim.run_for(SECOND);
    set_label(&mut sim, RESTRICTED_LABEL, None);
    sim.run_for(SECOND);
    assert_eq!(sim.plan.status().warnings.len(), 1);

    sim.propose("a", entry("id", &[("rack", "1")]));
    sim.run_for(SECOND);

    assert_eq!(sim.plan.status().warnings, Vec::<String>::new());
}

#[test]
fn a_label_changed_by_another_writer_is_reported_and_not_overwritten() {
    let mut sim = publisher_with_driver();
    set_label(&mut sim, "zone", Some("west"));
    sim.run_for(SECOND);
    assert_eq!(sim.write_count(), 0);
    assert!(sim.plan.status().warnings[0].contains("but the Node has zone=west"));
}
